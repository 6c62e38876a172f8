"""Attention under `torch.vmap`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _fold(tensor: Tensor, axis: int | None, count: int, batch: int) -> Tensor:
    """Joins the mapped axis to the batch axis, which a mask may lack."""
    tensor = tensor[None] if axis is None else tensor.movedim(axis, 0)
    while tensor.ndim < 5:
        tensor = tensor[:, None]
    return tensor.expand(count, batch, -1, -1, -1).flatten(0, 1)


def attention_rule(options: list[str]) -> Callable[..., Any]:
    """For the operator, whose arguments are q, k, v and then those options."""
    foldable = {0, 1, 2, 3 + options.index("mask")}

    def rule(info: Any, axes: tuple[Any, ...], *args: Any) -> Any:
        count, attention = info.batch_size, torch.ops.regard.attention
        tensors = {place for place, x in enumerate(args) if isinstance(x, Tensor)}
        shapes = [[n for at, n in enumerate(args[x].shape) if at != axes[x]] for x in range(3)]
        batch = shapes[0][0]
        if tensors <= foldable and all(len(x) == 4 and x[0] == batch for x in shapes):
            folded = (
                _fold(x, axes[place], count, batch) if place in tensors else x
                for place, x in enumerate(args)
            )
            out, lse = attention(*folded)
            lse_axis = 0 if lse.ndim == 3 else None
            if lse_axis is not None:
                lse = lse.unflatten(0, (count, batch))
            return (out.unflatten(0, (count, batch)), lse), (0, lse_axis)

        def nth(index: int) -> list[Any]:
            mapped = {place for place in tensors if axes[place] is not None}
            return [x.select(axes[n], index) if n in mapped else x for n, x in enumerate(args)]

        outs, lses = zip(*(attention(*nth(index)) for index in range(count)), strict=True)
        return (torch.stack(outs), torch.stack(lses)), (0, 0)

    return rule
