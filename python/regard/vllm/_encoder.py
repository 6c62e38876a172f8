"""The attention of vision and audio encoders, which vLLM keeps apart from its backends."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import regard

from ._report import check_and_report


def choose(head_size: int, dtype: torch.dtype, backend: Any = None) -> Any:
    """Stand in for `Platform.get_vit_attn_backend`.

    Models lay out `cu_seqlens` by the name returned. Under TORCH_SDPA it holds plain token offsets.
    """
    if backend not in (None, AttentionBackendEnum.CUSTOM):
        raise ValueError(
            f"REGARD_VLLM=1 asks for Regard, but --mm-encoder-attn-backend is {backend.name}; "
            "leave out one of them"
        )
    check_and_report(regard.Config(head_size=head_size, dtype=dtype, vision=True))
    return AttentionBackendEnum.TORCH_SDPA


def forward(
    self: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Tensor | None = None,
    sequence_lengths: Tensor | None = None,
) -> Tensor:
    """Stand in for the forward methods of `MMEncoderAttention`.

    Arrays are `[batch, tokens, heads, size]`, or have their last two axes joined. `cu_seqlens` cuts
    the tokens of every batch entry alike. The last two arguments repeat it for other backends, and
    under TORCH_SDPA models do not fill them in.
    """
    q, k, v = (x.reshape(*x.shape[:2], -1, self.head_size) for x in (query, key, value))
    options: regard.Options = {"scale": self.scale, "vision": True}
    if cu_seqlens is None:
        return regard.attention(q, k, v, **options).reshape(query.shape)

    options["cu_seqlens_q"] = cu_seqlens.to(query.device)
    outs = [regard.attention(q[i], k[i], v[i], **options) for i in range(len(q))]
    return (outs[0] if len(outs) == 1 else torch.stack(outs)).reshape(query.shape)
