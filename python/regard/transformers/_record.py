"""Shows what ran."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import regard

_open_records: ContextVar[tuple[list[regard.Selection], ...]] = ContextVar("records", default=())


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
    try:
        yield calls
    finally:
        _open_records.reset(token)


def note(plan: "regard.Plan[Any]") -> None:
    """Adds a run of the plan to each open record."""
    for calls in _open_records.get():
        calls.append(plan.selection)
