"""Pads a batch to a dense one on the device, for a library that knows no lengths and no pages.

Sequences are aligned at their ends, so that one band describes the causal mask and the window of
them all, whatever their lengths.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from regard._adapters import spans
from regard._adapters.pieces import Piece, attend_in_pieces
from regard._adapters.spans import Call
from regard._reports import Declined

# Padding may multiply the tokens by this much, and a batch of so few tokens by any amount.
_MOST_GROWTH = 8
_FEW_TOKENS = 2**17


def _gathered(call: Call, array: Tensor, token: Tensor, table: Tensor | None = None) -> Tensor:
    """Return [batch, n, heads, size], for n tokens of each sequence."""
    if table is not None:
        blocks = table.gather(1, token // array.shape[1]).clamp(0, len(array) - 1)
        return array[blocks.long(), token % array.shape[1]]
    return array[token] if array.dim() == 3 else array[call.arange(call.batch)[:, None], token]


def _mask(call: Call, mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    mask = mask[:, :1] if mask.stride(1) == 0 else mask
    query, key = query.clamp(0, mask.shape[2] - 1), key.clamp(0, mask.shape[3] - 1)
    sequence = call.arange(call.batch)[:, None, None]
    return mask[sequence, :, query[:, :, None], key[:, None]].movedim(-1, 1)


def _attend(
    call: Call, attend: Callable[[Piece], Tensor], q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    queries, keys, options = call.queries(), call.keys(), call.options
    most_keys = _keys_in_sight(call)
    query = call.arange(call.most_queries) + (queries.lengths - call.most_queries)[:, None]
    key = call.arange(most_keys) + (keys.lengths - most_keys)[:, None]
    hidden = key < call.behind_window(queries, keys)[:, None]
    q = _gathered(call, q, (query + queries.starts[:, None]).clamp(0, call.q_tokens - 1))
    token = (key + keys.starts[:, None]).clamp(0, call.k_tokens - 1)
    # A weight of 0 does not keep NaN out.
    k, v = (
        _gathered(call, array, token, call.table).masked_fill_(hidden[..., None, None], 0)
        for array in (k, v)
    )
    dense = {"causal": options["causal"], "window": options.get("window", (-1, -1))}
    if "mask" in options:
        dense["mask"] = _mask(call, options["mask"], query, key)
    out = attend_in_pieces(attend, q, k, v, dense, padding=hidden.sum(1))
    sequence, place, padding = call.rows(queries)
    row = place + call.most_queries - queries.lengths[sequence]
    out = out[sequence, row.clamp(0, call.most_queries - 1)]
    return out.masked_fill_(padding[..., None, None], 0)


def _keys_in_sight(call: Call) -> int:
    if call.left is None:
        return call.most_keys
    return min(call.most_keys, call.most_queries + call.left)


def plan(
    attend: Callable[[Piece], Tensor], q: Tensor, k: Tensor, options: dict[str, Any]
) -> Callable[..., Any]:
    """Return the function for each layer."""
    call = Call(q, k, options)
    if call.empty or ("mask" in options and options["mask"].numel() == 0):
        return call.nothing_seen
    for side, array, longest in (("q", q, call.most_queries), ("k", k, _keys_in_sight(call))):
        tokens = array.shape[:-2].numel()
        if call.batch * longest > max(_MOST_GROWTH * tokens, _FEW_TOKENS):
            raise Declined(
                f"it would pad the {tokens} tokens of {side} to {call.batch} × {longest}; "
                f"give max_seqlen_{side}, or sequences of more even length"
            )
    return functools.partial(_attend, call, attend)


def is_needed(q: Tensor, options: dict[str, Any]) -> bool:
    """Return whether the call has lengths that the host cannot read without waiting."""
    return q.is_cuda and bool(options.keys() & (spans.QUERY_INDICES | spans.KEY_INDICES))
