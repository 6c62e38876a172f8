"""A drop-in for PyTorch's attention function. Importing this also defines `torch.ops.regard`."""

from torch import Tensor

from regard._sdpa import attend

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute what `torch.nn.functional.scaled_dot_product_attention` does, without dropout.

    Args:
        query: `[..., heads, q_len, size]`. Leading axes broadcast with those of `key` and `value`.
        key: `[..., kv_heads, kv_len, size]`.
        value: `[..., kv_heads, kv_len, value_size]`.
        attn_mask: Boolean (true is visible) or additive, broadcasting to
            `[..., heads, q_len, kv_len]`; or a `torch.nn.attention.bias.CausalBias`.
        dropout_p: Must be 0.
        is_causal: Query i sees the keys `j <= i`: the first query lines up with the first key.
        scale: By default `size ** -0.5`.
        enable_gqa: Lets `kv_heads` be any divisor of `heads`.
    """
    return attend(
        {}, query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )
