"""FlashAttention-2: the `flash_attn` package's where that imports, and PyTorch's otherwise.

Every call goes to the kernel for ragged batches. It takes each sequence's first key and its number
of keys apart, so padding and keys behind the window are never loaded.
"""

import importlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from regard._adapters import spans
from regard._adapters.outline import Outline, Outliner, Unit, is_decoding
from regard._adapters.spans import Call, Result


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


class _Plan:
    def __init__(self, call: Call, k: Tensor, v: Tensor) -> None:
        self.call, (self.sign, self.scale) = call, spans.positive_scale(call.options["scale"])
        self.has_padding = bool(call.options.keys() & spans.QUERY_INDICES)
        if is_decoding(call):
            # Told of one query a sequence, it splits the keys, but ignores the queries' offsets.
            unit, self.bounds, self.window = Unit.ROW, (1, call.most_keys), (-1, -1)
        else:
            unit = Unit.SEQUENCE_OR_GAP if self.has_padding and not call.ragged else Unit.SEQUENCE
            # Its "no limit" is the bound on keys, which is too near if queries outnumber them.
            self.bounds = max(call.most_queries, 2), call.most_queries + call.most_keys
            left, right = (-1 if side is None else side for side in (call.left, call.right))
            self.window = left, right
        pitch = spans.pitch_in_place(k, v)
        self.outliner = Outliner(call, unit, call.k_tokens if pitch is None else pitch)
        self.prepare = self.outliner.prepare
        spans.require_grid_for(self.outliner.units, "sequences")

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Result:
        k, v, pitch = spans.by_token(k, v)
        outline = self.outliner(pitch)
        packed = (q if self.sign == 1 else q * self.sign).flatten(0, -3)
        out, lse = self._forward(packed, k, v, outline)
        out = out.contiguous().view(q.shape)
        if self.has_padding:
            outline.clear(out)
        if not self.call.options.get("return_lse"):
            return out
        lse = lse.masked_fill(outline.blind | (lse == math.inf), -math.inf)
        return out, lse.t().reshape(q.shape[:-1])

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, outline: Outline) -> tuple[Tensor, Tensor]:
        """Return the result, and the log-sum-exp as [heads, tokens], which is +inf for no key."""
        arguments = q, k, v, outline.query_starts, outline.key_starts, *self.bounds
        common = {
            "dropout_p": 0.0,
            "window_size_left": self.window[0],
            "window_size_right": self.window[1],
            "seqused_k": outline.key_lengths,
        }
        if _package is not None:
            out, lse, *_ = _package(*arguments, softmax_scale=self.scale, causal=False, **common)
        else:
            out, lse, *_ = torch.ops.aten._flash_attention_forward(
                *arguments, scale=self.scale, is_causal=False, return_debug_mask=False, **common
            )
        return out, lse


def detour(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> str | None:
    """Say what keeps the call from going straight to the kernel."""
    if spans.pitch_in_place(k, v) is None:
        return "it would copy keys whose sequences are not a whole number of tokens apart"
    return None


def plan(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Callable[..., Result]:
    """Return the function for each layer."""
    call = Call(q, k, options)
    return call.nothing_seen if call.empty else _Plan(call, k, v)
