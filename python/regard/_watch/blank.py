"""Tensors that have a shape and no values, so that a model of any size runs in a moment.

They claim to be on the CPU and mix with real tensors, so positions and masks keep their values.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from regard._watch import lineage
from regard._watch.lineage import NONE, Lineage

_BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_CPU = torch.device("cpu")
_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}
_MOST_REAL_WEIGHTS = 2**16
_MOST_REAL_INDICES = 2**24  # Room for a causal mask of 4,096 tokens.
_MOST_TENSORS = 100_000
_results: dict[Any, Any] = {}  # A model's layers repeat, and PyTorch is slow to work out shapes.


def _each(value: Any, change: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_each(item, change) for item in value)
    return change(value) if isinstance(value, Tensor) else value


def _call(function: Any, args: Any, kwargs: dict[str, Any], change: Any) -> Any:
    named = {name: _each(value, change) for name, value in kwargs.items()}
    return function(*_each(args, change), **named)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _as_zeros(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Blank):
        return tensor
    return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)


def _misfit(function: Any, args: tuple[Any, ...]) -> Any:
    """The result of an operation whose widths do not agree, or None.

    Attention's sizes come from the weights, so an input need only have the right axes.
    """
    name = function.overloadpacket.__name__
    if name in ("mm", "addmm", "_grouped_mm"):
        rows, weights = args[1:3] if name == "addmm" else args[:2]
        return _on_meta(weights).new_empty(*rows.shape[:-1], weights.shape[-1])
    if name == "convolution" and not args[6]:
        x, weights, *rest = _each(args, _on_meta)
        fitted = weights.new_empty(len(x), weights.shape[1] * rest[-1], *x.shape[2:])
        return function(fitted, weights, *rest)
    if name == "native_layer_norm":
        return function(_on_meta(args[0]), args[0].shape[-1:], None, None, 1)
    if name == "split_with_sizes":
        axis = args[2] if len(args) > 2 else 0
        one = _on_meta(args[0]).narrow(axis, 0, 0)
        return tuple(one.index_select(axis, one.new_empty(n, dtype=torch.long)) for n in args[1])
    if name in ("add", "mul") and all(isinstance(x, Tensor) for x in args[:2]):
        return _on_meta(args[0])
    return None


def _outline(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result on the meta device, or None if its shape depends on values."""
    key = function, repr(_each((args, tuple(kwargs.items())), lambda x: (x.shape, x.dtype)))
    if key not in _results:
        kwargs = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
        try:
            _results[key] = _call(function, args, kwargs, _on_meta)
        except (RuntimeError, ValueError):
            result = _misfit(function, args)
            if result is None and _BY_VALUES.isdisjoint(function.tags):
                raise
            _results[key] = result
    return _results[key]


class Blank(Tensor):
    """Where a program asks for its values, they are zeros."""

    lineage: Lineage
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, shape: Any, dtype: torch.dtype, past: Lineage = NONE) -> Any:
        blank: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)
        blank.lineage = past
        return blank

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Blank({tuple(self.shape)})"

    def __deepcopy__(self, memo: Any) -> Tensor:
        copy = Blank(self.shape, self.dtype)
        return nn.Parameter(copy, False) if isinstance(self, nn.Parameter) else copy

    def tolist(self) -> Any:
        """Zeros."""
        return _as_zeros(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Zeros."""
        return _as_zeros(self).numpy()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function._schema.is_mutable and "out" not in kwargs:
            target = args[0]
            if torch.Tag.inplace_view in function.tags:
                shape = _call(function, args, kwargs, _on_meta).shape
                target.data = Blank(shape, target.dtype)
            elif isinstance(target, Blank):
                target.lineage = lineage.after(function, args, target)
            return target
        result = _outline(function, args, kwargs)
        if result is None:
            real = _call(function, args, kwargs, _as_zeros)
            return _each(real, lambda x: Blank(x.shape, x.dtype) if x.is_floating_point() else x)
        return _each(result, lambda x: Blank(x.shape, x.dtype, lineage.after(function, args, x)))


class Weightless(TorchFunctionMode):
    """While a model is built, what could be a weight is blank, and so is anything huge."""

    made = 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _FACTORIES:
            like = function(*args, **kwargs | {"device": "meta"})
            self.made += 1
            if self.made > _MOST_TENSORS:
                raise ValueError(f"it has over {_MOST_TENSORS} tensors")
            most = _MOST_REAL_WEIGHTS if like.is_floating_point() else _MOST_REAL_INDICES
            if like.numel() > most or (function is torch.empty and like.is_floating_point()):
                return Blank(like.shape, like.dtype)
        return function(*args, **kwargs)


def blank_parameters(model: nn.Module) -> None:
    """Those that were small enough to be real, and the rotary tables, which nothing here needs."""
    for module in model.modules():
        for name, table in list(module.named_buffers(recurse=False)):
            if name.endswith("inv_freq"):
                setattr(module, name, Blank(table.shape, table.dtype))
        for name, weight in list(module.named_parameters(recurse=False)):
            if not isinstance(weight, Blank):
                setattr(module, name, nn.Parameter(Blank(weight.shape, weight.dtype), False))
