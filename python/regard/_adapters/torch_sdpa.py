"""PyTorch's `scaled_dot_product_attention`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from regard._adapters.pieces import Piece, attend_in_pieces


def _bias(piece: Piece, slopes: Tensor | None) -> Tensor | None:
    """Return the window, ALiBi and the caller's mask as one float32 mask, if any of them acts."""
    queries, keys = piece.q.shape[2], piece.k.shape[2]
    sees_all = (
        piece.position + queries - 1 <= piece.left and keys - 1 - piece.position <= piece.right
    )
    if sees_all and slopes is None and piece.mask is None:
        return None
    ahead = torch.arange(keys) - torch.arange(piece.position, piece.position + queries)[:, None]
    hidden = (ahead < -piece.left) | (ahead > piece.right)
    bias = piece.q.new_zeros((1, 1, queries, keys), dtype=torch.float32)
    if slopes is not None:
        bias = bias - slopes.float()[:, None, None] * ahead.abs()
    if piece.mask is not None and piece.mask.dtype == torch.bool:
        hidden = hidden | ~piece.mask
    elif piece.mask is not None:
        bias = bias + piece.mask.float()
    return torch.where(hidden, -math.inf, bias)


def plan(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Callable[..., Tensor]:
    """Return the function for each layer."""
    scale, causal = options["scale"], options["causal"]
    # Its causal kernel masks before it scales.
    plain = scale > 0 and not options.keys() & {"window", "alibi_slopes", "mask"}
    # Otherwise it falls back to a kernel that holds every score.
    fused = q.shape[-1] == v.shape[-1]

    def attend(piece: Piece) -> Tensor:
        triangle = plain and causal and piece.position == 0
        q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (piece.q, piece.k, piece.v))
        return scaled_dot_product_attention(
            q,
            k,
            v,
            attn_mask=None if triangle else _bias(piece, options.get("alibi_slopes")),
            is_causal=triangle,
            scale=scale,
            enable_gqa=True,
        )

    def whole(queries: int, keys: int) -> bool:
        return plain and fused and (not causal or queries == keys)

    return lambda q, k, v: attend_in_pieces(attend, q, k, v, options, whole=whole)
