"""PyTorch's FlexAttention. It is traced but not fused, so it needs no compiler."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

from regard._adapters.pieces import Piece, attend_in_pieces

# It is traced anew for each head count and size, and fails once it meets this limit.
_MOST_TRACES = 4096


@torch.compile(backend="eager", dynamic=True, fullgraph=True)
def _flex(
    q: Tensor, k: Tensor, v: Tensor, reach: Tensor, slopes: Tensor, softcap: Tensor
) -> Tensor:
    """The options are tensors, so that one trace serves all of their values."""

    def modify(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        ahead = key - query - reach[0]
        score = torch.where(softcap > 0, softcap * torch.tanh(score / softcap), score)
        score = score - slopes[head] * ahead.abs()
        return torch.where((ahead >= -reach[1]) & (ahead <= reach[2]), score, -math.inf)

    return cast(Tensor, flex_attention(q, k, v, modify, scale=1.0, enable_gqa=True))


def plan(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Callable[..., Tensor]:
    """Return the function for each layer."""
    softcap = torch.tensor(options.get("softcap", 0.0), dtype=torch.float32)
    slopes = options.get("alibi_slopes", torch.zeros(q.shape[-2]))

    def attend(piece: Piece) -> Tensor:
        # Unfused, it would round each score to 16 bits.
        q, k, v = (x.float().contiguous() for x in (piece.q, piece.k, piece.v))
        reach = torch.tensor([piece.position, piece.left, piece.right])
        with torch._dynamo.config.patch(
            recompile_limit=_MOST_TRACES, accumulated_recompile_limit=_MOST_TRACES
        ):
            return _flex(q * options["scale"], k, v, reach, slopes.float(), softcap)

    return lambda q, k, v: attend_in_pieces(attend, q, k, v, options)
