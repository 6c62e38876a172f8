"""FlashAttention-2: the `flash_attn` package's where that imports, and PyTorch's otherwise.

Every call goes to the kernel for ragged batches. It takes each sequence's first key and its number
of keys apart, so padding and keys behind the window are never loaded.
"""

import functools
import importlib
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard._adapters import spans
from regard._adapters.spans import Call, Result


class Ragged(NamedTuple):
    """A batch as the kernel takes it. The arrays are int32, and -1 is a side without limit."""

    q_offsets: Tensor
    k_starts: Tensor
    k_lengths: Tensor
    most_queries: int
    most_keys: int
    scale: float
    left: int
    right: int


def _from_package() -> Callable[..., Any] | None:
    """Return the function under the package's public ones, which do not pass `seqused_k` on."""
    try:
        forward = importlib.import_module(
            "flash_attn.flash_attn_interface"
        )._flash_attn_varlen_forward
    except Exception:  # A build for another PyTorch fails in many ways.
        return None
    # It is a custom operator, which keeps the function that it was made from.
    takes = inspect.signature(getattr(forward, "_init_fn", forward)).parameters
    return forward if takes.keys() >= {"seqused_k", "window_size_left"} else None


_package = _from_package()


def _forward(q: Tensor, k: Tensor, v: Tensor, batch: Ragged) -> tuple[Tensor, Tensor]:
    """Return the result, and the log-sum-exp as [heads, tokens], which is +inf for no key."""
    arguments = (q, k, v, batch.q_offsets, batch.k_starts, batch.most_queries, batch.most_keys)
    common = {
        "dropout_p": 0.0,
        "window_size_left": batch.left,
        "window_size_right": batch.right,
        "seqused_k": batch.k_lengths,
    }
    if _package is not None:
        out, lse, *_ = _package(*arguments, softmax_scale=batch.scale, causal=False, **common)
    else:
        out, lse, *_ = torch.ops.aten._flash_attention_forward(
            *arguments, scale=batch.scale, is_causal=False, return_debug_mask=False, **common
        )
    return out, lse


def _has_gaps(call: Call) -> bool:
    return not call.ragged and bool(call.options.keys() & spans.QUERY_INDICES)


def _ragged(call: Call, queries: spans.Spans, pitch: int, scale: float) -> Ragged:
    keys = call.keys()
    unseen, sequence = call.behind_window(queries, keys), call.arange(call.batch)
    q_starts = queries.starts + sequence * (0 if call.ragged else call.q_tokens)
    q_ends = q_starts + queries.lengths
    k_starts, k_lengths = keys.starts + unseen + sequence * pitch, keys.lengths - unseen
    if _has_gaps(call):
        # The rows between two sequences become one that has no keys.
        q_offsets = torch.stack([q_starts, q_ends], 1).flatten()
        k_starts = k_starts.repeat_interleave(2)
        k_lengths = torch.stack([k_lengths, torch.zeros_like(k_lengths)], 1).flatten()[:-1]
    else:
        q_offsets, k_starts = (
            torch.cat([q_starts, q_ends[-1:]]),
            torch.cat([k_starts, k_starts[:1]]),
        )
    arrays = q_offsets.int(), k_starts.int(), k_lengths.int()
    # Told of one query a sequence, it splits the keys, but no longer reads the queries' offsets.
    if call.q_tokens == 1 and not call.options.keys() & spans.QUERY_INDICES:
        return Ragged(*arrays, 1, call.most_keys, scale, -1, -1)
    # It takes the bound on keys for "no limit", which is too near if queries outnumber them.
    reach = call.most_queries + call.most_keys
    left, right = (-1 if side is None else side for side in (call.left, call.right))
    return Ragged(*arrays, max(call.most_queries, 2), reach, scale, left, right)


def _attend(call: Call, sign: int, scale: float, q: Tensor, k: Tensor, v: Tensor) -> Result:
    queries = call.queries()
    k, v, pitch = spans.by_token(k, v)
    packed = (q if sign == 1 else q * sign).flatten(0, -3)
    out, lse = _forward(packed, k, v, _ragged(call, queries, pitch, scale))
    out, lse = out.reshape(q.shape), lse.t().reshape(q.shape[:-1])
    if call.options.keys() & spans.QUERY_INDICES:
        padding = call.rows(queries).padding[..., None]
        out.masked_fill_(padding[..., None], 0)
        lse.masked_fill_(padding, math.inf)
    if call.options.get("return_lse"):
        return out, lse.masked_fill_(lse == math.inf, -math.inf)
    return out


def plan(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Callable[..., Result]:
    """Return the function for each layer."""
    call = Call(q, k, options)
    if call.empty:
        return call.nothing_seen
    spans.require_grid_for(2 * call.batch - 1 if _has_gaps(call) else call.batch, "sequences")
    return functools.partial(_attend, call, *spans.positive_scale(options["scale"]))
