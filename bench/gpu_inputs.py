"""A workload row, the work that it stands for, and random bfloat16 arrays for it."""

import dataclasses
import functools
import itertools
import json
from pathlib import Path
from typing import Any

import torch

# An H100's measured rates for a bfloat16 matrix product and for a copy.
FLOPS_PER_SECOND = 800e12
BYTES_PER_SECOND = 3.0e12

SAMPLED_QUERIES = 24


@dataclasses.dataclass(frozen=True)
class Workload:
    """One row of a workloads file. `seqs` lists (count, query length, key length)."""

    name: str
    group: str
    attn_type: str
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    seqs: tuple[tuple[int, int, int], ...]
    window: tuple[int, int] = (-1, -1)
    block_size: int | None = None
    fused_qkv: bool = False
    mla: bool = False
    vision: bool = False

    @classmethod
    def parse(cls, row: dict[str, Any]) -> "Workload":
        """A field that this class does not know raises `TypeError`."""
        fields = {"value_size": row["head_size"], **row}
        fields["attn_type"] = fields.pop("type")
        fields["seqs"] = tuple(map(tuple, row["seqs"]))
        fields["window"] = tuple(row.get("window", cls.window))
        return cls(**fields)

    @functools.cached_property
    def q_lens(self) -> list[int]:
        return [q_len for count, q_len, _ in self.seqs for _ in range(count)]

    @functools.cached_property
    def k_lens(self) -> list[int]:
        return [k_len for count, _, k_len in self.seqs for _ in range(count)]

    @property
    def causal(self) -> bool:
        return self.attn_type == "decoder"

    @property
    def uniform(self) -> bool:
        """Whether the packed arrays can be viewed as a dense batch."""
        return len(self.seqs) == 1

    @property
    def scale(self) -> float:
        return float(self.head_size**-0.5)

    def keys_seen(self, sequence: int, query: int) -> range:
        k_len = self.k_lens[sequence]
        position = k_len - self.q_lens[sequence] + query
        left, right = self.window[0], 0 if self.causal else self.window[1]
        begin = max(position - left, 0) if left >= 0 else 0
        return range(begin, min(position + right + 1, k_len) if right >= 0 else k_len)

    @functools.cached_property
    def flops(self) -> int:
        """Two products for each query and each key that it sees."""
        pairs = sum(
            len(self.keys_seen(sequence, query))
            for sequence, q_len in enumerate(self.q_lens)
            for query in range(q_len)
        )
        return 2 * pairs * self.heads * (self.head_size + self.value_size)

    @functools.cached_property
    def bytes(self) -> int:
        """Each query, output and visible key and value moves once."""
        keys = sum(k_len - self.keys_seen(i, 0).start for i, k_len in enumerate(self.k_lens))
        per_query = self.heads * (self.head_size + self.value_size)
        per_key = self.kv_heads * (self.head_size + (0 if self.mla else self.value_size))
        return torch.bfloat16.itemsize * (sum(self.q_lens) * per_query + keys * per_key)

    @property
    def floor(self) -> float:
        """Microseconds that an H100 needs for the arithmetic or the traffic, whichever is more."""
        return 1e6 * max(self.flops / FLOPS_PER_SECOND, self.bytes / BYTES_PER_SECOND)


def load_workloads(path: Path, only: list[str]) -> list[Workload]:
    """The file's rows; if `only` is not empty, those whose name or group it holds."""
    workloads = [Workload.parse(row) for row in json.loads(path.read_text())]
    known = {label for workload in workloads for label in (workload.name, workload.group)}
    if unknown := sorted(set(only) - known):
        raise ValueError(f"--only has {', '.join(unknown)}; known: {', '.join(sorted(known))}")
    return [row for row in workloads if not only or row.name in only or row.group in only]


def shuffled_table(workload: Workload, device: str) -> tuple[torch.Tensor, int]:
    """A block table with the blocks in random order, and how many there are."""
    assert workload.block_size is not None
    lengths = torch.tensor(workload.k_lens, device=device)[:, None]
    in_use = torch.arange(0, max(workload.k_lens), workload.block_size, device=device) < lengths
    blocks = int(in_use.sum())
    table = torch.zeros(in_use.shape, dtype=torch.int32, device=device)
    table[in_use] = torch.randperm(blocks, dtype=torch.int32, device=device)
    return table, blocks


