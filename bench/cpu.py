"""Times the cpu backend beside PyTorch's scaled_dot_product_attention.

    python bench/cpu.py [--only NAME ...] [--neighbours] [--dtypes float32 bfloat16] [--scale N]

The two take turns and each keeps its best time, so that other load on the machine favours neither.
Each gets the layout that it documents: [batch, tokens, heads, size] for Regard, with heads before
tokens for PyTorch. Regard plans within each timed call, and is first checked against `reference`.
"""

import argparse
import ctypes
import dataclasses
import math
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

import regard

TOLERANCES = {"float32": 1e-5, "float16": 1e-3, "bfloat16": 5e-3}
CHECKED_QUERIES = 4


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    batch: int
    heads: int
    kv_heads: int
    size: int
    queries: int
    keys: int
    causal: bool = False
    block_size: int | None = None  # Regard's keys are paged; PyTorch's stay dense.
    shortest: int | None = None  # Lengths run evenly from this to `keys`; PyTorch gets a mask.

    def scaled(self, factor):
        return dataclasses.replace(self, batch=self.batch * factor)

    @property
    def lengths(self):
        return torch.linspace(self.shortest or self.keys, self.keys, self.batch).int()

    @property
    def operations(self):
        keys = self.lengths.double()
        pairs = keys * (keys if self.shortest else self.queries)
        if self.causal:
            pairs -= self.queries * (self.queries - 1) / 2
        return 4 * self.heads * self.size * float(pairs.sum())

    @property
    def elements(self):
        queries = int(self.lengths.sum()) if self.shortest else self.batch * self.queries
        return 2 * self.size * (queries * self.heads + int(self.lengths.sum()) * self.kv_heads)


# × PyTorch in float32 and bfloat16, by a row's name or else by its first word.
TARGETS = {
    "vision": (1.1, 1.1),
    "bert": (1.3, 1.3),
    "bert-padded": (2, 2),
    "prefill": (1.3, 1.3),
    "decode": (2, 5),
}

ROWS = [
    Row("vision", 1, 16, 16, 72, 1024, 1024),
    Row("bert", 16, 12, 12, 64, 128, 128),
    Row("prefill", 1, 32, 8, 128, 1024, 1024, causal=True),
    Row("decode", 4, 32, 8, 128, 1, 4096),
    Row("decode-paged", 4, 32, 8, 128, 1, 4096, block_size=16),
    Row("bert-padded", 8, 12, 12, 64, 512, 512, shortest=16),
]

NEIGHBOURS = [
    Row("vision-197", 8, 12, 12, 64, 197, 197),
    Row("vision-80", 1, 16, 16, 80, 900, 900),
    Row("vision-2304", 1, 8, 8, 72, 2304, 2304),
    Row("bert-32", 16, 12, 12, 32, 128, 128),
    Row("bert-short", 64, 12, 12, 64, 24, 24),
    Row("bert-384", 4, 16, 16, 64, 384, 384),
    Row("prefill-300", 2, 32, 8, 128, 300, 300, causal=True),
    Row("prefill-64", 1, 14, 2, 64, 2000, 2000, causal=True),
    Row("prefill-256", 1, 8, 4, 256, 1024, 1024, causal=True),
    Row("decode-1000", 16, 28, 4, 128, 1, 1000),
    Row("decode-64", 4, 12, 12, 64, 1, 4096),
    Row("decode-72", 4, 32, 8, 72, 1, 4096),
    Row("decode-one-head", 1, 4, 1, 128, 1, 32768),
]


def paged(array, order, block_size):
    blocks = array.reshape(-1, block_size, *array.shape[2:])
    return torch.empty_like(blocks).index_copy_(0, order, blocks)


