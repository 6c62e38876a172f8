#!/usr/bin/env python3
"""Times what a serving engine asks of Regard on one GPU, and prints Markdown tables.

Sections: options (fp8 caches and score options), caches (block sizes and layouts), host (time
on the CPU for a call), growth (workspace and time on large batches) and latent (sparse and fp8).
Each row is checked against float64, and then timed as gpu.py does, with bfloat16 queries.
"""

import argparse
import dataclasses
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import gpu
import torch
from gpu_inputs import FLOPS_PER_SECOND, load_workloads
from gpu_kernels import Kernel
from serving_inputs import LAYOUTS, OPTIONS, Case, Layer

import regard

DECODE, PREFILL, PAGED_PREFILL = "llama-decode-64x4k", "llama-prefill-4k", "llama-chunk-paged"
BLOCK_SIZES = (1, 8, 16, 24, 48, 100, 528)
TOP_K = 2048
LONG_CONTEXT = 256 * 1024

LONG_CALL_SECONDS = 1e-3  # A graph of one such call is long enough to time.
HOST_CALLS = 100  # Too few to fill the launch queue, at which the host would wait for the GPU.
HOST_ROUNDS = 25

Table = Iterator[list[str]]  # The headings, then the rows.


@dataclasses.dataclass(frozen=True)
class Measured:
    """The time is NaN if the result was wrong."""

    backend: str
    microseconds: float
    error: float
    workspace_bytes: int
    output_bytes: int
    flops: int
    bytes: int

    def cells(self) -> list[str]:
        """Under `MEASURED`."""
        if math.isnan(self.microseconds):
            return [self.backend, f"{self.error:.1e}", "wrong", "–", "–"]
        rates = self.flops / self.microseconds / 1e6, self.bytes / self.microseconds / 1e3
        times = f"{self.microseconds:.1f}", *(f"{rate:.0f}" for rate in rates)
        return [self.backend, f"{self.error:.1e}", *times]

    def over(self, other: "Measured") -> str:
        return f"{self.microseconds / other.microseconds:.3f}"


MEASURED = ["Backend", "Error", "µs", "TFLOP/s", "GB/s"]


@functools.cache
def standard(name: str) -> Case:
    return Case(*load_workloads(gpu.WORKLOADS, [name]))


class Bench:
    def __init__(self, device: str = "cuda") -> None:
        self.device = device
        self.wrong = 0

    def layers(self, case: Case) -> list[Layer]:
        torch.manual_seed(0)
        return [Layer(case, self.device) for _ in range(math.ceil(gpu.INPUT_BYTES / case.bytes))]

    def measure(self, case: Case) -> Measured:
        layers = self.layers(case)
        plans = [regard.plan(layer.q, layer.k, layer.v, **layer.options) for layer in layers]
        kernels = [
            Kernel(functools.partial(plan, layer.q, layer.k, layer.v))
            for plan, layer in zip(plans, layers, strict=True)
        ]
        out, flops = kernels[0].run(), case.flops
        error, microseconds = layers[0].error(out), math.nan
        if error < gpu.LARGEST_ERROR:
            is_long = flops / FLOPS_PER_SECOND > LONG_CALL_SECONDS
            microseconds = gpu.time_in_graph(kernels, 1 if is_long else gpu.CALLS_IN_A_GRAPH)
        else:
            self.wrong += 1
        sizes = plans[0].workspace_bytes, out.nbytes, flops, case.bytes
        return Measured(plans[0].backend, microseconds, error, *sizes)

    def against_the_first(self, name: str, cases: dict[str, Case]) -> Table:
        first = None
        for label, case in cases.items():
            measured = self.measure(case)
            first = first or measured
            yield [name, label, *measured.cells(), measured.over(first)]

    def host_microseconds(self, call: Callable[[], object]) -> float:
        rounds = []
        for _ in range(HOST_ROUNDS):
            getattr(torch, self.device).synchronize()
            start = time.perf_counter()
            for _ in range(HOST_CALLS):
                call()
            rounds.append(time.perf_counter() - start)
        return 1e6 * statistics.median(rounds) / HOST_CALLS


def options(bench: Bench) -> Table:
    """The cost of an fp8 cache and of each option"""
    yield ["Workload", "With", *MEASURED, "× plain"]
    for name in (DECODE, PREFILL):
        plain = standard(name)
        cases = {"nothing": plain, "fp8 cache": dataclasses.replace(plain, fp8=True)}
        cases |= {option: dataclasses.replace(plain, option=option) for option in OPTIONS}
        yield from bench.against_the_first(name, cases)


