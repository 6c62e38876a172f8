"""The attention of vision and audio encoders, which vLLM keeps apart from its backends.

Each function stands in for a method of vLLM's, which it is given.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import envs

import regard

from ._choice import takes_encoder
from ._report import check_and_report

# A tower's layers take turns on a few sets of offsets, such as its windows' and its images'.
MOST_PLANS = 4
_plans: dict[object, "regard.Plan[Tensor]"] = {}
_has_encoder = False


def adopt(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
    """Build an `MMEncoderAttention`, and note whether it is Regard's."""
    global _has_encoder
    stock(layer, *args, **kwargs)
    layer.on_regard = takes_encoder(layer)
    if layer.on_regard:
        _has_encoder = True
        check_and_report(regard.Config(head_size=layer.head_size, dtype=layer.dtype, vision=True))


def forward(stock: Callable[..., Tensor], layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    return (attend if layer.on_regard else stock)(layer, *args, **kwargs)


def attend(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | int | None = None,
    sequence_lengths: Tensor | None = None,
) -> Tensor:
    """Arrays are `[batch, tokens, heads, size]`, or have their last two axes joined.

    `sequence_lengths` repeats `cu_seqlens`. Those cut the tokens of all entries together, or under
    TORCH_SDPA of each alike.
    """
    q, k, v = (x.reshape(*x.shape[:2], -1, layer.head_size) for x in (query, key, value))
    options: regard.Options = {"scale": layer.scale, "vision": True}
    if envs.VLLM_BATCH_INVARIANT:
        options["batch_invariant"] = True
    if cu_seqlens is None:
        return regard.attention(q, k, v, **options).reshape(query.shape)

    options["cu_seqlens_q"] = offsets = cu_seqlens.to(query.device)
    if len(q) > 1 and layer.attn_backend.name == "TORCH_SDPA":
        outs = [regard.attention(q[i], k[i], v[i], **options) for i in range(len(q))]
        return torch.stack(outs).reshape(query.shape)
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    if torch.compiler.is_compiling():
        return regard.attention(q, k, v, **options).reshape(query.shape)

    # On a GPU the bound is only a hint, and is not worth a wait. Some layouts leave it at 0.
    if q.is_cuda and max_seqlen is not None and not getattr(max_seqlen, "is_cuda", False):
        options["max_seqlen_q"] = options["max_seqlen_k"] = int(max_seqlen) or None
    layouts = ((x.shape, x.stride(), x.data_ptr() % 16) for x in (q, k, v))
    # A plan keeps its offsets, so no other array can have their address meanwhile.
    places = offsets.data_ptr(), offsets.shape, offsets.stride(), offsets.dtype
    kind = places, q.dtype, layer.scale, options.get("max_seqlen_q"), *layouts
    if kind not in _plans:
        if len(_plans) == MOST_PLANS:
            del _plans[next(iter(_plans))]
        _plans[kind] = regard.plan(q, k, v, **options)
    return _plans[kind](q, k, v).reshape(query.shape)


def turn(stock: Callable[..., Tensor], layer: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`ApplyRotaryEmb` on a GPU, in one pass and in float32."""
    if not _has_encoder or cos.dim() != 2 or len(cos) != x.shape[-3]:
        return stock(layer, x, cos, sin)
    options: Any = {"interleaved": not layer.is_neox_style, "rotary_size": 2 * cos.shape[-1]}
    return regard.rotary(x, x[..., :0, :], cos, sin, **options)[0]
