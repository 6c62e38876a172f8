#!/usr/bin/env python3
"""Times Regard beside FlashAttention-2 and -3, cuDNN and FlashInfer on one GPU, in bfloat16.

Each is checked against float64 first. A time is the median of 15 replays of a CUDA graph whose
calls take turns over more input than the L2 cache holds. PyTorch cannot capture cuDNN on a ragged
batch, so there it is charged only the mean time of its attention kernel.
"""

import argparse
import dataclasses
import json
import math
import statistics
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import gpu_report
import torch
from gpu_inputs import Inputs, Workload, load_workloads
from gpu_kernels import KERNELS, Kernel, contenders_for
from gpu_report import Result, Timing

BENCH = Path(__file__).resolve().parent
WORKLOADS = BENCH.parent / "python" / "regard" / "workloads.json"

INPUT_BYTES = 200e6  # Four times an H100's L2 cache.
LARGEST_ERROR = 1e-2
CALLS_IN_A_GRAPH = 8
CALLS_IN_A_PROFILE = 32
WARM_UP_REPLAYS = 3
TIMED_REPLAYS = 15


def run_all(kernels: list[Kernel], at_least: int = 1) -> int:
    """Runs whole rounds of the kernels until `at_least` calls are made; returns how many."""
    rounds = math.ceil(at_least / len(kernels))
    for kernel in kernels * rounds:
        kernel.run()
    return rounds * len(kernels)


def time_in_graph(kernels: list[Kernel], at_least: int = CALLS_IN_A_GRAPH) -> float:
    run_all(kernels, at_least)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        calls = run_all(kernels, at_least)

    def milliseconds() -> float:
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        before.record()
        graph.replay()
        after.record()
        after.synchronize()
        return before.elapsed_time(after)

    replays = [milliseconds() for _ in range(WARM_UP_REPLAYS + TIMED_REPLAYS)]
    return 1e3 * statistics.median(replays[WARM_UP_REPLAYS:]) / calls


def time_in_profiler(kernels: list[Kernel]) -> float:
    run_all(kernels)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        calls = run_all(kernels, CALLS_IN_A_PROFILE)
        torch.cuda.synchronize()
    total = sum(entry.device_time_total for entry in profiler.key_averages() if "sdpa" in entry.key)
    if total == 0:
        raise RuntimeError("the profiler saw no attention kernel")
    return float(total / calls)


def time_one(prepare: Callable[[Inputs], Kernel], input_sets: list[Inputs]) -> Timing:
    try:
        kernels = [prepare(inputs) for inputs in input_sets]
        error = input_sets[0].error(kernels[0].run())
        if not error < LARGEST_ERROR:
            return Timing(wrong=True, detail=f"relative error {error:.2g}")
        timer = time_in_graph if kernels[0].capturable else time_in_profiler
        return Timing(timer(kernels), error, detail=kernels[0].detail)
    except (RuntimeError, ValueError) as refusal:
        return Timing(detail=str(refusal).strip().partition("\n")[0][:120])


def measure(workload: Workload, contenders: list[str]) -> dict[str, Timing]:
    torch.manual_seed(0)
    input_sets = [Inputs(workload) for _ in range(math.ceil(INPUT_BYTES / workload.bytes))]
    return {name: time_one(KERNELS[name], input_sets) for name in contenders}


def h100_records(card: str) -> dict[Workload, dict[str, float]]:
    """Targets and FlashAttention-3's times. They hold for the standard rows on that card only."""
    recorded = json.loads((BENCH / "h100.json").read_text())
    if card != recorded["card"]:
        return {}
    rows = recorded["rows"]
    return {row: rows[row.name] for row in load_workloads(WORKLOADS, []) if row.name in rows}


def with_record(workload: Workload, timings: dict[str, Timing], record: dict[str, float]) -> Result:
    if "fa3" not in timings and "fa3" in record:
        timings = timings | {"fa3": Timing(record["fa3"], recorded=True)}
    return Result(workload.name, workload.floor, timings, record.get("target"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="rows or groups")
    parser.add_argument("--workloads", type=Path, default=WORKLOADS, metavar="FILE")
    parser.add_argument("--fallback", action="store_true", help="also time the cuda backend")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--markdown", action="store_true", help="print the table as Markdown")
    arguments = parser.parse_args()
    try:
        workloads = load_workloads(arguments.workloads, arguments.only)
    except (OSError, ValueError) as failure:
        parser.error(str(failure))
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    card = torch.cuda.get_device_name()
    setting = f"{card}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    records = h100_records(card)
    print(f"{setting}; bfloat16, microseconds a call\n")
    print(gpu_report.header(arguments.markdown, arguments.fallback))
    results = []
    for workload in workloads:
        timings = measure(workload, contenders_for(workload, arguments.fallback))
        results.append(with_record(workload, timings, records.get(workload, {})))
        print(gpu_report.line(results[-1].cells(), arguments.markdown), flush=True)
        if arguments.json:
            rows = [dataclasses.asdict(result) | {"ratio": result.ratio} for result in results]
            arguments.json.write_text(json.dumps({"setting": setting, "rows": rows}, indent=1))
    print(f"\n{gpu_report.footer(results)}")
    return int(any(result.wrong for result in results))


if __name__ == "__main__":
    # PyTorch warns at length before it refuses a call; the footer has the refusal.
    warnings.filterwarnings("ignore", category=UserWarning)
    with torch.inference_mode():
        sys.exit(main())
