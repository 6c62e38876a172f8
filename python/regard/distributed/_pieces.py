"""Restates a whole sequence's causal rule and window for some of its queries and some of its keys.

Regard lines a call's last query up with its last key, which is wrong for a shard by some shift.
Moving the window's bounds by that shift puts it right. Where a bound would turn negative, trailing
keys are seen by no query or trailing queries see no key, and dropping them undoes the excess.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

UNBOUNDED = -1

Window = tuple[int, int]  # As in `regard.attention`; the causal rule is a right bound of 0.


@dataclass(frozen=True)
class Piece:
    """A shard's first `queries` queries attend, within `window`, to keys `[begin, end)` of one."""

    queries: int
    begin: int
    end: int
    window: Window

    @property
    def keys(self) -> int:
        """How many keys are seen."""
        return self.end - self.begin

    def packed(self) -> Piece:
        """The same piece, of a shard that holds just the keys that are seen."""
        return Piece(self.queries, 0, self.keys, self.window)


NOTHING = Piece(0, 0, 0, (UNBOUNDED, UNBOUNDED))


def _without_idle_bounds(window: Window, queries: int, keys: int) -> Window:
    """More backends take a call that has no window."""
    left, right = window
    return UNBOUNDED if left >= keys - 1 else left, UNBOUNDED if right >= queries - 1 else right


def piece(window: Window, queries: int, keys: int, shift: int) -> Piece:
    """`shift` is the sequence's keys after these keys, less its queries after these queries."""
    left, right = window
    if right != UNBOUNDED and shift < -right:
        keys, shift = keys + shift + right, -right
    if left != UNBOUNDED and shift > left:
        queries, shift = queries - shift + left, left
    if queries <= 0 or keys <= 0:
        return NOTHING
    left = left if left == UNBOUNDED else left - shift
    right = right if right == UNBOUNDED else right + shift
    begin = 0 if left == UNBOUNDED else max(0, keys - queries - left)
    return Piece(queries, begin, keys, _without_idle_bounds((left, right), queries, keys))


def common_window(
    pieces: Sequence[Piece], queries: Sequence[int], keys: Sequence[int]
) -> Window | None:
    """A window with which one call, on sequences of these lengths, computes all the pieces."""
    live = [(x, m, n) for x, m, n in zip(pieces, queries, keys, strict=True) if m > 0 and n > 0]
    if any((x.queries, x.end) != (m, n) for x, m, n in live):
        return None
    for window in sorted({x.window for x in pieces}):
        if all(
            _without_idle_bounds(window, m, n) == _without_idle_bounds(x.window, m, n)
            for x, m, n in live
        ):
            return window
    return None
