"""The cases of test_distributed.py, and the program that one rank runs on them."""

import itertools
import random
import sys
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import regard.distributed

RANKS = 4
HEADS, KV_HEADS, BLOCK = 6, 2, 3
SINKS = [2.0, -1.0, 0.5, 4.0, -torch.inf, 0.0]


@dataclass
class Case:
    """`keys[b][r]` is rank r's share of sequence b; `queries` is alike, or in a decode a number."""

    queries: list
    keys: list
    layout: str = "ragged"
    options: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    cache_dtype: torch.dtype | None = None
    members: tuple | None = None
    sizes: tuple = (16, 10)  # Of keys and of values.

    def runs_on(self, device):
        return device == "cpu" or not (self.dtype == torch.float64 or "backend" in self.options)

    @property
    def is_decode(self):
        return isinstance(self.queries[0], int)

    def sequences(self):
        """The whole q, k and v of each sequence."""
        generator = torch.Generator().manual_seed(0)
        cache_dtype = self.cache_dtype or self.dtype
        return [
            [
                torch.randn(shape, generator=generator).to(dtype)
                for shape, dtype in (
                    (
                        (queries if self.is_decode else sum(queries), HEADS, self.sizes[0]),
                        self.dtype,
                    ),
                    ((sum(keys), KV_HEADS, self.sizes[0]), cache_dtype),
                    ((sum(keys), KV_HEADS, self.sizes[1]), cache_dtype),
                )
            ]
            for queries, keys in zip(self.queries, self.keys, strict=True)
        ]

    def query_share(self, wholes, rank):
        if self.is_decode:
            return list(wholes)
        return [x.split(counts)[rank] for x, counts in zip(wholes, self.queries, strict=True)]

    def lay_out_queries(self, rows, fill):
        """With some padding, unless there is one query for each sequence."""
        if self.layout == "dense" and all(len(x) == 1 for x in rows):
            return torch.stack(rows), {}
        if self.layout == "dense":
            return dense(rows, fill, "seq_starts_q", "seq_lens_q")
        return ragged(rows, fill, "cu_seqlens_q")

    def arguments(self, rank):
        whole_q, *wholes = zip(*self.sequences(), strict=True)
        q, options = self.lay_out_queries(self.query_share(whole_q, rank), torch.nan)
        laid_out = []
        for whole in wholes:
            rows = [x.split(counts)[rank] for x, counts in zip(whole, self.keys, strict=True)]
            tensor, layout = KEY_LAYOUTS[self.layout](rows)
            laid_out.append(tensor)
        return (q, *laid_out), options | layout | self.options


def filled(like, fill, *leading):
    return torch.full((*leading, *like.shape[1:]), fill).to(like.dtype)


def ragged(rows, fill, offsets):
    ends = [0, *itertools.accumulate(map(len, rows))]
    return torch.cat([*rows, filled(rows[0], fill, 1)]), {offsets: torch.tensor(ends)}


def dense(rows, fill, starts, lengths):
    tensor = filled(rows[0], fill, len(rows), max(map(len, rows)) + len(rows))
    for index, x in enumerate(rows):
        tensor[index, index : index + len(x)] = x
    return tensor, {starts: list(range(len(rows))), lengths: torch.tensor([len(x) for x in rows])}


