"""Times the cpu backend beside PyTorch's scaled_dot_product_attention.

    python bench/cpu.py [--only NAME ...] [--neighbours] [--dtypes float32 bfloat16]

The two take turns and each keeps its best time, so that other load on the machine favours neither.
Each gets the layout that it documents: [batch, tokens, heads, size] for Regard, with heads before
tokens for PyTorch. Regard plans within each timed call, and is first checked against `reference`.
"""

import argparse
import dataclasses
import math
import time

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
    targets: tuple[float, float] | None = None  # × PyTorch in float32 and bfloat16.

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


ROWS = [
    Row("vision", 1, 16, 16, 72, 1024, 1024, targets=(1.1, 1.1)),
    Row("bert", 16, 12, 12, 64, 128, 128, targets=(1.3, 1.3)),
    Row("prefill", 1, 32, 8, 128, 1024, 1024, causal=True, targets=(1.3, 1.3)),
    Row("decode", 4, 32, 8, 128, 1, 4096, targets=(2, 5)),
    Row("decode-paged", 4, 32, 8, 128, 1, 4096, block_size=16),
    Row("bert-padded", 8, 12, 12, 64, 512, 512, shortest=16, targets=(2, 2)),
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


def measure(row, dtype_name, seconds):
    dtype = getattr(torch, dtype_name)
    arrays, options, pytorch = make_calls(row, dtype)

    def ours():
        return regard.attention(*arrays, backend="cpu", **options)

    error = error_of(ours(), arrays, options, row)
    if not error < TOLERANCES[dtype_name]:
        raise SystemExit(f"{row.name} in {dtype_name} is wrong: its relative error is {error:.1e}")
    own, theirs = best_times([ours, pytorch], seconds)
    target = dict(zip(("float32", "bfloat16"), row.targets or (), strict=False)).get(dtype_name, "")
    return (
        f"| {row.name} | {dtype_name} | {1e3 * theirs:.2f} | {1e3 * own:.2f} | {theirs / own:.2f} "
        f"| {target} | {row.operations / own / 1e9:.0f} "
        f"| {row.elements * dtype.itemsize / own / 1e9:.1f} | {error:.1e} |"
    )


def machine_rates(seconds):
    """What PyTorch reaches in a large float32 product and in a large sum, for scale."""
    square, long = torch.randn(2048, 2048), torch.ones(1 << 26)
    product, read = best_times([lambda: square @ square, long.sum], seconds)
    return (
        f"Its float32 product reaches {2 * len(square) ** 3 / product / 1e9:.0f} GFLOP/s, "
        f"and its sum reads {long.nbytes / read / 1e9:.1f} GB/s."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [row.name for row in ROWS + NEIGHBOURS]
    parser.add_argument("--only", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--neighbours", action="store_true", help="add other lengths and sizes")
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, default=["float32", "bfloat16"])
    parser.add_argument("--seconds", type=float, default=2, help="spent timing each line")
    arguments = parser.parse_args()
    rows = ROWS + NEIGHBOURS if arguments.neighbours or arguments.only else ROWS

    torch.manual_seed(0)
    probe = torch.zeros(1, 1, 1)
    print(f"Regard: {regard.plan(probe, probe, probe, backend='cpu').description}.")
    print(f"PyTorch {torch.__version__}: {torch.backends.cpu.get_cpu_capability()}.")
    print(machine_rates(arguments.seconds), end="\n\n")
    print("| Row | dtype | PyTorch ms | Regard ms | × PyTorch | Target | GFLOP/s | GB/s | Error |")
    print("| --- | --- |" + " --: |" * 7)
    for row in rows:
        if not arguments.only or row.name in arguments.only:
            for dtype_name in arguments.dtypes:
                print(measure(row, dtype_name, arguments.seconds), flush=True)


if __name__ == "__main__":
    main()
