"""The microseconds that a call adds to a layer of a model."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from harness.call import Call

WEIGHTS_SHAPE = 24576, 4096  # 200 MB in bfloat16, four times an H100's L2 cache.
WEIGHTS_TOKENS = 8
PROFILED_CALLS = 32


@dataclass(frozen=True)
class Effort:
    copies: int  # The most sets of arrays that the calls take turns on.
    calls: int  # The most calls in a graph,
    graph_microseconds: float  # and fewer if they would take longer than this.
    warm_ups: int
    samples: int


FULL = Effort(copies=4, calls=8, graph_microseconds=40_000, warm_ups=3, samples=15)
QUICK = Effort(copies=1, calls=4, graph_microseconds=1_000, warm_ups=1, samples=3)
# For two builds that alternate: turns too short for the card's clock to drift between them.
TURNS = Effort(copies=4, calls=8, graph_microseconds=1_500, warm_ups=2, samples=1)


def microseconds(calls: Sequence[Call], effort: Effort = FULL, device: str = "cuda") -> float:
    """The median time of one call. `calls` are the same call on different arrays."""
    if calls[0].kernel_name is not None:
        return _profiled(calls, calls[0].kernel_name)
    timer = Timer(calls, effort, device)
    return statistics.median(timer.sample() for _ in range(effort.samples))


class Timer:
    """Each `sample` is the mean microseconds of `count` calls. Left out, `effort` decides that."""

    def __init__(
        self, calls: Sequence[Call], effort: Effort, device: str, count: int | None = None
    ) -> None:
        self._runs = [call.run for call in calls]  # A graph does not keep its plans alive.
        for run in self._runs:
            run()
        if count is None:
            alone = _wall_microseconds(self._runs[0], device)
            count = max(1, min(math.floor(effort.graph_microseconds / alone), effort.calls))
        self.count = count
        self._graph = _capture(self._layers) if device == "cuda" else None
        for _ in range(effort.warm_ups):
            self.sample()

    def sample(self) -> float:
        if self._graph is None:
            return statistics.mean(_wall_microseconds(run, "cpu") for run in self._turns())
        weights_alone = _weights_graph(self.count)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(3)]
        # The first replay only keeps the GPU busy while the host queues the others.
        for graph, mark in zip((weights_alone, weights_alone, self._graph), marks, strict=True):
            graph.replay()
            mark.record()
        marks[2].synchronize()
        without, with_calls = (start.elapsed_time(end) for start, end in itertools.pairwise(marks))
        return 1e3 * (with_calls - without) / self.count

    def _turns(self) -> list[Callable[[], object]]:
        return list(itertools.islice(itertools.cycle(self._runs), self.count))

    def _layers(self) -> None:
        for run in self._turns():
            _rest_of_layer()
            run()


def _wall_microseconds(run: Callable[[], object], device: str) -> float:
    wait = getattr(torch, device).synchronize
    wait()
    start = time.perf_counter()
    run()
    wait()
    return 1e6 * (time.perf_counter() - start)


@functools.cache
def _layer_arrays() -> list[torch.Tensor]:
    shapes = (WEIGHTS_TOKENS, WEIGHTS_SHAPE[1]), WEIGHTS_SHAPE, (256,)
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]


def _rest_of_layer() -> None:
    """A product that reads the weights. A short kernel follows, as one precedes attention."""
    tokens, weights, short = _layer_arrays()
    torch.nn.functional.linear(tokens, weights)
    short.neg_()


@functools.cache
def _weights_graph(count: int) -> torch.cuda.CUDAGraph:
    def layers() -> None:
        for _ in range(count):
            _rest_of_layer()

    return _capture(layers)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _capture(work: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, which takes a tenth of a second, it frees memory only if short."""
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory / 4:
        torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        _rest_of_layer()  # The first one on a stream allocates what later ones use.
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph


def _profiled(calls: Sequence[Call], kernel_name: str) -> float:
    """The mean time of the call's main kernel, with none of its other work."""
    for call in calls:
        call.run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for call in itertools.islice(itertools.cycle(calls), PROFILED_CALLS):
            _rest_of_layer()
            call.run()
        torch.cuda.synchronize()
    kernels = [entry for entry in profiler.key_averages() if kernel_name in entry.key]
    if not kernels:
        raise RuntimeError(f"the profiler saw no kernel with '{kernel_name}' in its name")
    return sum(entry.device_time_total for entry in kernels) / PROFILED_CALLS