def paged(rows):
    width = -(-max(map(len, rows)) // BLOCK)
    table = torch.arange(len(rows) * width, dtype=torch.int32).flip(0).view(len(rows), width)
    cache = filled(rows[0], torch.nan, table.numel(), BLOCK)
    for blocks, x in zip(table, rows, strict=True):
        for token, row in enumerate(x):
            cache[int(blocks[token // BLOCK]), token % BLOCK] = row
        blocks[-(-len(x) // BLOCK) :] = -1
    return cache, {"block_table": table, "seq_lens": [len(x) for x in rows]}


KEY_LAYOUTS = {
    "ragged": lambda rows: ragged(rows, torch.nan, "cu_seqlens_k"),
    "dense": lambda rows: dense(rows, torch.nan, "seq_starts", "seq_lens"),
    "paged": paged,
}


def random_case(seed):
    draw = random.Random(seed)
    batch = range(draw.randint(1, 3))

    def shares():
        return [[draw.choice([0, 0, 1, 2, 5, 9]) for _ in range(RANKS)] for _ in batch]

    options = {
        "causal": draw.random() < 0.6,
        "window": draw.choice([None, (draw.randint(-1, 12), draw.randint(-1, 6))]),
        "sinks": draw.choice([None, SINKS]),
    }
    queries = shares() if seed % 2 else [draw.choice([0, 1, 1, 3, 12]) for _ in batch]
    return Case(queries, shares(), draw.choice(list(KEY_LAYOUTS)), options)


UNEVEN = [[7, 0, 19, 2], [1, 13, 4, 0], [0, 0, 0, 0]]
NO_RANK_0 = [[0, 9, 0, 5]]
CAUSAL = {"causal": True, "sinks": torch.tensor(SINKS)}
FP8 = {"causal": True, "k_scale": 0.5, "v_scale": torch.tensor([2.0, 3.0])}

CASES = {}
for stage, queries in {"prefill": UNEVEN, "decode": [1, 1, 1], "chunk": [6, 20, 2]}.items():
    for layout in KEY_LAYOUTS:
        CASES[f"{stage}-{layout}"] = Case(queries, UNEVEN, layout)
        CASES[f"{stage}-{layout}-causal-sinks"] = Case(queries, UNEVEN, layout, CAUSAL)
        CASES[f"{stage}-{layout}-window"] = Case(queries, UNEVEN, layout, {"window": (4, 2)})
        CASES[f"{stage}-{layout}-empty-ranks"] = Case(
            NO_RANK_0 if stage == "prefill" else queries[:1], NO_RANK_0, layout, CAUSAL
        )
    scores = {"attn_type": "decoder", "scale": 0.7, "softcap": 2.0, "backend": "reference"}
    CASES[f"{stage}-scores"] = Case(queries, UNEVEN, "dense", scores)
    CASES[f"{stage}-fp8"] = Case(queries, UNEVEN, "paged", FP8, cache_dtype=torch.float8_e4m3fn)
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        CASES[f"{stage}-{dtype}"] = Case(queries, UNEVEN, "dense", CAUSAL, dtype)
    for layout in KEY_LAYOUTS:
        keys = [[700, 300], [0, 513]]
        long = [[300, 200], [40, 90]] if stage == "prefill" else queries[:2]
        CASES[f"{stage}-{layout}-long-on-two"] = Case(
            long, keys, layout, CAUSAL, torch.bfloat16, members=(0, 2), sizes=(64, 64)
        )
CASES["decode-bounded"] = Case([1, 0, 1], UNEVEN, "paged", CAUSAL | {"max_seqlen_q": 1})
CASES["prefill-subgroup"] = Case([[3, 8]], [[9, 5]], "ragged", CAUSAL, members=(1, 3))
CASES["decode-subgroup"] = Case([7], [[9, 5]], "ragged", CAUSAL, members=(1, 3))
CASES |= {f"random-{seed}": random_case(seed) for seed in range(80)}


def run(case, group=None, device="cpu", **changes):
    inputs, options = tree_map_only(
        torch.Tensor, lambda x: x.to(device), case.arguments(dist.get_rank(group))
    )
    function = regard.distributed.decode if case.is_decode else regard.distributed.prefill
    return function(*inputs, group=group, return_lse=True, **options | changes)


def backward_through(case):
    out, _ = run(case, sinks=torch.zeros(HEADS, requires_grad=True))
    out.sum().backward()


def faults(rank, outsider_group):
    """Calls that must raise on every rank."""
    prefill, chunk = CASES["prefill-paged"], CASES["chunk-paged-causal-sinks"]
    return {
        "lengths": lambda: run(prefill, **{"seq_lens": [99, 0, 0]} if rank == 2 else {}),
        "scale": lambda: run(prefill, scale=0.5 if rank == 3 else 0.25),
        "queries": lambda: run(chunk, cu_seqlens_q=[0, 1, 2, 3 + (rank == 1)]),
        "mask": lambda: run(chunk, mask=[True]),
        "unknown": lambda: run(prefill, dropout=0.0),
        "group": lambda: regard.distributed.decode(*torch.ones(3, 1, 1, 1), group=outsider_group),
        "prefill backward": lambda: backward_through(prefill),
        "decode backward": lambda: backward_through(chunk),
    }


def traffic(call):
    """The bytes of keys, values and results that this rank receives during `call`."""
    received = []
    batch, gather = dist.batch_isend_irecv, dist.all_gather_into_tensor

    def counted_batch(operations):
        received.extend(x.tensor.nbytes for x in operations if x.op is dist.irecv)
        return batch(operations)

    def counted_gather(everyone, mine, group):
        received.append(everyone.nbytes - mine.nbytes)
        return gather(everyone, mine, group)

    dist.batch_isend_irecv, dist.all_gather_into_tensor = counted_batch, counted_gather
    try:
        call()
    finally:
        dist.batch_isend_irecv, dist.all_gather_into_tensor = batch, gather
    return sum(received)


def traffic_by_call():
    x = torch.randn(1, 32, 8, 16).bfloat16()
    prefill, decode = regard.distributed.prefill, regard.distributed.decode
    return {
        "full": traffic(lambda: prefill(x, x, x)),
        "causal": traffic(lambda: prefill(x, x, x, causal=True)),
        "window": traffic(lambda: prefill(x, x, x, causal=True, window=(5, 0))),
        "decode": traffic(lambda: decode(x[:, :1], x, x, causal=True)),
    }


def main(rank, folder, device):
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=120), RANKS, rank)
    groups = {None: None} | {pair: dist.new_group(pair) for pair in ((1, 3), (0, 2))}
    results = {
        name: run(case, groups[case.members], device)
        for name, case in CASES.items()
        if case.runs_on(device) and (case.members is None or rank in case.members)
    }
    for name, call in faults(rank, groups[(0, 2) if rank % 2 else (1, 3)]).items():
        try:
            call()
        except (TypeError, ValueError, RuntimeError) as error:
            results[name] = f"{type(error).__name__}: {error}"
    results["traffic"] = traffic_by_call()
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
