"""Eager attention's additive `[batch, 1, queries, keys]` mask, built only if a model uses it.

A mask has to be a four-axis tensor: `generate` feeds masks back into the model, which passes on
only those, and some models slice a mask or add to it. Any such operation gets the real thing.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ._lengths import Options
from ._pattern import Pattern
from ._run import Plans


def _counting_writes() -> AbstractContextManager[Any]:
    """A tensor that is made in inference mode has no count."""
    return nullcontext() if torch.compiler.is_compiling() else torch.inference_mode(False)


class Contents:
    """What a lazy mask stands for."""

    def __init__(
        self,
        dtype: torch.dtype,
        pattern: Pattern | None,
        lengths: Options | None,
        build: Callable[[], Tensor],
    ) -> None:
        self.dtype = dtype
        self.pattern = pattern
        self.lengths = lengths  # With `pattern`, the whole mask; None if only `visible` will do.
        self.build = build
        self.boolean: Tensor | None = None
        # Once handed out it may be written to, and then it alone is valid.
        self.additive: Tensor | None = None
        self.writes: int | None = None  # Its count of them when it was made.
        self.plans = Plans()

    def arrays(self) -> list[Tensor]:
        """Those that have been made so far."""
        made = self.boolean, self.additive, *(self.lengths or {}).values()
        return [array for array in made if isinstance(array, Tensor)]

    def visible(self) -> Tensor:
        """The boolean form."""
        if self.boolean is None:
            self.boolean = self.build()
        return self.boolean

    def materialise(self) -> Tensor:
        """The additive form."""
        if self.additive is None:
            visible = self.visible()
            with _counting_writes():
                hidden = torch.empty(visible.shape, dtype=self.dtype, device=visible.device)
            hidden.fill_(torch.finfo(self.dtype).min)
            self.additive = hidden.masked_fill_(visible, 0)
            if not torch.compiler.is_compiling():
                self.writes = hidden._version
        return self.additive


def _materialised(mask: "LazyMask | TracedMask") -> Tensor:
    return mask.contents.materialise()


class LazyMask(Tensor):
    """A mask that was made outside `torch.compile`, which can read one but not make one."""

    contents: Contents

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(contents: Contents, shape: tuple[int, ...], device: torch.device) -> "LazyMask":
        """A tensor with no memory."""
        with _counting_writes():
            mask = Tensor._make_wrapper_subclass(
                LazyMask, shape, dtype=contents.dtype, device=device
            )
        mask.contents = contents
        return mask

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """Stays lazy as it follows a model from device to device."""
        contents = self.contents
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if contents.additive is not None or target.dtype != self.dtype or kwargs.get("copy"):
            return contents.materialise().to(*args, **kwargs)
        device = target.device
        if device == self.device:
            return self
        lengths = tree_map_only(Tensor, lambda array: array.to(device), contents.lengths)
        moved = Contents(
            self.dtype, contents.pattern, lengths, lambda: contents.visible().to(device)
        )
        return LazyMask.of(moved, self.shape, device)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Some speech encoders take the mask to be boolean, as sdpa's is, and ask what it hides.
        if operation is torch.ops.aten.logical_not.default and args[0].contents.additive is None:
            return ~args[0].contents.visible()
        # A caller who hands the mask to another stream means the memory that stands for it.
        if operation is torch.ops.aten.record_stream.default:
            for array in args[0].contents.arrays():
                array.record_stream(args[1])
            return None
        args, kwargs = tree_map_only(LazyMask, _materialised, (args, kwargs or {}))
        return operation(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        contents = self.contents
        return f"LazyMask(shape={list(self.shape)}, {contents.pattern}, lengths={contents.lengths})"


def is_unwritten(mask: "LazyMask | TracedMask") -> bool:
    """Whether its additive form is known to be as it was made. Its views count on the mask."""
    additive = mask.contents.additive
    if torch.compiler.is_compiling() or additive is None:
        return False
    return mask._version == 0 and additive._version == mask.contents.writes


# A later compiler may trace `mask[...] = x` without asking the mask's class.
_MAY_MISS_WRITES = torch.__version__ >= "2.12"


def refuse_missed_writes(mask: "TracedMask") -> None:
    """Fails the compilation, where the write would otherwise be lost."""
    if _MAY_MISS_WRITES and not torch.compiler.is_exporting():  # That counts writes of its own.
        check: Any = torch._check
        check(mask._version == 0, lambda: "clone the attention mask before writing to it")


# What a model, or the compiler after a graph break, may ask of a mask without reading it.
_METHODS = (
    *("dim", "size", "stride", "storage_offset", "untyped_storage"),
    *("_is_view", "is_conj", "is_neg", "is_inference"),
)
_VIEWS = [getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "data", "real")]


class TracedMask(Tensor):
    """A mask that was made under `torch.compile`. Its own element never enters a computation."""

    contents: Contents

    @staticmethod
    def of(contents: Contents, shape: tuple[int, ...], device: torch.device) -> "TracedMask":
        """A tensor of one element, repeated."""
        element = torch.full((), torch.nan, dtype=contents.dtype, device=device)
        mask = element.expand(shape).as_subclass(TracedMask)
        mask.contents = contents
        return mask

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = function.__name__
        if name == "logical_not" and args[0].contents.additive is None:
            return ~args[0].contents.visible()
        kwargs = kwargs or {}
        if name not in _METHODS and (name != "__get__" or function in _VIEWS):
            args, kwargs = tree_map_only(TracedMask, _materialised, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