class Inputs:
    """One set of arrays for a workload, packed by token."""

    def __init__(self, workload: Workload, device: str = "cuda") -> None:
        self.workload, self.device = workload, device
        self.q_offsets = list(itertools.accumulate(workload.q_lens, initial=0))
        self.k_offsets = list(itertools.accumulate(workload.k_lens, initial=0))
        self.cu_seqlens_q = self.integers(self.q_offsets)
        self.cu_seqlens_k = self.integers(self.k_offsets)
        self.q, self.k, self.v = self.arrays()

    def arrays(self) -> tuple[torch.Tensor, ...]:
        workload, queries, keys = self.workload, self.q_offsets[-1], self.k_offsets[-1]
        if workload.fused_qkv:
            heads = [workload.heads, workload.kv_heads, workload.kv_heads]
            projection = self.normal(queries, sum(heads), workload.head_size)
            return projection.split(heads, dim=1)
        q = self.normal(queries, workload.heads, workload.head_size)
        k = self.normal(keys, workload.kv_heads, workload.head_size)
        if workload.mla:
            return q, k, k[..., : workload.value_size]
        return q, k, self.normal(keys, workload.kv_heads, workload.value_size)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def integers(self, values: list[Any]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def dense(self) -> list[torch.Tensor]:
        """q, k and v of a uniform workload as [batch, tokens, heads, size]."""
        return [x.unflatten(0, (len(self.workload.q_lens), -1)) for x in (self.q, self.k, self.v)]

    @functools.cached_property
    def paged(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """(k_cache, v_cache, block_table), with the blocks in random order."""
        workload, block_size = self.workload, self.workload.block_size
        table, blocks = shuffled_table(workload, self.device)
        lengths = torch.tensor(workload.k_lens, device=self.device)[:, None]
        key = torch.arange(max(workload.k_lens), device=self.device)
        slots = (table[:, key // block_size] * block_size + key % block_size)[key < lengths]

        def cache_of(packed: torch.Tensor) -> torch.Tensor:
            cache = self.normal(blocks, block_size, *packed.shape[1:])
            cache.flatten(0, 1)[slots] = packed
            return cache

        k_cache = cache_of(self.k)
        v_cache = k_cache[..., : workload.value_size] if workload.mla else cache_of(self.v)
        return k_cache, v_cache, table

    def exact(self, sequence: int, query: int) -> torch.Tensor:
        """One query's result, [heads, value_size], in float64."""
        workload = self.workload
        seen, first = workload.keys_seen(sequence, query), self.k_offsets[sequence]
        k, v = (x[first + seen.start : first + seen.stop].double() for x in (self.k, self.v))
        weights = torch.softmax(self.scores(self.q_offsets[sequence] + query, k), dim=-1)
        return (weights @ v.transpose(0, 1)).flatten(0, 1)

    def scores(self, row: int, k: torch.Tensor) -> torch.Tensor:
        """[kv_heads, group, keys] for one row of q, against float64 keys."""
        q = self.q[row].double().view(self.workload.kv_heads, -1, self.workload.head_size)
        return self.workload.scale * q @ k.permute(1, 2, 0)

    @functools.cached_property
    def _sample(self) -> tuple[list[int], torch.Tensor]:
        """Some query rows, and their results in float64."""
        workload = self.workload
        rows, results = [], []
        for sequence in torch.randint(len(workload.q_lens), [SAMPLED_QUERIES]).tolist():
            query = int(torch.randint(workload.q_lens[sequence], []))
            rows.append(self.q_offsets[sequence] + query)
            results.append(self.exact(sequence, query))
        return rows, torch.stack(results)

    def error(self, out: torch.Tensor) -> float:
        """‖out - ref‖ / ‖ref‖ over the sampled rows."""
        rows, exact = self._sample
        return float(torch.dist(out[rows].double(), exact) / exact.norm())
