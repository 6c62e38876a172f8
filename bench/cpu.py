#!/usr/bin/env python3
"""Times the cpu backend beside PyTorch's scaled_dot_product_attention, on the group `cpu`.

The two take turns and each keeps its best time, so that other load on the machine favours neither.
Each gets a padded batch in the layout that it documents: [batch, tokens, heads, size] for Regard,
with heads before tokens for PyTorch. Regard plans within each timed call, and is checked first.
"""

import argparse
import ctypes
import dataclasses
import math
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

import regard
from harness import rows, work
from harness.case import Case
from harness.oracle import Oracle
from harness.table import Table, number
from regard._workloads import DTYPES, Workload, pick

Run = Callable[[], object]


def make_case(row: Workload, dtype: str, scale: int) -> Case:
    seqs = [(count * scale, queries, keys) for count, queries, keys in row.seqs]
    return Case(dataclasses.replace(row, dtype=dtype, seqs=seqs), "cpu")


def padded(case: Case) -> list[Tensor]:
    """q, k and v as [batch, tokens, heads, size]."""
    lengths = case.q_lens, case.k_lens, case.k_lens
    return [
        pad_sequence(array.split(sizes), batch_first=True)
        for array, sizes in zip(case.packed, lengths, strict=True)
    ]


def own_run(case: Case) -> Callable[[], Tensor]:
    q, k, v = padded(case)
    options = {"causal": case.causal, "backend": "cpu"}
    if not case.uniform:
        options |= {"seq_lens": case.seq_lens, "seq_lens_q": case.int32(case.q_lens)}
    if case.block_table is not None:
        k, v = case.k, case.v
        options |= {"block_table": case.block_table, "seq_lens": case.seq_lens}
    return lambda: regard.attention(q, k, v, **options)


def pytorch_run(case: Case) -> Run:
    arrays = [array.transpose(1, 2).contiguous() for array in padded(case)]
    options = {"is_causal": case.causal and case.max_q > 1}
    options["enable_gqa"] = case.row.heads != case.row.kv_heads
    if not case.uniform:
        options["attn_mask"] = torch.arange(case.max_k) < case.seq_lens[:, None, None, None]
    return lambda: scaled_dot_product_attention(*arrays, **options)


def best_times(runs: Sequence[Run], seconds: float) -> list[float]:
    best = [math.inf] * len(runs)
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < 3 or time.perf_counter() < deadline:
        rounds += 1
        for index, run in enumerate(runs):
            start = time.perf_counter()
            run()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def measure(case: Case, seconds: float, peaks: Sequence[float]) -> list[str]:
    row, ours, oracle = case.row, own_run(case), Oracle(case)
    is_query = torch.arange(case.max_q) < case.int32(case.q_lens)[:, None]
    error = oracle.error(ours()[is_query])
    if not error < oracle.tolerance:
        raise SystemExit(f"{row.name} in {row.dtype} is wrong: its relative error is {error:.1e}")
    own, theirs = best_times([ours, pytorch_run(case)], seconds)
    rates = work.operations(case) / own, work.bytes_moved(case) / own
    shares = (f"{x / 1e9:.0f} ({x / peak:.0%})" for x, peak in zip(rates, peaks, strict=True))
    figures = (number(x, 2) for x in (1e3 * theirs, 1e3 * own, theirs / own))
    return [row.name, row.dtype, *figures, *shares]


def machine_peaks(seconds: float, isa: str) -> tuple[tuple[float, float], float]:
    """Float32 operations and bytes a second, and what the former gain over one thread."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        if isa == "avx2":
            flags.append("-mno-avx512f")
        source, library = Path(__file__).with_name("cpu_peak.c"), Path(folder, "peak.so")
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        peak = ctypes.CDLL(str(library))
    peak.multiply_adds.restype = ctypes.c_double
    memory = torch.ones(250_000_000)  # Streams that lie a power of two apart slow each other.

    def compute() -> float:
        return peak.multiply_adds(ctypes.c_long(1 << 22), ctypes.c_float(0.5))

    def read() -> None:
        peak.read_memory(ctypes.c_void_p(memory.data_ptr()), ctypes.c_long(memory.nbytes))

    computing, reading = best_times([compute, read], seconds)
    operations = compute()
    # Each thread does the same work, so this shows how many whole cores the threads amount to.
    gain = torch.get_num_threads() * thread_gain(compute, seconds)
    return (operations / computing, memory.nbytes / reading), gain


def thread_gain(run: Run, seconds: float) -> float:
    """How many times as fast it is on all threads as on one."""
    times = []
    for threads in (1, torch.get_num_threads()):
        torch.set_num_threads(threads)
        times += best_times([run], seconds)
    return times[0] / times[1]


def main() -> None:
    group = {row.name: row for row in rows.named("cpu")}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=group, metavar="NAME", help=", ".join(group))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["float32", "bfloat16"])
    parser.add_argument("--seconds", type=float, default=2, help="spent timing each line")
    parser.add_argument("--scale", type=int, default=1, help="multiply each batch, for more cores")
    arguments = parser.parse_args()
    seconds, scale = arguments.seconds, arguments.scale
    if scale < 1 or not 0 < seconds < math.inf:
        parser.error("--scale must be at least 1, and --seconds positive and finite")

    probe = torch.zeros(1, 1, 1)
    description = regard.plan(probe, probe, probe, backend="cpu").description
    print(f"Regard: {description}.")
    print(f"PyTorch {torch.__version__}: {torch.backends.cpu.get_cpu_capability()}.")
    peaks, peak_gain = machine_peaks(seconds, description.partition(",")[0])
    print(f"Peaks: {peaks[0] / 1e9:.0f} GFLOP/s in float32; {peaks[1] / 1e9:.1f} GB/s from memory.")
    gain = thread_gain(own_run(make_case(group["cpu-prefill"], "float32", 1)), seconds)
    print(f"Over one thread, prefill gains {gain:.2f}× and the peak {peak_gain:.2f}×.")
    for dtype in arguments.dtypes:
        cases = (
            make_case(group[name], dtype, scale) for name in ("cpu-decode-paged", "cpu-decode")
        )
        paged, dense = best_times([own_run(case) for case in cases], seconds)
        print(f"Paged decoding takes {paged / dense:.2f}× the time of dense in {dtype}.")

    headings = ["Row", "dtype", "PyTorch ms", "Regard ms", "× PyTorch", "GFLOP/s", "GB/s"]
    table = Table(headings, [], markdown=True)
    for row in pick(group, arguments.only or group):
        for dtype in arguments.dtypes:
            table.add(measure(make_case(row, dtype, scale), seconds, peaks))


if __name__ == "__main__":
    main()