def caches(bench: Bench) -> Table:
    """Block sizes and cache layouts"""
    yield ["Workload", "Cache", *MEASURED, "× first"]
    for name in (DECODE, PAGED_PREFILL):
        plain = standard(name)
        cases = {
            f"{layout}, blocks of {plain.workload.block_size}": Case(plain.workload, layout=layout)
            for layout in LAYOUTS
        }
        for size in BLOCK_SIZES:
            cases[f"{plain.layout}, blocks of {size}"] = plain.resized(block_size=size)
        yield from bench.against_the_first(name, cases)


def host(bench: Bench) -> Table:
    """Microseconds on the host for one call, outside a graph"""
    calls = ["`plan(q, k, v)`", "with `out`", "with `out` and `workspace`", "`regard.attention`"]
    yield ["Workload", "Plan", *calls]
    for name in ("llama-decode-8x1k", "llama-decode-1x32k", "llama-prefill-small"):
        yield [name, *host_cells(bench, bench.layers(standard(name))[0])]


def host_cells(bench: Bench, layer: Layer) -> list[str]:
    q, k, v, options = layer.q, layer.k, layer.v, layer.options
    plan = regard.plan(q, k, v, **options)
    out = plan(q, k, v)
    workspace = q.new_empty(plan.workspace_bytes, dtype=torch.uint8)
    calls = [
        lambda: plan(q, k, v),
        lambda: plan(q, k, v, out=out),
        lambda: plan(q, k, v, out=out, workspace=workspace),
        lambda: regard.attention(q, k, v, **options),
    ]
    times = [f"{bench.host_microseconds(call):.1f}" for call in calls]
    return [f"{plan.backend}: {plan.description}", *times]


def growth(bench: Bench) -> Table:
    """Workspace and time at ten times the batch, and at 256k keys"""
    yield ["Workload", "Batch × queries × keys", *MEASURED, "Workspace, MB", "Output, MB"]
    for name, more_sequences in [
        (DECODE, True),
        ("llama-decode-8x1k", True),
        (PREFILL, True),
        ("llama-decode-1x32k", False),
        (PAGED_PREFILL, False),
    ]:
        [(count, queries, keys)] = standard(name).workload.seqs
        grown = (10 * count, queries, keys) if more_sequences else (count, queries, LONG_CONTEXT)
        for sizes in ((count, queries, keys), grown):
            measured = bench.measure(standard(name).resized(seqs=(sizes,)))
            megabytes = [
                f"{n / 1e6:.2f}" for n in (measured.workspace_bytes, measured.output_bytes)
            ]
            yield [name, " × ".join(f"{n:,}" for n in sizes), *measured.cells(), *megabytes]


def latent(bench: Bench) -> Table:
    """Latent attention: sparse over the top 2,048 keys, and with an fp8 cache"""
    yield ["Workload", "With", *MEASURED, "× first"]
    sparse = dataclasses.replace(standard("mla-decode-128h"), top_k=TOP_K)
    contexts = {f"{n}k of context": sparse.resized(seqs=((64, 1, 1024 * n),)) for n in (8, 128)}
    contexts["8k, fp8 cache"] = dataclasses.replace(contexts["8k of context"], fp8=True)
    yield from bench.against_the_first("sparse decode, 64 sequences", contexts)
    chunk = {"16k of context": sparse.resized(seqs=((1, 1024, 16384),))}
    yield from bench.against_the_first("sparse prefill, 1,024 queries", chunk)
    for name in ("mla-decode-128h", "mla-decode-16h"):
        plain = standard(name)
        cases = {"nothing": plain, "fp8 cache": dataclasses.replace(plain, fp8=True)}
        yield from bench.against_the_first(name, cases)


SECTIONS = {section.__name__: section for section in (options, caches, host, growth, latent)}


def print_table(table: Table) -> None:
    headings = next(table)
    labels = ("Workload", "With", "Cache", "Plan", "Backend")
    rule = ["---" if heading in labels else "--:" for heading in headings]
    for rows in ([headings, rule], table):
        for cells in rows:
            print(f"| {' | '.join(cells)} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="sections")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    bench = Bench()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    for name in arguments.only:
        print(f"\n### {SECTIONS[name].__doc__}\n")
        print_table(SECTIONS[name](bench))
    return int(bench.wrong > 0)


if __name__ == "__main__":
    with torch.inference_mode():
        sys.exit(main())
