"""Shows what ran."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import regard

_open_records: ContextVar[tuple[list[regard.Selection], ...]] = ContextVar("records", default=())


class _Thread(threading.local):
    """`torch.compile` can read this, though not a context variable."""

    def __init__(self) -> None:
        self.records = 0


_thread = _Thread()


@contextmanager
def record() -> Iterator[list[regard.Selection]]:
    """Collects the selection of each Regard call that a model makes in this thread.

    >>> with regard.transformers.record() as calls:
    ...     model(**inputs)
    >>> calls[0].backend, calls[0].config.has_mask
    ('cpu', False)
    """
    calls: list[regard.Selection] = []
    token = _open_records.set((*_open_records.get(), calls))
    _thread.records += 1
    try:
        yield calls
    finally:
        _thread.records -= 1
        _open_records.reset(token)


def is_recording() -> bool:
    """Whether this thread has a record open."""
    return _thread.records > 0


def note(plan: "regard.Plan[Any]") -> None:
    """Adds a run of the plan to each open record."""
    for calls in _open_records.get():
        calls.append(plan.selection)