def make_calls(row, dtype):
    """Regard's arrays and options, and PyTorch's call on the same values."""
    q = torch.randn(row.batch, row.queries, row.heads, row.size).to(dtype)
    k, v = torch.randn(2, row.batch, row.keys, row.kv_heads, row.size).to(dtype)
    options = {"causal": row.causal}
    theirs = [array.transpose(1, 2).contiguous() for array in (q, k, v)]
    their_options = {"is_causal": row.causal, "enable_gqa": row.heads != row.kv_heads}
    if row.shortest:
        options |= {"seq_lens": row.lengths, "seq_lens_q": row.lengths}
        their_options["attn_mask"] = torch.arange(row.keys) < row.lengths[:, None, None, None]
    if row.block_size:
        order = torch.randperm(row.batch * row.keys // row.block_size)
        k, v = (paged(array, order, row.block_size) for array in (k, v))
        options |= {"block_table": order.view(row.batch, -1), "seq_lens": row.lengths}
    return (q, k, v), options, lambda: scaled_dot_product_attention(*theirs, **their_options)


def error_of(out, arrays, options, row):
    """Against float64, over a few queries of each sequence: its last, or its first if padded."""
    q, k, v = arrays
    rows = slice(CHECKED_QUERIES) if row.shortest else slice(-CHECKED_QUERIES, None)
    options = {name: value for name, value in options.items() if name != "seq_lens_q"}
    wide = (array.double() for array in (q[:, rows], k, v))
    want = regard.attention(*wide, backend="reference", **options)
    return float((out[:, rows] - want).norm() / want.norm())


def best_times(calls, seconds):
    best = [math.inf] * len(calls)
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < 3 or time.perf_counter() < deadline:
        rounds += 1
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def measure(row, dtype_name, seconds, peaks):
    dtype = getattr(torch, dtype_name)
    arrays, options, pytorch = make_calls(row, dtype)

    def ours():
        return regard.attention(*arrays, backend="cpu", **options)

    error = error_of(ours(), arrays, options, row)
    if not error < TOLERANCES[dtype_name]:
        raise SystemExit(f"{row.name} in {dtype_name} is wrong: its relative error is {error:.1e}")
    own, theirs = best_times([ours, pytorch], seconds)
    targets = TARGETS.get(row.name) or TARGETS[row.name.partition("-")[0]]
    target = dict(zip(("float32", "bfloat16"), targets, strict=True)).get(dtype_name, "")
    rates = row.operations / own, row.elements * dtype.itemsize / own
    shares = (
        f"{rate / 1e9:.0f} ({rate / peak:.0%})" for rate, peak in zip(rates, peaks, strict=True)
    )
    return (
        f"| {row.name} | {dtype_name} | {1e3 * theirs:.2f} | {1e3 * own:.2f} | {theirs / own:.2f} "
        f"| {target} | {' | '.join(shares)} |"
    )


def machine_peaks(seconds, isa):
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

    def compute():
        return peak.multiply_adds(ctypes.c_long(1 << 22), ctypes.c_float(0.5))

    def read():
        peak.read_memory(ctypes.c_void_p(memory.data_ptr()), ctypes.c_long(memory.nbytes))

    computing, reading = best_times([compute, read], seconds)
    operations = compute()
    # Each thread does the same work, so this shows how many whole cores the threads amount to.
    gain = torch.get_num_threads() * thread_gain(compute, seconds)
    return (operations / computing, memory.nbytes / reading), gain


def own_call(name, dtype, scale=1):
    row = next(row for row in ROWS if row.name == name)
    arrays, options, _ = make_calls(row.scaled(scale), dtype)
    return lambda: regard.attention(*arrays, backend="cpu", **options)


def thread_gain(call, seconds):
    """How many times as fast it is on all threads as on one."""
    times = []
    for threads in (1, torch.get_num_threads()):
        torch.set_num_threads(threads)
        times += best_times([call], seconds)
    return times[0] / times[1]


def paging_cost(dtype_name, scale, seconds):
    """The time of paged decoding over that of dense, the two taking turns."""
    dtype = getattr(torch, dtype_name)
    calls = [own_call(name, dtype, scale) for name in ("decode-paged", "decode")]
    paged_time, dense_time = best_times(calls, seconds)
    return paged_time / dense_time


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [row.name for row in ROWS + NEIGHBOURS]
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--neighbours", action="store_true", help="add other lengths and sizes")
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, default=["float32", "bfloat16"])
    parser.add_argument("--seconds", type=float, default=2, help="spent timing each line")
    parser.add_argument("--scale", type=int, default=1, help="multiply each batch, for more cores")
    arguments = parser.parse_args()
    rows = ROWS + NEIGHBOURS if arguments.neighbours or arguments.only else ROWS

    torch.manual_seed(0)
    probe = torch.zeros(1, 1, 1)
    description = regard.plan(probe, probe, probe, backend="cpu").description
    print(f"Regard: {description}.")
    print(f"PyTorch {torch.__version__}: {torch.backends.cpu.get_cpu_capability()}.")
    peaks, peak_gain = machine_peaks(arguments.seconds, description.partition(",")[0])
    print(f"Peaks: {peaks[0] / 1e9:.0f} GFLOP/s in float32; {peaks[1] / 1e9:.1f} GB/s from memory.")
    gain = thread_gain(own_call("prefill", torch.float32), arguments.seconds)
    print(f"Over one thread, prefill gains {gain:.2f}× and the peak {peak_gain:.2f}×.")
    for dtype_name in arguments.dtypes:
        cost = paging_cost(dtype_name, arguments.scale, arguments.seconds)
        print(f"Paged decoding takes {cost:.2f}× the time of dense in {dtype_name}.")
    print()
    print("| Row | dtype | PyTorch ms | Regard ms | × PyTorch | Target | GFLOP/s | GB/s |")
    print("| --- | --- |" + " --: |" * 6)
    for row in rows:
        if not arguments.only or row.name in arguments.only:
            for dtype_name in arguments.dtypes:
                scaled = row.scaled(arguments.scale)
                print(measure(scaled, dtype_name, arguments.seconds, peaks), flush=True)


if __name__ == "__main__":
    main()
