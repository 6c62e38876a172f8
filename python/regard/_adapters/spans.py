"""Where a call's sequences lie, worked out on the device.

Nothing here waits for the GPU, so a run can be captured, and a replay follows changed lengths.
Nothing has checked the index arrays either, so every value is clamped where it is read.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard._reports import Declined

Result = Tensor | tuple[Tensor, Tensor]

QUERY_INDICES = frozenset({"cu_seqlens_q", "seq_starts_q", "seq_lens_q"})
KEY_INDICES = frozenset({"cu_seqlens_k", "seq_starts", "seq_lens"})

# The libraries put sequences on an axis of the grid that CUDA limits to this.
_MOST_IN_A_GRID = 65535
# The smallest whose product with log2(e) survives a kernel that flushes denormals.
_LEAST_SCALE = 2.0**-126


class Spans(NamedTuple):
    """Each sequence's first token and its length, as int64. Ragged spans are in order."""

    starts: Tensor
    lengths: Tensor


class Rows(NamedTuple):
    """For each row of q: its sequence, its index in that, and whether it is padding."""

    sequence: Tensor
    place: Tensor
    padding: Tensor


class Call:
    """What is known of a call when it is planned. Its methods read the index arrays afresh.

    Attributes:
        left: How far back a query sees, or None if without limit; `right` likewise.
        empty: Whether the shapes alone show that no query sees a key.
    """

    def __init__(self, q: Tensor, k: Tensor, options: dict[str, Any]) -> None:
        self.options, self.device, self.ragged = options, q.device, q.dim() == 3
        self.table: Tensor | None = options.get("block_table")
        offsets = options.get("cu_seqlens_q")
        self.batch = len(q) if not self.ragged else 1 if offsets is None else len(offsets) - 1
        self.q_tokens = q.shape[-3]
        self.q_rows = q.shape[:-2].numel()
        self.blocks, self.block_size = (0, 1) if self.table is None else k.shape[:2]
        self.k_tokens = k.shape[-3] * (1 if self.table is None else self.table.shape[1])
        self.most_queries: int = options["max_seqlen_q"]
        self.most_keys: int = options["max_seqlen_k"]
        reach = self.most_queries + self.most_keys
        window = options.get("window", (-1, -1))
        left, right = (side if 0 <= side < reach else None for side in window)
        self.left: int | None = left
        self.right: int | None = 0 if options["causal"] else right
        self.empty = 0 in (self.batch, self.most_queries, self.most_keys, q.numel(), k.numel())

    def arange(self, count: int) -> Tensor:
        """Return 0 to `count` - 1."""
        return torch.arange(count, device=self.device)

    def queries(self) -> Spans:
        """Return the queries' spans."""
        return self._spans(self.q_tokens, "cu_seqlens_q", "seq_starts_q", "seq_lens_q")

    def keys(self) -> Spans:
        """Return the keys' spans. Paged keys all start at 0."""
        return self._spans(self.k_tokens, "cu_seqlens_k", "seq_starts", "seq_lens")

    def behind_window(self, queries: Spans, keys: Spans) -> Tensor:
        """Return how many of each sequence's first keys no query sees. They may hold NaN."""
        if self.left is None:
            return torch.zeros_like(keys.lengths)
        return (keys.lengths - queries.lengths - self.left).clamp(min=0)

    def rows(self, queries: Spans) -> Rows:
        """Return arrays that broadcast to q's leading axes."""
        token = self.arange(self.q_tokens)
        if self.ragged:
            ends = queries.starts + queries.lengths
            sequence = torch.searchsorted(ends, token, right=True).clamp(max=self.batch - 1)
        else:
            sequence = self.arange(self.batch)[:, None]
        place = token - queries.starts[sequence]
        return Rows(sequence, place, (place < 0) | (place >= queries.lengths[sequence]))

    def nothing_seen(self, q: Tensor, k: Tensor, v: Tensor) -> Result:
        """Return the result of an `empty` call."""
        out = q.new_zeros((*q.shape[:-1], v.shape[-1]))
        if not self.options.get("return_lse"):
            return out
        return out, q.new_full(q.shape[:-1], -math.inf, dtype=torch.float32)

    def _spans(self, tokens: int, *names: str) -> Spans:
        offsets, starts, lengths = (
            self.options[name].long().clamp(0, tokens) if name in self.options else None
            for name in names
        )
        if offsets is not None:
            offsets = offsets.cummax(0).values
            return Spans(offsets[:-1], offsets.diff())
        if starts is None:
            starts = torch.zeros(self.batch, dtype=torch.int64, device=self.device)
        room = tokens - starts
        return Spans(starts, room if lengths is None else lengths.minimum(room))


def pitch_in_place(k: Tensor, v: Tensor) -> int | None:
    """Return the tokens between two sequences of unpaged keys; None unless it is whole."""
    if k.dim() == 3:
        return 0
    outer, inner = k.stride()[:2]
    if k.stride() != v.stride() or inner == 0 or outer % inner or len(k) * outer >= 2**31 * inner:
        joined = all(len(x) == 1 or x.stride(0) == x.shape[1] * x.stride(1) for x in (k, v))
        return k.shape[1] if joined else None
    return outer // inner


def by_token(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, int]:
    """Return unpaged keys and values as [tokens, heads, size], and the tokens between sequences.

    They are copied only where `pitch_in_place` has no answer.
    """
    if k.dim() == 3:
        return k, v, 0
    pitch, tokens = pitch_in_place(k, v), k.shape[1]
    if pitch is None or pitch == tokens:
        return k.flatten(0, 1), v.flatten(0, 1), tokens
    shape = ((len(k) - 1) * pitch + tokens, *k.shape[2:])
    return k.as_strided(shape, k.stride()[1:]), v.as_strided(shape, v.stride()[1:]), pitch


def positive_scale(scale: float) -> tuple[int, float]:
    """Return a factor for q and a scale, for a kernel that masks before it scales."""
    if scale == 0:
        return 0, 1.0
    if abs(scale) < _LEAST_SCALE:
        raise Declined(f"scale is {scale}; its kernels would take that for 0")
    return (1 if scale > 0 else -1), abs(scale)


def require_grid_for(count: int, what: str) -> None:
    """Decline more sequences than a kernel can be launched on."""
    if count > _MOST_IN_A_GRID:
        raise Declined(f"its kernel would get {count} {what}, and takes {_MOST_IN_A_GRID}")


def require_no_capture(array: Tensor) -> None:
    """Decline what is about to compile or wait for the GPU, if that would ruin a capture."""
    if array.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Declined("a graph is being captured; plan a call like this one beforehand")
