"""PyTorch's `scaled_dot_product_attention`; called as it is where it fits.

On a GPU, all other calls go to its memory-efficient kernel.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import pad, scaled_dot_product_attention

from regard._adapters import padded, spans
from regard._adapters.pieces import Piece, attend_in_pieces

# The GPU kernel loads rows of the arrays, and of the mask, in steps of so many elements.
_ROW_STEP, _MASK_STEP = 8, 16
_NEED_A_MASK = frozenset({"window", "alibi_slopes", "mask"})
# cuDNN finds a head by a 32-bit offset, and gives a hidden key the lowest float before it scales.
_FARTHEST, _LEAST_SCALE = 2**30, 2.0**-100
_LARGEST_FLOAT = torch.finfo(torch.float32).max
_LARGEST_TERM_ON_GPU = 2.0**120  # Its kernel multiplies scores by log2(e), which must not overflow.


def _bias(piece: Piece, slopes: Tensor | None) -> Tensor | None:
    """Return the window, ALiBi and the caller's mask as one float32 mask, if any of them acts."""
    queries, keys = piece.q.shape[2], piece.k.shape[2]
    sees_all = (
        piece.position + queries - 1 <= piece.left and keys - 1 - piece.position <= piece.right
    )
    if sees_all and slopes is None and piece.mask is None and piece.padding is None:
        return None
    key, query = (torch.arange(count, device=piece.q.device) for count in (keys, queries))
    ahead = key - (query + piece.position)[:, None]
    hidden = (ahead < -piece.left) | (ahead > piece.right)
    if piece.padding is not None:
        hidden = hidden | (key < piece.padding[:, None, None, None])
    bias = piece.q.new_zeros((1, 1, queries, keys), dtype=torch.float32)
    if slopes is not None:
        bias = bias - slopes.float()[:, None, None] * ahead.abs()
    if piece.mask is not None and piece.mask.dtype == torch.bool:
        hidden = hidden | ~piece.mask
    elif piece.mask is not None:
        # A finite term hides nothing, so one of float64 must stay finite.
        hidden = hidden | (piece.mask == -math.inf)
        bias = bias + piece.mask.float().clamp(-_LARGEST_FLOAT, _LARGEST_FLOAT)
    return torch.where(hidden, -math.inf, bias)


def _lowered(bias: Tensor) -> Tensor:
    """A row whose top term is huge sees just the keys that have it, and so at a lesser size too."""
    top = bias.amax(-1, keepdim=True)
    lesser = torch.where(bias == top, top.sign() * _LARGEST_TERM_ON_GPU, -math.inf)
    return torch.where(top.isfinite() & (top.abs() > _LARGEST_TERM_ON_GPU), lesser, bias)


