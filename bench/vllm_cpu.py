"""Times a vLLM engine on the CPU, with Regard and with the stock backend.

    build/vllm/venv/bin/python bench/vllm_cpu.py [--only NAME ...] [--dtype bfloat16]

`make test-vllm` makes that environment. Both engines are loaded, each in its own process. They take
turns and each keeps its best time, so that other load on the machine favours neither.
"""

import argparse
import dataclasses
import multiprocessing
import os
import random
import time
from concurrent.futures import ProcessPoolExecutor

from engines.environment import ENVIRONMENT

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    model: str
    requests: int
    prompt: int
    new_tokens: int = 0  # With none, the model embeds.
    cached: bool = False  # The prompts are in the prefix cache, and only new tokens count.

    @property
    def tokens(self):
        return self.requests * (self.new_tokens if self.cached else self.prompt)


ROWS = [
    Row("prefill", SMOLLM, 1, 2048, 1),
    Row("decode", SMOLLM, 4, 1025, 32, cached=True),
    Row("embed", MINILM, 16, 256),
]

engine = None


def load(row, dtype, with_regard):
    """Start this process's engine, and return the class that does its attention."""
    global engine
    os.environ["REGARD_VLLM"] = str(int(with_regard))
    from vllm import LLM

    engine = LLM(
        row.model,
        dtype=dtype,
        enforce_eager=True,
        enable_prefix_caching=row.cached,
        max_model_len=row.prompt + row.new_tokens,
        kv_cache_memory_bytes=1 << 30,
    )
    layers = engine.llm_engine.vllm_config.compilation_config.static_forward_context
    [kind] = {type(layer.impl).__name__ for layer in layers.values()}
    return kind


def seconds(row):
    from vllm import SamplingParams

    words = random.Random(0)
    prompts = [
        {"prompt_token_ids": words.choices(range(1000, 30000), k=row.prompt)}
        for _ in range(row.requests)
    ]
    start = time.perf_counter()
    if row.new_tokens:
        greedy = SamplingParams(temperature=0, max_tokens=row.new_tokens, ignore_eos=True)
        engine.generate(prompts, greedy, use_tqdm=False)
    else:
        engine.embed(prompts, use_tqdm=False)
    return time.perf_counter() - start


def compare(row, dtype, turns):
    """Return the tokens a second of the stock backend and of Regard."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker"])
    with ProcessPoolExecutor(1, forks) as stock, ProcessPoolExecutor(1, forks) as ours:
        loading = [stock.submit(load, row, dtype, False), ours.submit(load, row, dtype, True)]
        kinds = [each.result() for each in loading]
        if kinds != ["CPUAttentionBackendImpl", "RegardAttention"]:
            raise SystemExit(f"The engines use {kinds}; is Regard installed beside vLLM?")
        # The first turn warms up, and fills the prefix cache.
        _, *times = (
            [side.submit(seconds, row).result() for side in (stock, ours)] for _ in range(1 + turns)
        )
    return [row.tokens / min(side) for side in zip(*times, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=[row.name for row in ROWS])
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--turns", type=int, default=3, choices=range(1, 100), metavar="N")
    options = parser.parse_args()
    os.environ.update(ENVIRONMENT, VLLM_TARGET_DEVICE="cpu")

    # The table comes last, since the engines print as they load.
    rows = [row for row in ROWS if not options.only or row.name in options.only]
    rates = [compare(row, options.dtype, options.turns) for row in rows]
    print("| Work | Stock, tokens/s | Regard, tokens/s | Ratio |\n| --- | --- | --- | --- |")
    for row, (stock, ours) in zip(rows, rates, strict=True):
        print(f"| {row.name} | {stock:.1f} | {ours:.1f} | {ours / stock:.2f} |")


if __name__ == "__main__":
    main()
