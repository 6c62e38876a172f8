"""PyTorch's FlexAttention. It is traced but not fused, so it needs no compiler."""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

from regard._adapters.pieces import Piece, attend_in_pieces

# It is traced anew for each head size, and fails once it meets this limit.
_MOST_TRACES = 4096
_SIZE_STEP = 64


@torch.compile(backend="eager", dynamic=True, fullgraph=True)
def _flex(
    q: Tensor, k: Tensor, v: Tensor, reach: Tensor, slopes: Tensor, softcap: Tensor
) -> Tensor:
    """The options are tensors, so that one trace serves all of their values."""

    def modify(score: Tensor, row: Tensor, _: Tensor, query: Tensor, key: Tensor) -> Tensor:
        ahead = key - query - reach[0]
        score = torch.where(softcap > 0, softcap * torch.tanh(score / softcap), score)
        score = score - slopes[row] * ahead.abs()
        return torch.where((ahead >= -reach[1]) & (ahead <= reach[2]), score, -math.inf)

    return cast(Tensor, flex_attention(q, k, v, modify, scale=1.0))


def _one_head_each(array: Tensor, heads: int) -> Tensor:
    """Return [sequences × heads, 1, tokens, size], in one of a few sizes, so that traces are few.

    It is float32 because, unfused, FlexAttention would round each score to the inputs' dtype.
    """
    size = array.shape[-1]
    padded = torch.nn.functional.pad(array.float(), (0, -size % _SIZE_STEP))
    return (
        padded.repeat_interleave(heads // array.shape[1], 1)
        .flatten(0, 1)[:, None]
        .clone(memory_format=torch.contiguous_format)
    )


def plan(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Callable[..., Tensor]:
    """Return the function for each layer."""
    softcap = torch.tensor(options.get("softcap", 0.0), dtype=torch.float32)
    slopes = options.get("alibi_slopes", torch.zeros(q.shape[-2]))

    def attend(piece: Piece) -> Tensor:
        sequences, heads = piece.q.shape[:2]
        q, k, v = (_one_head_each(x, heads) for x in (piece.q, piece.k, piece.v))
        each_slope = slopes.float().repeat(sequences)
        reach = torch.tensor([piece.position, piece.left, piece.right])
        with torch._dynamo.config.patch(
            recompile_limit=_MOST_TRACES, accumulated_recompile_limit=_MOST_TRACES
        ):
            out = _flex(q * options["scale"], k, v, reach, each_slope, softcap)
        return out.view(sequences, heads, *out.shape[2:])[..., : piece.v.shape[-1]]

    return lambda q, k, v: attend_in_pieces(attend, q, k, v, options)
