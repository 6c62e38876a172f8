"""How a compiled graph writes to a view.

PyTorch rebuilds the arguments that a custom operator overwrites from their storage offsets.
Inductor 2.11 takes a symbolic offset for 0, and counts an input's own offset twice, so the write
lands in the wrong place. Only whole tensors therefore go that way. For any other, Regard computes
into new memory, and PyTorch's own in-place operators store the result.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from regard import _core


def written_places(operator: Any) -> list[int]:
    """The positions of the arguments that `operator` overwrites."""
    return [place for place, x in enumerate(operator._schema.arguments) if x.alias_info]


def _is_whole(tensor: Tensor) -> bool:
    offset = tensor.storage_offset()
    at_start = isinstance(offset, int) and offset == 0
    return at_start and isinstance(tensor, FunctionalTensor) and tensor.is_base_tensor()


def register(operator: Any, for_views: Callable[..., Any], library: torch.library.Library) -> None:
    """Have `for_views` stand in for `operator` unless all that it overwrites is whole."""
    written = written_places(operator)

    def rule(mode: Any, _: Any, types: Any, args: Any, keywords: Any) -> Any:
        if all(_is_whole(args[place]) for place in written):
            return mode.__torch_dispatch__(operator, types, args, keywords)
        with mode:
            return for_views(*args)

    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, rule, lib=library)


def attention_into(q: Tensor, k: Tensor, v: Tensor, result: Tensor, *options: Any) -> Any:
    """The real operator still runs, and so checks the result's shape and dtype."""
    whole = result.new_empty(result.shape)
    lse = torch.ops.regard.attention_into(q, k, v, whole, *options)
    result.copy_(whole)
    return lse


def rotary_inplace(q: Tensor, k: Tensor, *others: Any) -> None:
    """Both are turned before either is stored."""
    for tensor, turned in zip((q, k), torch.ops.regard.rotary(q, k, *others), strict=True):
        _store(tensor, (), turned)


def write_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, *others: Any) -> None:
    """Only the tokens' rows are made anew, not the caches."""
    blocks, offsets, k_rows, v_rows = torch.ops.regard._stage_kv(k, v, k_cache, v_cache, *others)
    _store(k_cache, (blocks, offsets), k_rows)
    _store(v_cache, (blocks, offsets), v_rows)


def _store(view: Tensor, leading: tuple[Tensor, ...], values: Tensor) -> None:
    """`view[leading] = values`, as a scatter into the view's base where that is possible.

    A write through the view makes Inductor copy all of it, and one through a result of `unbind`
    fixes every size of the graph.
    """
    base = get_base(view)  # type: ignore[no-untyped-call]
    if base is None or base.dtype != view.dtype or not base.is_contiguous():
        if leading:
            view.index_put_(leading, values)
        else:
            view.copy_(values)
        return
    # `int` makes a symbol a constant of the graph, which Inductor cannot mistake.
    start = int(view.storage_offset() - base.storage_offset())
    elements = values.new_full((), start, dtype=torch.int64)
    for axis, step in enumerate(view.stride()):
        if axis < len(leading):
            elements = elements + leading[axis] * step
        else:
            along = torch.arange(view.shape[axis], device=view.device)
            elements = elements[..., None] + along * step
    places: list[Tensor] = []
    for extent in reversed(base.shape):
        places.insert(0, elements % extent)
        elements = elements // extent
    base.index_put_(places, values)


def stage_kv(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    validate: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The block, the offset and the two rows to store for each token.

    A scatter cannot skip, and counting the tokens to keep would wait for a GPU. So a skipped token
    repeats a kept one, or if there is none, puts back what slot 0 holds.
    """
    # With no heads, this checks the arguments and writes nothing.
    no_k, no_v, *no_caches = (
        x.new_empty((*x.shape[:-2], 0, *x.shape[-1:])) for x in (k, v, k_cache, v_cache)
    )
    _core.write_kv(no_k, no_v, no_caches[0], no_caches[1], slots, None, None, validate)

    count, block_size = k_cache.shape[:2]
    tokens = torch.arange(len(slots), device=slots.device)
    kept = (slots >= 0) & (slots < count * block_size)
    sources = tokens.where(kept, (tokens * kept).amax() if len(slots) > 0 else 0)
    targets = slots[sources].long().where(kept[sources], 0)
    blocks, offsets = targets // block_size, targets % block_size
    # As integers, since PyTorch 2.6 cannot index fp8 on the CPU.
    caches = (x.view(torch.uint8) if x.itemsize == 1 else x for x in (k_cache, v_cache))
    k_rows, v_rows = (x[blocks, offsets].contiguous().view(k_cache.dtype) for x in caches)
    rows = k_rows[:, None], v_rows[:, None], tokens.where(kept[sources], -1)
    _core.write_kv(k[sources], v[sources], *rows, k_scale, v_scale, validate)
    return blocks, offsets, k_rows, v_rows


def fake_stage_kv(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, **_: Any
) -> tuple[Tensor, ...]:
    """The shapes of `stage_kv`'s results."""
    places = [slots.new_empty(slots.shape, dtype=torch.int64) for _ in range(2)]
    return *places, *(x.new_empty((*slots.shape, *x.shape[2:])) for x in (k_cache, v_cache))