def _on_gpu(piece: Piece, bias: Tensor | None, exact: bool, causal: bool, scale: float) -> Tensor:
    """Name the kernel, since the switches that steer PyTorch's choice are shared by all threads.

    The mask must have the arrays' dtype, so all is float32 unless it is `exact` in theirs.
    """
    dtype = piece.q.dtype if exact else torch.float32
    sequences, heads, queries = piece.q.shape[:3]
    kv_heads, keys = piece.k.shape[1:3]

    def by_kv_head(array: Tensor, step: int) -> Tensor:
        """It has no grouped heads, so each KV head is a sequence, whose heads share their rows."""
        array = array.to(dtype)
        if spare := -array.shape[-1] % step:
            array = pad(array, (0, spare))
        array = array.expand(sequences, max(array.shape[1], kv_heads), -1, -1)
        # Even a contiguous array may start off the kernel's alignment.
        array = array.clone(memory_format=torch.contiguous_format)
        rows = array.view(sequences * kv_heads, -1, *array.shape[2:])
        return rows.expand(-1, heads // kv_heads, -1, -1)

    q, k, v = (by_kv_head(array, _ROW_STEP) for array in (piece.q, piece.k, piece.v))
    # If heads share both keys and values, a last tile of one query is taken for a decoding step
    # of all heads, and its row comes out wrong.
    v = v.contiguous()
    if bias is not None:
        bias = by_kv_head(bias if exact else _lowered(bias), _MASK_STEP)[..., :keys]
    out: Tensor = torch.ops.aten._scaled_dot_product_efficient_attention(
        q, k, v, bias, compute_log_sumexp=False, is_causal=causal, scale=scale
    )[0]
    return out[..., : piece.v.shape[-1]].reshape(sequences, heads, queries, -1)


def _head_major(array: Tensor) -> Tensor:
    return (array if array.dim() == 4 else array[None]).transpose(1, 2)


def _is_triangle(q: Tensor, options: dict[str, Any]) -> bool:
    return bool(options["causal"]) and q.shape[-3] > 1


def _is_in_reach(array: Tensor) -> bool:
    """Return whether each of PyTorch's kernels finds its rows; cuDNN's has the narrowest limits."""
    *outer, channel = array.stride()
    extent = sum((size - 1) * step for size, step in zip(array.shape, array.stride(), strict=True))
    aligned = all(step > 0 and step % _ROW_STEP == 0 for step in outer) and channel == 1
    return aligned and array.data_ptr() % 16 == 0 and array.numel() > 0 and extent < _FARTHEST


def detour(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> str | None:
    """Say what keeps the call from going straight to one of PyTorch's fused GPU kernels."""
    if options.keys() & (spans.QUERY_INDICES | spans.KEY_INDICES):
        return "it would copy and pad each sequence"
    triangle = _is_triangle(q, options)
    if options.keys() & _NEED_A_MASK or (triangle and q.shape[-3] != k.shape[-3]):
        return "it would build a mask of every score"
    arrays = _head_major(q), _head_major(k), _head_major(v)
    call = cuda.SDPAParams(*arrays, None, 0.0, triangle, q.shape[-2] != k.shape[-2])
    fused = cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)
    if not (fused and options["scale"] >= _LEAST_SCALE and all(map(_is_in_reach, (q, k, v)))):
        return "it would copy q, k and v for a kernel that takes their sizes, strides and scale"
    return None


def plan(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Callable[..., Tensor]:
    """Return the function for each layer."""
    general = _general_plan(q, k, v, options)
    if not q.is_cuda or detour(q, k, v, options):
        return general

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if detour(q, k, v, options):  # These arrays are laid out otherwise.
            return general(q, k, v)
        out = scaled_dot_product_attention(
            _head_major(q),
            _head_major(k),
            _head_major(v),
            is_causal=_is_triangle(q, options),
            scale=options["scale"],
            enable_gqa=q.shape[-2] != k.shape[-2],
        ).transpose(1, 2)
        return out if q.dim() == 4 else out[0]

    return attend


def _general_plan(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
) -> Callable[..., Tensor]:
    scale, causal = options["scale"], options["causal"]
    # Its causal kernel masks before it scales.
    plain = scale > 0 and not options.keys() & _NEED_A_MASK
    # Otherwise it falls back to a kernel that holds every score.
    fused = q.is_cuda or q.shape[-1] == v.shape[-1]
    slopes, mask = options.get("alibi_slopes"), options.get("mask")
    only_hides = slopes is None and (mask is None or mask.dtype == torch.bool)

    def attend(piece: Piece) -> Tensor:
        triangle = plain and causal and piece.position == 0 and piece.padding is None
        bias = None if triangle else _bias(piece, slopes)
        if piece.q.is_cuda:
            return _on_gpu(piece, bias, only_hides, triangle, scale)
        q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (piece.q, piece.k, piece.v))
        return scaled_dot_product_attention(
            q, k, v, attn_mask=bias, is_causal=triangle, scale=scale, enable_gqa=True
        )

    def whole(queries: int, keys: int) -> bool:
        return plain and fused and (not causal or queries == keys)

    if q.is_cuda:
        spans.require_grid_for(spans.Call(q, k, options).batch * k.shape[-2], "KV heads in all")
    if padded.is_needed(q, options):
        return padded.plan(attend, q, k, options)
    return lambda q, k, v: attend_in_pieces(attend, q, k, v, options, whole=whole)
