"""A call's index arrays as the libraries take them, made by one kernel: src/outline/outline.hpp."""

import enum
from typing import NamedTuple

import torch
from torch import Tensor

from regard import _core
from regard._adapters.spans import Call


class Unit(enum.IntEnum):
    """What the library is told is a sequence."""

    SEQUENCE = 0
    ROW = 1
    SEQUENCE_OR_GAP = 2


class Outline(NamedTuple):
    """In bounds, whatever the caller's arrays hold."""

    query_starts: Tensor
    key_starts: Tensor
    key_lengths: Tensor
    block_table: Tensor | None
    blind: Tensor

    def clear(self, out: Tensor) -> None:
        """Give zeros to the rows of a contiguous result that are padding or see no key."""
        _core.clear_blind_rows(out.view(len(self.blind), -1), self.blind)


def is_decoding(call: Call) -> bool:
    """Return whether each row of q can pass for a sequence, with few of them wasted."""
    return call.most_queries == 1 and call.q_rows <= 2 * call.batch


class Outliner:
    """Draws the outline at each run, or once a step after `prepare`."""

    def __init__(self, call: Call, unit: Unit, pitch: int = 0) -> None:
        self._call, self._unit, self._pitch = call, unit, pitch
        self.units = (call.batch, call.q_rows, 2 * call.batch - 1)[unit]
        self._prepared: Outline | None = None

    def prepare(self) -> None:
        """Always in the same memory, which a graph of the runs reads."""
        self._prepared = self._drawn(self._prepared or self._empty(), self._pitch)

    def __call__(self, pitch: int = 0) -> Outline:
        """`pitch` is the tokens between two dense sequences' keys in this run."""
        if self._prepared is not None and pitch == self._pitch:
            return self._prepared
        return self._drawn(self._empty(), pitch)

    def _empty(self) -> Outline:
        call = self._call

        def empty(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=call.device)

        table = None if call.table is None else empty(self.units, call.table.shape[1])
        starts = empty(self.units + 1), empty(self.units + 1)
        return Outline(*starts, empty(self.units), table, empty(call.q_rows, dtype=torch.bool))

    def _drawn(self, outline: Outline, pitch: int) -> Outline:
        _core.draw_outline(self._call, outline, self._unit, pitch)
        return outline
