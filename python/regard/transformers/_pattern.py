"""Recognises the mask functions of transformers that Regard's options can express.

A mask function is a formula in a batch, head, query and key index. It is called once with symbols
in their place, which `torch.compile` can follow too, and any step that they do not know ends it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

MaskFunction = Callable[..., Any]


@dataclass(frozen=True)
class Pattern:
    """Which keys a query sees, padding apart. The rules intersect, except for the blocks."""

    causal: bool = False
    window: tuple[int, int] | None = None
    sequence_ids: Tensor | None = None  # [batch, tokens], where a row packs several sequences.
    block_ids: Tensor | None = None  # [batch, tokens]; those with one id from 0 up see each other.
    window_binds_blocks: bool = False


class _Unrecognised(Exception):
    pass


def _require(condition: bool) -> None:
    if not condition:
        raise _Unrecognised


def _either(first: Any, second: Any) -> Any:
    """The one that is not None, if any."""
    _require(first is None or second is None)
    return second if first is None else first


class _Symbol:
    device = None

    def __bool__(self) -> NoReturn:
        raise _Unrecognised

    def to(self, device: None) -> _Symbol:
        return self


class _Rule(_Symbol):
    """A condition on a query and a key. `table` is what it reads in place of their indices."""

    def __init__(self, pattern: Pattern, table: Tensor | None = None) -> None:
        self.pattern, self.table = pattern, table

    def __and__(self, other: _Rule) -> _Rule:
        first, second = self.pattern, other.pattern
        blocked, bound = (second, first) if first.block_ids is None else (first, second)
        has_blocks = blocked.block_ids is not None
        _require(not (has_blocks and bound.causal))
        pattern = Pattern(
            first.causal or second.causal,
            _either(first.window, second.window),
            _either(first.sequence_ids, second.sequence_ids),
            _either(first.block_ids, second.block_ids),
            blocked.window_binds_blocks or (has_blocks and bound.window is not None),
        )
        table = self.table if self.table is other.table else _either(self.table, other.table)
        return _Rule(pattern, table)

    def covers(self, other: _Rule) -> bool:
        """As where an embedding model makes a decoder's masks look both ways."""
        wide, narrow = self.pattern, other.pattern
        if self.table is not None or other.table is not None or wide.causal:
            return False
        if wide.sequence_ids is not None or wide.block_ids is not None:
            return False
        if wide.window is None:
            return True
        behind = narrow.causal and narrow.window is not None and narrow.block_ids is None
        return behind and narrow.window[0] <= wide.window[0]  # type: ignore[index]

    def __or__(self, other: _Rule) -> _Rule:
        """Known: one that covers this, and `(ids[query] == ids[key]) & (ids[query] >= 0)`."""
        if other.covers(self):
            return other
        base, blocks = self.pattern, other.pattern
        _require(base.causal and self.table is None)
        _require(base.sequence_ids is None and base.block_ids is None)
        _require(not blocks.causal and blocks.window is None and blocks.block_ids is None)
        _require(other.table is not None and other.table is blocks.sequence_ids)
        return _Rule(replace(base, block_ids=blocks.sequence_ids))


class _Never(_Symbol):
    """What a union starts from."""

    def __or__(self, other: _Rule) -> _Rule:
        return other


class _Distance(_Symbol):
    """`abs(query - key)`, or the difference before `abs`."""

    def __init__(self, table: Tensor | None, absolute: bool) -> None:
        self.table, self.absolute = table, absolute

    def __abs__(self) -> _Distance:
        return _Distance(self.table, True)

    def __le__(self, reach: int) -> _Rule:
        _require(self.absolute and isinstance(reach, int) and reach >= 0)
        return _Rule(Pattern(window=(reach, reach)), self.table)

    def __lt__(self, limit: int) -> _Rule:
        return self <= limit - 1


class _Index(_Symbol):
    """An index along `axis`, or with a table `table[batch, index]`, less `shift`."""

    def __init__(self, axis: str, table: Tensor | None = None, shift: int = 0) -> None:
        self.axis, self.table, self.shift = axis, table, shift

    def _is(self, axis: str, table: Tensor | None) -> bool:
        return self.axis == axis and self.table is table and self.shift == 0

    def new_ones(self, shape: tuple[()], dtype: Any) -> _Rule:
        return _Rule(Pattern())

    def new_zeros(self, shape: tuple[()], dtype: Any) -> _Never:
        return _Never()

    def __sub__(self, other: _Index | int) -> _Index | _Distance:
        _require(self._is("query", self.table))
        if isinstance(other, int):
            return _Index("query", self.table, other)
        _require(isinstance(other, _Index) and other._is("key", self.table))
        return _Distance(self.table, False)

    def __le__(self, other: _Index) -> _Rule:
        _require(isinstance(other, _Index))
        _require(self._is("key", other.table) and other._is("query", self.table))
        return _Rule(Pattern(causal=True), self.table)

    def __gt__(self, other: _Index) -> _Rule:
        _require(isinstance(other, _Index))
        _require(self._is("key", other.table) and other.axis == "query" and other.shift >= 1)
        return _Rule(Pattern(window=(other.shift - 1, -1)), self.table)

    def __ge__(self, other: int) -> _Rule:
        _require(self._is("query", self.table) and isinstance(other, int) and other == 0)
        return _Rule(Pattern(), self.table)

    def __eq__(self, other: _Index) -> _Rule:  # type: ignore[override]
        _require(isinstance(other, _Index) and self.table is not None)
        _require(self._is("query", self.table) and other._is("key", self.table))
        return _Rule(Pattern(sequence_ids=self.table))


class _Lookups(TorchFunctionMode):
    """Lets symbols index a tensor, and a function answer with a constant."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.tensor and len(args) == 1 and args[0] is True:
            return _Rule(Pattern())
        _require(len(args) == 2 and function.__name__ == "__getitem__")
        table, indices = args
        _require(isinstance(indices, tuple) and len(indices) == 2 and table.dim() == 2)
        batch, token = indices
        _require(isinstance(batch, _Index) and batch._is("batch", None))
        _require(isinstance(token, _Index) and token._is(token.axis, None))
        return _Index(token.axis, table)


def recognise(function: MaskFunction, has_overlay: bool) -> Pattern | None:
    """The function's pattern, or None. `has_overlay` means that a model or user added a part."""
    try:
        with _Lookups():
            rule = function(_Index("batch"), _Index("head"), _Index("query"), _Index("key"))
    except Exception:  # If the function itself is at fault, building its mask will show that.
        return None
    if not isinstance(rule, _Rule):
        return None
    # transformers reads a packed row's position ids in place of its indices. They rise by one
    # within a sequence, so every distance stays. Nothing is known of an overlay's tables.
    if rule.table is not None and (has_overlay or rule.pattern.sequence_ids is None):
        return None
    return rule.pattern
