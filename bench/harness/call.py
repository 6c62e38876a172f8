"""What a library makes of a case: a call that is ready to run, or a refusal."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from harness.case import Case


class Refused(Exception):
    """The library cannot run this case."""


@dataclass(frozen=True)
class Call:
    run: Callable[[], Tensor]  # Returns [tokens, heads, size] or [batch, tokens, heads, size].
    plan: str = ""  # What the library says that it chose.
    tolerance: float | None = None  # In place of the oracle's, for a call that rounds its inputs.
    kernel_name: str | None = None  # If a graph cannot capture it: a part of its kernel's name.


Library = Callable[[Case], Call]

# Fields of a row that change the result, or what a call must promise.
_FEATURES = ("fp8", "softcap", "mask", "sinks", "alibi", "top_k", "batch_invariant")


def accept_only(case: Case, *features: str) -> None:
    """Refuses a row that has any other feature."""
    for feature in _FEATURES:
        if getattr(case.row, feature) and feature not in features:
            raise Refused(f"it is not given {feature}")
