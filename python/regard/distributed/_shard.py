"""One rank's arrays, and attention on pieces of them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from regard._api import attention
from regard.distributed._pieces import UNBOUNDED, Piece, Window, common_window

QUERY_LAYOUT = ("cu_seqlens_q", "seq_lens_q", "seq_starts_q", "max_seqlen_q")
KEY_LAYOUT = ("cu_seqlens_k", "seq_lens", "seq_starts", "block_table", "max_seqlen_k")


def _listed(array: Any) -> list[int]:
    return torch.as_tensor(array).tolist()


def _spans(tensor: Tensor, offsets: Any, starts: Any, lengths: Any) -> list[range]:
    if tensor.ndim == 3:
        ends = [0, tensor.shape[0]] if offsets is None else _listed(offsets)
        return [range(begin, end) for begin, end in pairwise(ends)]
    if lengths is None:
        begins = [0] * tensor.shape[0] if starts is None else _listed(starts)
        return [range(begin, tensor.shape[1]) for begin in begins]
    counts = _listed(lengths)
    begins = [0] * len(counts) if starts is None else _listed(starts)
    return [range(begin, begin + count) for begin, count in zip(begins, counts, strict=True)]


@dataclass(frozen=True)
class Shard:
    """The arrays, and the options that say where their sequences are."""

    q: Tensor
    k: Tensor
    v: Tensor
    layout: dict[str, Any]

    @cached_property
    def queries(self) -> list[range]:
        """Each sequence's place on q's token axis. Reading it waits for a GPU."""
        given = self.layout.get
        return _spans(self.q, given("cu_seqlens_q"), given("seq_starts_q"), given("seq_lens_q"))

    @cached_property
    def keys(self) -> list[range]:
        """Likewise for k; paged keys count from 0."""
        given = self.layout.get
        offsets = given("cu_seqlens_k", given("cu_seqlens_q"))
        return _spans(self.k, offsets, given("seq_starts"), given("seq_lens"))

    def query_rows(self, tensor: Tensor, sequence: int) -> Tensor:
        """A view of one sequence in a tensor whose leading axes are q's."""
        span = self.queries[sequence]
        return (tensor[sequence] if self.q.ndim == 4 else tensor)[span.start : span.stop]

    def key_rows(self, tensor: Tensor, sequence: int, piece: Piece) -> Tensor:
        """The piece's part of k or v, as `[tokens, kv_heads, size]`; a copy if they are paged."""
        if "block_table" not in self.layout:
            span = self.keys[sequence][piece.begin : piece.end]
            return (tensor[sequence] if self.k.ndim == 4 else tensor)[span.start : span.stop]
        size = tensor.shape[1]
        blocks = self._blocks(sequence)[piece.begin // size : -(-piece.end // size)]
        return tensor.index_select(0, blocks).flatten(0, 1)[piece.begin % size :][: piece.keys]

    def _blocks(self, sequence: int) -> Tensor:
        row = self.layout["block_table"][sequence]
        return torch.as_tensor(row, dtype=torch.int64, device=self.k.device)

    def attend(self, pieces: list[Piece], scoring: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """One piece for each sequence: in one call if a window fits them all, else one by one."""
        lengths = ([len(span) for span in spans] for spans in (self.queries, self.keys))
        window = common_window(pieces, *lengths)
        if window is not None:
            return _attend(self.q, self.k, self.v, window, scoring | self.layout)
        out, lse = self.attend_to_no_keys(sinks=None)
        for sequence, piece in enumerate(pieces):
            if piece.queries == 0:
                continue
            if "block_table" in self.layout:
                k, v = self.k, self.v
                layout = {"block_table": self._blocks(sequence)[None], "seq_lens": [piece.end]}
            else:
                k, v = (self.key_rows(x, sequence, piece) for x in (self.k, self.v))
                layout = {}
            q, *results = (
                self.query_rows(x, sequence)[: piece.queries] for x in (self.q, out, lse)
            )
            parts = _attend(q, k, v, piece.window, scoring | layout)
            for result, part in zip(results, parts, strict=True):
                result.copy_(part)
        return out, lse

    def attend_to_no_keys(self, sinks: Any) -> tuple[Tensor, Tensor]:
        """The sinks as a part of their own, so that they count once. Padding rows get none."""
        if sinks is None:
            out = self.q.new_zeros((*self.q.shape[:-1], self.v.shape[-1]))
            return out, self.q.new_full(self.q.shape[:-1], -torch.inf, dtype=torch.float32)
        layout = {name: self.layout[name] for name in QUERY_LAYOUT if name in self.layout}
        if "cu_seqlens_q" in layout:
            count = len(layout["cu_seqlens_q"])
            layout["cu_seqlens_k"] = self.q.new_zeros(count, dtype=torch.int32)
        k, v = (self.q.new_empty((*self.q.shape[:-3], 0, 1, x.shape[-1])) for x in (self.k, self.v))
        return attention(self.q, k, v, sinks=sinks, return_lse=True, **layout)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, window: Window, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    left, right = window
    causal = right == 0
    window = left, UNBOUNDED if causal else right
    return attention(q, k, v, causal=causal, window=window, return_lse=True, **options)
