"""The forms that take q, k and v, or k and v, stacked in one tensor."""

from typing import Any

from torch import Tensor

from regard.flash_attn._arguments import Window, check_axes
from regard.flash_attn._functions import flash_attn_func, flash_attn_varlen_func


def _apart(name: str, stacked: Tensor, leading: tuple[str, ...], count: int) -> list[Tensor]:
    check_axes(name, stacked, (*leading, count, "heads", "size"))
    return list(stacked.unbind(-3))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `[batch, tokens, 3, heads, size]`."""
    q, k, v = _apart("qkv", qkv, ("batch", "tokens"), 3)
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on a `kv` of `[batch, tokens, 2, kv_heads, size]`."""
    k, v = _apart("kv", kv, ("batch", "tokens"), 2)
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `[tokens, 3, heads, size]`."""
    q, k, v = _apart("qkv", qkv, ("tokens",), 3)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    scores = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    given = *lengths, *scores, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *given)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on a `kv` of `[tokens, 2, kv_heads, size]`."""
    k, v = _apart("kv", kv, ("tokens",), 2)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scores = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    given = *lengths, *scores, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *given)
