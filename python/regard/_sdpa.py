"""Translates a call of PyTorch's `scaled_dot_product_attention`."""

import sys
from typing import Any

import torch
from torch import Tensor

from regard import _ops  # noqa: F401
from regard._api import attention


def attend(
    selection: dict[str, Any],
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
    """`selection` has further options, which do not change the result."""
    if dropout_p != 0:
        raise ValueError(f"dropout_p is {dropout_p}, but Regard is for inference; pass 0")
    if not isinstance(is_causal, bool):
        raise TypeError(f"is_causal is {is_causal!r}; expected True or False")
    query, key, value = _operand("query", query), _operand("key", key), _operand("value", value)
    leading, kv_heads = _leading_axes(query, key, value, enable_gqa)
    batch, heads = leading[:-1], leading[-1] if leading else 1
    q_len, kv_len = query.shape[-2], key.shape[-2]

    options: dict[str, Any] = {"scale": scale, **selection}
    if _is_causal_bias(attn_mask):
        if _aligns_with_last_key(attn_mask, q_len, kv_len):
            options["causal"] = True
        else:
            is_causal = True
    elif attn_mask is not None:
        options["mask"] = _mask(attn_mask, (*leading, q_len, kv_len))

    q = _dense(query, batch, heads)
    k, v = _dense(key, batch, kv_heads), _dense(value, batch, kv_heads)
    # Regard lines the last query up with the last key: drop the later keys, or look further ahead.
    if is_causal and q_len <= kv_len:
        k, v = k[:, :q_len], v[:, :q_len]
        options["causal"] = True
        if "mask" in options:
            options["mask"] = options["mask"][..., :q_len]
    elif is_causal:
        options["window"] = (-1, q_len - kv_len)

    # Callers `view` the result, counting on it to be laid out as the query is.
    heads_first = query.is_contiguous()
    if heads_first and not torch._C._are_functorch_transforms_active():
        options["out"] = q.new_empty((q.shape[0], heads, q_len, v.shape[-1])).transpose(1, 2)
    out: Tensor = attention(q, k, v, **options).transpose(1, 2)
    if heads_first and "out" not in options:
        out = out.contiguous()
    return out if len(leading) == 2 else out.reshape(*leading, q_len, v.shape[-1])


def _operand(name: str, tensor: Tensor) -> Tensor:
    """Checks an operand, and casts it as autocast does for the original."""
    if not isinstance(tensor, Tensor) or tensor.is_nested:
        kind = "nested tensor" if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} is a {kind}; expected a plain tensor")
    if tensor.ndim < 2:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [..., tokens, size]")
    device = "cuda" if tensor.is_cuda else "cpu"
    narrows = tensor.is_floating_point() and tensor.dtype != torch.float64
    if narrows and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def _leading_axes(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[tuple[int, ...], int]:
    """The result's axes before its tokens, and the key and value heads to attend with."""
    shapes = [tuple(x.shape[:-2]) for x in (query, key, value)]
    heads, k_heads, v_heads = (shape[-1] if shape else 1 for shape in shapes)
    if enable_gqa and all(count > 0 and heads % count == 0 for count in (k_heads, v_heads)):
        shapes[1:] = [(*shape[:-1], heads) if shape else shape for shape in shapes[1:]]
    try:
        same = shapes[0] == shapes[1] == shapes[2]
        leading = shapes[0] if same else tuple(torch.broadcast_shapes(*shapes))  # type: ignore[no-untyped-call]
        fits = key.shape[-1] == query.shape[-1] and key.shape[-2] == value.shape[-2]
    except RuntimeError:
        fits = False
    if not fits:
        raise ValueError(
            f"query, key and value have shapes {list(query.shape)}, {list(key.shape)} and "
            f"{list(value.shape)}, and enable_gqa is {enable_gqa}; expected [..., heads, q_len, "
            "size], [..., kv_heads, kv_len, size] and [..., kv_heads, kv_len, value_size]"
        )
    shared = max(k_heads, v_heads)
    return leading, shared if shared % max(min(k_heads, v_heads), 1) == 0 else heads


def _dense(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """`[..., heads, tokens, size]` as `[batch, tokens, heads, size]`; usually a view."""
    if tensor.ndim > 2 and tensor.shape[-3] not in (1, heads):
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    return _one_batch_axis(tensor, batch, (heads, *tensor.shape[-2:])).transpose(1, 2)


def _one_batch_axis(tensor: Tensor, batch: tuple[int, ...], rest: tuple[int, ...]) -> Tensor:
    if tensor.shape != (*batch, *rest):
        tensor = tensor.expand(*batch, *rest)
    return tensor.flatten(0, -4) if batch else tensor[None]


def _mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask is a {type(mask).__name__}; expected a tensor")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask has dtype {mask.dtype}; expected bool or a float dtype")
    shape = (1,) * (len(scores) - mask.ndim) + tuple(mask.shape)
    if len(shape) > len(scores) or any(x not in (1, y) for x, y in zip(shape, scores, strict=True)):
        raise ValueError(
            f"attn_mask has shape {list(mask.shape)}, which does not broadcast to {list(scores)}"
        )
    return _one_batch_axis(mask, scores[:-3], (1, *shape)[-3:])


def _is_causal_bias(mask: Tensor | None) -> bool:
    """Such a mask is a tensor whose shape and elements mean nothing. Its module is slow to load."""
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(mask, module.CausalBias)


def _aligns_with_last_key(bias: Any, q_len: int, kv_len: int) -> bool:
    if (bias.seq_len_q, bias.seq_len_kv) != (q_len, kv_len):
        raise ValueError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {q_len} and {kv_len}"
        )
    return bool(bias.variant.name == "LOWER_RIGHT")
