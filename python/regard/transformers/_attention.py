"""The attention function, which transformers calls for each layer."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ._layers import selection_options
from ._lengths import Options
from ._mask import LazyMask
from ._run import refuse_dropout, run, untraced


@dataclass(frozen=True)
class Visibility:
    """Which keys each query sees, in Regard's terms. A call has lengths or a mask, never both."""

    causal: bool = False
    window: tuple[int, int] | None = None
    lengths: Options = field(default_factory=dict)
    mask: Tensor | None = None


def _from_keywords(causal: bool, sliding_window: int | None, keys: int) -> Visibility:
    if sliding_window is None or sliding_window >= keys:
        return Visibility(causal)
    if sliding_window < 1:
        raise ValueError(f"sliding_window is {sliding_window}; it must count at least the query")
    return Visibility(causal, (sliding_window - 1, sliding_window - 1))


def _from_mask(
    mask: Tensor, shape: tuple[int, ...], sliding_window: int | None, by_position: bool
) -> Visibility:
    """`by_position` means that another array counts keys from the start of the padded row."""
    if not isinstance(mask, LazyMask):
        return Visibility(mask=mask)
    if mask.additive is not None:
        return Visibility(mask=mask.additive)
    pattern = mask.pattern
    if pattern and not pattern.window and sliding_window and sliding_window < shape[-1]:
        raise ValueError(
            f"sliding_window is {sliding_window}, but the mask that the model made for these "
            f"{shape[-1]} keys has no window; it is unclear which is meant"
        )
    if not pattern or mask.lengths is None or mask.shape != shape or (by_position and mask.lengths):
        return Visibility(mask=mask.visible())
    return Visibility(pattern.causal, pattern.window, mask.lengths)


def _with_bias(visibility: Visibility, bias: Tensor) -> Visibility:
    mask = visibility.mask
    if mask is not None:
        bias = torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
    return replace(visibility, mask=bias)


def _with_offsets(visibility: Visibility, offsets: Options) -> Visibility:
    """The caller's offsets take the place of any that were inferred from position ids."""
    if offsets["cu_seqlens_q"] is None:
        raise ValueError("cu_seq_lens_k was given without cu_seq_lens_q")
    padded = visibility.lengths and "cu_seqlens_q" not in visibility.lengths
    if padded or visibility.mask is not None:
        raise ValueError(
            "cu_seq_lens_q was given, so there must be no padding, static cache, custom "
            "attention_mask or position_bias"
        )
    return replace(visibility, lengths=offsets)


def _refuse_the_unserved(keywords: dict[str, Any]) -> None:
    if keywords.get("output_attentions"):
        raise ValueError(
            "output_attentions is True, but Regard never forms the attention weights; "
            'use attn_implementation="eager"'
        )
    if keywords.get("block_indices") is not None:
        raise ValueError(
            'block_indices was given, which Regard does not take; use attn_implementation="sdpa"'
        )


@untraced
def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    dropout: float | None = None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, tokens, size]` and returns `[batch, tokens, heads, size]`.

    As in eager attention, a mask is the whole rule: `is_causal` and `sliding_window` only repeat
    it, less exactly, and decide when there is none. Models pass on every keyword of their own
    `forward`, so an unknown one is no error.
    """
    refuse_dropout(dropout)
    _refuse_the_unserved(keywords)
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]

    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        visibility = _from_keywords(bool(causal), sliding_window, max(queries, keys))
    else:
        by_position = position_bias is not None or indices is not None
        shape = (batch, 1, queries, keys)
        visibility = _from_mask(attention_mask, shape, sliding_window, by_position)
    if position_bias is not None:
        visibility = _with_bias(visibility, position_bias)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if indices is not None:
            raise ValueError("indices and cu_seq_lens_q were both given; pass one or the other")
        if cu_seq_lens_k is None and keys != queries:
            raise ValueError(f"cu_seq_lens_k is required for {queries} queries and {keys} keys")
        offsets = {
            "cu_seqlens_q": cu_seq_lens_q,
            "cu_seqlens_k": cu_seq_lens_k,
            "max_seqlen_q": None if max_length_q is None else int(max_length_q),
            "max_seqlen_k": None if max_length_k is None else int(max_length_k),
        }
        visibility = _with_offsets(visibility, offsets)
    if "cu_seqlens_q" in visibility.lengths:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)

    options = selection_options(module, visibility.causal) | visibility.lengths
    options |= {"window": visibility.window, "mask": visibility.mask, "indices": indices}
    options |= {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    out, _ = run(q, k, v, options)
    return out.reshape(batch, queries, *out.shape[-2:]), None
