"""Attention on dense and on packed batches."""

from typing import Any

from torch import Tensor

from regard._api import attention
from regard.flash_attn._arguments import (
    DENSE,
    RAGGED,
    Window,
    check_axes,
    check_indices,
    heads_first,
    score_options,
)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attend on `[batch, tokens, heads, size]` tensors; the last query lines up with the last key.

    `dropout_p` must be 0. The result is deterministic whatever `deterministic` says. With
    `return_attn_probs` it is `(out, lse, probabilities)`, where `lse` is `[batch, heads, tokens]`
    and the probabilities are empty, as the original's are without dropout.
    """
    check_axes("q", q, DENSE)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, dropout_p, return_attn_probs, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
    block_table: Tensor | None = None,
) -> Any:
    """Attend as `flash_attn_func` does, on sequences packed into `[tokens, heads, size]`.

    With `block_table`, k and v are `[blocks, block_size, kv_heads, size]`, and the differences of
    `cu_seqlens_k` are the keys' lengths. The `lse` is `[heads, tokens]`.
    """
    check_axes("q", q, RAGGED)
    check_indices("cu_seqlens_q", cu_seqlens_q, ("batch + 1",), q)
    check_indices("cu_seqlens_k", cu_seqlens_k, (cu_seqlens_q.shape[0],), q)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    if block_table is None:
        options.update(cu_seqlens_k=cu_seqlens_k)
    else:
        options.update(block_table=block_table, seq_lens=cu_seqlens_k.diff())
    return _attend(q, k, v, dropout_p, return_attn_probs, options)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    return_attn_probs: bool,
    options: dict[str, Any],
) -> Any:
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p}, but Regard is for inference; pass 0")
    if not return_attn_probs:
        return attention(q, k, v, **options)
    out, lse = attention(q, k, v, return_lse=True, **options)
    return out, heads_first(lse), q.new_empty(0)
