"""What runs in an engine's own process. Times are milliseconds."""

import itertools
import os
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from engines.models import IMAGE, LONGEST, WORDS

# The kernels of attention, with those that schedule it and write the cache.
ATTENTION = re.compile(
    "regard::(?!.*rotary)|flash|FlashAttn|prepare_varlen|mla|reshape_and_cache", re.IGNORECASE
)
STEPS = 12  # In a turn.
TURNS = 5

_engine: Any = None
_dice = np.random.default_rng(0)
_names = map(str, itertools.count())


def start(folder: str, arguments: dict[str, Any], with_regard: bool) -> None:
    global _engine
    os.environ["REGARD_VLLM"] = str(int(with_regard))
    from vllm import LLM

    common = {"dtype": "bfloat16", "load_format": "dummy", "skip_tokenizer_init": True}
    _engine = LLM(
        folder,
        max_model_len=LONGEST,
        max_num_batched_tokens=8192,
        max_num_seqs=64,
        gpu_memory_utilization=0.02,  # It only has to be free: the cache's size is given.
        **common | arguments,
    )
    layers = _engine.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    homes = {type(layer.impl).__module__.partition(".")[0] for layer in layers}
    if homes != {"regard" if with_regard else "vllm"}:
        raise RuntimeError(f"the engine's attention is from {homes}")


def stop() -> None:
    if _engine is not None:
        _engine.llm_engine.engine_core.shutdown()


def _sampling(tokens: int) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False)


def _words(count: int) -> list[int]:
    return list(map(int, _dice.integers(8, WORDS, count)))


def _timed(work: Callable[[], object]) -> float:
    begin = time.perf_counter()
    work()
    return 1e3 * (time.perf_counter() - begin)


def _attention(work: Callable[[], object]) -> float:
    """A kernel that starts before the one ahead of it ends is charged from that end."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    kernels = (e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA)
    total = busy_until = 0.0
    for kernel in sorted(kernels, key=lambda each: each.time_range.end):
        if ATTENTION.search(kernel.name):
            total += kernel.time_range.end - max(kernel.time_range.start, busy_until)
        busy_until = kernel.time_range.end
    return total / 1e3


@dataclass(frozen=True)
class Decoding:
    requests: int
    own: int
    shared: int = 0

    def __str__(self) -> str:
        keys = f"({self.shared:,} shared + {self.own:,})" if self.shared else f"{self.own:,}"
        return f"Decoding step, {self.requests} x {keys}"

    def measure(self, profiled: bool) -> float:
        engine, prefix = _engine.llm_engine, _words(self.shared)
        if prefix:
            _engine.generate({"prompt_token_ids": prefix}, _sampling(1), use_tqdm=False)
        names = list(itertools.islice(_names, self.requests))
        for name in names:
            engine.add_request(
                name, {"prompt_token_ids": prefix + _words(self.own)}, _sampling(200)
            )
        while len(engine.step()) < self.requests:
            pass

        def steps() -> None:
            for _ in range(STEPS):
                if len(engine.step()) < self.requests:
                    raise RuntimeError("a request has stopped decoding")

        steps()
        if profiled:
            torch.cuda.synchronize()  # A step that is already queued would be counted too.
        found = (
            _attention(steps)
            if profiled
            else statistics.median(_timed(steps) for _ in range(TURNS))
        )
        engine.abort_request(names)
        while engine.has_unfinished_requests():
            engine.step()
        return found / STEPS


@dataclass(frozen=True)
class FirstToken:
    words: int = 0
    side: int = 0  # Of an image.

    def __str__(self) -> str:
        given = f"a {self.side} x {self.side} image" if self.side else f"{self.words:,} tokens"
        return f"First token, {given}"

    def measure(self, profiled: bool) -> float:
        def request() -> Callable[[], object]:
            prompt: dict[str, Any] = {"prompt_token_ids": _words(self.words)}
            if self.side:
                pixels = _dice.integers(0, 256, (self.side, self.side, 3), np.uint8)
                prompt = {"prompt": IMAGE, "multi_modal_data": {"image": Image.fromarray(pixels)}}
            return lambda: _engine.generate(prompt, _sampling(1), use_tqdm=False)

        if profiled:
            return _attention(request())
        request()()
        return statistics.median(_timed(request()) for _ in range(TURNS))
