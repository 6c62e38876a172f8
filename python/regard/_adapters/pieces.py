"""Cuts a call into dense pieces on the host, for a library that knows no lengths and no pages."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# A piece that needs a mask has about this many scores, which keeps memory linear in tokens.
_MOST_SCORES = {"cpu": 2**24, "cuda": 2**27}


@dataclass(frozen=True)
class Piece:
    """Some queries of sequences of one length, and the stretch of keys that they might see.

    Attributes:
        q: [sequences, heads, tokens, size], as are `k` and `v`.
        position: The first query's, counted from the first of these keys.
        left: How far back a query sees; `right` likewise.
        mask: The caller's, for these queries and keys.
        padding: How many of these keys, from the first, each sequence must not see.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    position: int
    left: int
    right: int
    mask: Tensor | None
    padding: Tensor | None


def _spans(array: Tensor, batch: int, options: dict[str, Any], side: str) -> list[tuple[int, int]]:
    """Return each sequence's start and length. `side` is "q" or "k"."""
    offsets = options.get(f"cu_seqlens_{side}")
    if offsets is not None:
        return [(start, end - start) for start, end in itertools.pairwise(offsets.tolist())]
    suffix = "_q" if side == "q" else ""
    starts, lengths = (options.get(name + suffix) for name in ("seq_starts", "seq_lens"))
    starts = [0] * batch if starts is None else starts.tolist()
    lengths = [array.shape[-3] - s for s in starts] if lengths is None else lengths.tolist()
    return list(zip(starts, lengths, strict=True))


def _rows(array: Tensor, sequences: slice, start: int, count: int) -> Tensor:
    """Return a view, [sequences, heads, tokens, size], of a dense or a ragged array."""
    dense = array[sequences] if array.dim() == 4 else array[None]
    return dense[:, start : start + count].transpose(1, 2)


def _gathered(cache: Tensor, table: Tensor, start: int, count: int) -> Tensor:
    keys, block_size = torch.arange(start, start + count), cache.shape[1]
    return cache[table[:, keys // block_size].long(), keys % block_size].transpose(1, 2)


def _groups(
    q: Tensor, k: Tensor, options: dict[str, Any]
) -> Iterator[tuple[slice, tuple[int, int], tuple[int, int]]]:
    """Yield sequences with their two spans. Dense neighbours that are alike go together."""
    offsets = options.get("cu_seqlens_q")
    batch = len(q) if q.dim() == 4 else 1 if offsets is None else len(offsets) - 1
    spans = zip(_spans(q, batch, options, "q"), _spans(k, batch, options, "k"), strict=True)
    first = 0
    for (queries, keys), alike in itertools.groupby(spans):
        count = len(list(alike))
        if queries[1] != 0:
            yield slice(first, first + count), queries, keys
        first += count


def attend_in_pieces(
    attend: Callable[[Piece], Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    *,
    whole: Callable[[int, int], bool] = lambda queries, keys: False,
    padding: Tensor | None = None,
) -> Tensor:
    """Return the result. A piece has at least one key, though some of its queries may see none.

    `whole` says of a sequence's lengths whether `attend` takes it without holding its scores.
    `padding` counts each sequence's first keys that are there only to fill the array.
    """
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]))
    table, mask = options.get("block_table"), options.get("mask")
    most_scores = _MOST_SCORES[q.device.type]
    for sequences, (q_start, queries), (k_start, keys) in _groups(q, k, options):
        everything = queries + keys
        window = options.get("window", (-1, -1))
        left, right = (everything if side < 0 else min(side, everything) for side in window)
        right = 0 if options["causal"] else right
        scores = (sequences.stop - sequences.start) * q.shape[-2] * max(keys, 1)
        step = queries if whole(queries, keys) else max(most_scores // scores, 1)
        for row in range(0, queries, step):
            rows, position = min(step, queries - row), keys - queries + row
            first, end = max(position - left, 0), min(position + rows + right, keys)
            if first >= end:
                continue
            k_seen, v_seen = (
                _rows(array, sequences, k_start + first, end - first)
                if table is None
                else _gathered(array, table[sequences], first, end - first)
                for array in (k, v)
            )
            piece = Piece(
                _rows(q, sequences, q_start + row, rows),
                k_seen,
                v_seen,
                position - first,
                left,
                right,
                None if mask is None else mask[sequences, :, row : row + rows, first:end],
                None if padding is None else padding[sequences] - first,
            )
            _rows(out, sequences, q_start + row, rows)[:] = attend(piece)
    return out
