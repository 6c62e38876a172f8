"""A row's arrays. The same row, device and seed give the same values in any process."""

from __future__ import annotations

import functools
import itertools
import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from harness.masks import make_mask

if TYPE_CHECKING:
    from regard._workloads import Workload

FP8 = torch.float8_e4m3fn
SOFTCAP_GAIN = 5  # On the queries. Unit-normal scores would never come near a model's cap.


class Case:
    """`q` is packed by token. So are `k` and `v`, unless the row is paged: then they are caches."""

    def __init__(self, row: Workload, device: str = "cuda", seed: int = 0) -> None:
        self.row, self.device = row, device
        self._random = torch.Generator(device).manual_seed(seed)
        self.dtype: torch.dtype = getattr(torch, row.dtype)
        self.value_size = row.value_size or row.head_size
        self.scale = 1 / math.sqrt(row.head_size)
        self.causal = row.type == "decoder"
        self.uniform = len(row.seqs) == 1

        self.q_lens = [queries for count, queries, _ in row.seqs for _ in range(count)]
        self.k_lens = [keys for count, _, keys in row.seqs for _ in range(count)]
        self.batch, self.max_q, self.max_k = len(self.q_lens), max(self.q_lens), max(self.k_lens)
        self.q_starts = list(itertools.accumulate(self.q_lens, initial=0))
        self.k_starts = list(itertools.accumulate(self.k_lens, initial=0))
        self.cu_seqlens_q = self.int32(self.q_starts)
        self.cu_seqlens_k = self.int32(self.k_starts)
        self.seq_lens = self.int32(self.k_lens)

        self.block_table = self._block_table(row.block_size) if row.block_size else None
        self.q, self.k, self.v = self._fused() if row.fused_qkv else self._separate()
        if row.softcap:
            self.q *= SOFTCAP_GAIN

        scores = self.batch, row.heads, self.max_q, self.max_k
        self.mask = self._mask(row.mask, scores) if row.mask else None
        shares = torch.arange(1, row.heads + 1, device=device) / row.heads
        self.sinks = 8 * shares if row.sinks else None
        self.alibi_slopes = torch.exp2(-8 * shares) if row.alibi else None
        self.indices = self._indices(row.top_k) if row.top_k else None

    def _mask(self, kind: str, scores: tuple[int, int, int, int]) -> Tensor:
        return make_mask(kind, scores, self.dtype, self._random)

    def int32(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    @functools.cached_property
    def spans(self) -> tuple[Tensor, Tensor]:
        """For each query, on the host: the first key that its window shows, and how many."""
        q_lens = torch.tensor(self.q_lens)
        k_len = torch.tensor(self.k_lens).repeat_interleave(q_lens)
        q_end = torch.tensor(self.q_starts[1:]).repeat_interleave(q_lens)
        position = k_len - q_end + torch.arange(self.q_starts[-1])
        left, right = self.row.window[0], 0 if self.causal else self.row.window[1]
        first = (position - left).clamp(min=0) if left >= 0 else torch.zeros_like(position)
        end = k_len.minimum(position + right + 1) if right >= 0 else k_len
        return first, (end - first).clamp(min=0)

    def stored(self, sequence: int | Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Those keys of a sequence, and their values: [keys, kv_heads, size]."""
        if self.block_table is None:
            where: tuple[Tensor, ...] = (self.cu_seqlens_k[sequence] + keys,)
        else:
            size = self.row.block_size
            where = self.block_table[sequence, keys // size], keys % size
        return self.k[where], self.v[where]

    @functools.cached_property
    def packed(self) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v by token, for a library that has no paged cache."""
        if self.block_table is None:
            return self.q, self.k, self.v
        present = torch.arange(self.max_k, device=self.device) < self.seq_lens[:, None]
        return self.q, *self.stored(*present.nonzero(as_tuple=True))

    def dense(self) -> list[Tensor]:
        """q, k and v of a uniform row as [batch, tokens, heads, size]."""
        return [array.unflatten(0, (self.batch, -1)) for array in self.packed]

    def _normal(self, *shape: int, stored: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, dtype=self.dtype, device=self.device, generator=self._random)
        return values.to(stored or self.dtype)

    def _fused(self) -> tuple[Tensor, ...]:
        row = self.row
        shapes = [(row.heads, row.head_size), (row.kv_heads, row.head_size)]
        shapes.append((row.kv_heads, self.value_size))
        widths = [heads * size for heads, size in shapes]
        parts = self._normal(self.q_starts[-1], sum(widths)).split(widths, dim=1)
        return tuple(part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))

    def _separate(self) -> tuple[Tensor, ...]:
        row = self.row
        slots = [self.k_starts[-1]]
        if self.block_table is not None:
            slots = [int(self.block_table.max()) + 1, row.block_size]

        def cache(size: int) -> Tensor:
            return self._normal(*slots, row.kv_heads, size, stored=FP8 if row.fp8 else None)

        q, k = self._normal(self.q_starts[-1], row.heads, row.head_size), cache(row.head_size)
        return q, k, k[..., : self.value_size] if row.mla else cache(self.value_size)

    def _block_table(self, size: int) -> Tensor:
        """Blocks in random order. Sequence i has the prefix of sequence i % groups."""
        groups, prefix = self.row.shared_prefix or (self.batch, 0)
        width = max(-(-self.max_k // size), self.row.planned_context // size)
        owned = torch.arange(width, device=self.device) * size < self.seq_lens[:, None]
        owned[groups:, : prefix // size] = False
        table = torch.zeros(owned.shape, dtype=torch.int32, device=self.device)
        order = torch.randperm(int(owned.sum()), device=self.device, generator=self._random)
        table[owned] = order.int()
        leaders = torch.arange(self.batch, device=self.device) % groups
        table[:, : prefix // size] = table[leaders, : prefix // size]
        return table

    def _indices(self, top_k: int) -> Tensor:
        """For each query, `top_k` of its keys, evenly spaced; -1 where it has too few."""
        first, length = (array.to(self.device)[:, None] for array in self.spans)
        pick, count = torch.arange(top_k, device=self.device), length.clamp(max=top_k)
        return torch.where(pick < count, first + pick * length // count.clamp(min=1), -1).int()


class UnfilledCase(Case):
    """For asking how a row would be run: q, k, v and a bias have addresses and no values."""

    def __init__(self, row: Workload) -> None:
        super().__init__(row, "cpu")

    def _normal(self, *shape: int, stored: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=stored or self.dtype)

    def _mask(self, kind: str, scores: tuple[int, int, int, int]) -> Tensor:
        return self._normal(1, *scores[1:]) if kind == "bias" else super()._mask(kind, scores)
