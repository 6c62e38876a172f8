"""Shows what ran."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from regard import _core
from regard._reports import Selection

# Those of all threads, by identity. While it is empty, a call need ask no more.
open_records: dict[int, list[Selection]] = {}

_own_records: ContextVar[tuple[list[Selection], ...]] = ContextVar("records", default=())


class _Thread(threading.local):
    """`torch.compile` can read this, though not a context variable."""

    def __init__(self) -> None:
        self.records = 0


_thread = _Thread()


@contextmanager
def record() -> Iterator[list[Selection]]:
    """Collect the selection of each attention call that this thread makes, in a model or not.

    >>> with regard.record() as calls:
    ...     model(**inputs)
    >>> calls[0].backend, calls[0].config.has_mask
    ('cpu', False)
    """
    calls: list[Selection] = []
    token = _own_records.set((*_own_records.get(), calls))
    open_records[id(calls)] = calls
    _thread.records += 1
    try:
        yield calls
    finally:
        _thread.records -= 1
        del open_records[id(calls)]
        _own_records.reset(token)


@contextmanager
def unrecorded() -> Iterator[None]:
    """For calls that Regard makes of its own accord."""
    token = _own_records.set(())
    try:
        yield
    finally:
        _own_records.reset(token)


def is_recording() -> bool:
    """Whether this thread has a record open."""
    return _thread.records > 0


def note(plan: _core.Plan[Any]) -> None:
    """Add a run of the plan to this thread's records."""
    for calls in _own_records.get():
        calls.append(plan.selection)


def note_for_all(plan: _core.Plan[Any]) -> None:
    """As `note`, on an engine's own thread, which works for all the others."""
    for calls in list(open_records.values()):
        calls.append(plan.selection)


def attention(q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
    """The extension's `attention`, noted."""
    if not _own_records.get():
        return _core.attention(q, k, v, options)
    plan = _core.plan(q, k, v, options)
    result = plan(q, k, v)
    note(plan)
    return result
