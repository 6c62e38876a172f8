"""`vllm serve` on loopback, under mixed requests."""

import http.client
import json
import os
import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from engine import ON_GPU
from random_models import VOCABULARY, tokenizer

REQUESTS = 200 if ON_GPU else 30  # In each of three rounds.
SYSTEM = random.Random(0).choices(range(3, VOCABULARY), k=256)


class Server:
    def __init__(self, model, log):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        command += ["--host", "127.0.0.1", "--port", str(self.port), "--max-num-seqs", "32"]
        command += ["--max-num-batched-tokens", "256", "--kv-cache-memory-bytes", str(1 << 26)]
        command += ["--worker-extension-cls", "engine.Probe"]
        if ON_GPU:
            config = {"mode": "NONE", "cudagraph_mode": "FULL_DECODE_ONLY"}
            command += ["--dtype", "bfloat16", "--gpu-memory-utilization", "0.02"]
            command += ["--compilation-config", json.dumps(config)]
        else:
            command += ["--dtype", "float32", "--enforce-eager"]
        environment = os.environ | {"REGARD_VLLM": "1", "VLLM_SERVER_DEV_MODE": "1"}
        self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def ask(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)
        method = "GET" if body is None else "POST"
        connection.request(
            method, path, body and json.dumps(body), {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return connection, response

    def wait(self):
        while self.process.poll() is None:
            try:
                return self.ask("/health")[0].close()
            except ConnectionRefusedError:
                time.sleep(0.5)
        pytest.fail("the server has stopped")

    def complete(self, seed):
        """One request in five is dropped after its first token."""
        dice = random.Random(seed)
        prompt = SYSTEM[: dice.choice([0, 256])]
        prompt += dice.choices(range(3, VOCABULARY), k=dice.randint(1, 180))
        dropped, tokens = seed % 5 == 0, dice.randint(1, 60)
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        connection, response = self.ask("/v1/completions", body | {"stream": dropped})
        if dropped:
            response.readline()
        else:
            assert json.load(response)["usage"]["completion_tokens"] == tokens
        response.close()
        connection.close()

    def megabytes(self):
        """Of the host's memory that the engine holds, and of the GPU's that PyTorch does."""
        children = psutil.Process(self.process.pid).children(recursive=True)
        connection, response = self.ask("/collective_rpc", {"method": "gpu_megabytes"})
        [on_gpu] = json.load(response)["results"]
        connection.close()
        return sum(child.memory_info().rss for child in children) / 1e6, float(on_gpu)


@pytest.mark.timeout(900)
def test_mixed_requests_leave_no_error_and_no_memory(llama, tmp_path, monkeypatch):
    tokenizer().save_pretrained(llama)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    with (tmp_path / "log").open("w") as log:
        server = Server(llama, log)
    try:
        server.wait()
        used = []
        with ThreadPoolExecutor(24) as clients:
            for first in range(0, 3 * REQUESTS, REQUESTS):
                list(clients.map(server.complete, range(first, first + REQUESTS)))
                used.append(server.megabytes())
    finally:
        server.process.terminate()
        text = (tmp_path / "log").read_text()
        print(text)
        server.process.wait(60)
    assert "Using Regard's" in text
    assert "ERROR" not in text
    assert used[2][0] < used[1][0] + 20
    assert used[2][1] < used[1][1] + 1
