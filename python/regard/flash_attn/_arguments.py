"""Checks FlashAttention's arguments, and translates those that its functions share."""

from typing import Any

import torch
from torch import Tensor

DENSE = ("batch", "tokens", "heads", "size")
RAGGED = ("tokens", "heads", "size")
PAGED = ("blocks", "block_size", "heads", "size")

Window = tuple[int, int] | Tensor


def check_axes(name: str, tensor: Tensor, axes: tuple[str | int, ...]) -> None:
    """An axis is a name, which stands for any extent, or the extent that it must have."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.ndim != len(axes) or any(
        not isinstance(axis, str) and axis != extent
        for axis, extent in zip(axes, tensor.shape, strict=True)
    ):
        expected = ", ".join(map(str, axes))
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{expected}]")


def check_indices(name: str, tensor: Tensor, axes: tuple[str | int, ...], q: Tensor) -> None:
    """For an index tensor that is computed with before Regard sees it."""
    check_axes(name, tensor, axes)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected int32 or int64")
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}, but q is on {q.device}")


def as_window(window_size: Window) -> tuple[int, ...]:
    """The package only indexes it, so its users also pass a tensor of two numbers."""
    if isinstance(window_size, Tensor):
        check_axes("window_size", window_size, (2,))
        return tuple(window_size.tolist())
    return window_size


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Window,
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """The options of `regard.attention` that mean the same."""
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": as_window(window_size),
        "softcap": None if softcap == 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def heads_first(lse: Tensor) -> Tensor:
    """Regard's `[..., tokens, heads]` as FlashAttention's `[..., heads, tokens]`."""
    return lse.transpose(-1, -2).contiguous()
