"""What selection reports and backends declare. The extension fills these in."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from regard._core import Config, Sizes


class Reason(str):
    """Why a backend was passed over: a sentence, with a stable `code` such as "head_size"."""

    code: str

    def __new__(cls, code: str, message: str) -> Reason:
        """Make the sentence `message`, filed under `code`."""
        reason = super().__new__(cls, message)
        reason.code = code
        return reason

    def __reduce__(self) -> tuple[type[Reason], tuple[str, str]]:
        return type(self), (self.code, self.message)

    @property
    def message(self) -> str:
        """The sentence as a plain string."""
        return str(self)


@dataclass(frozen=True)
class Selection:
    """The backend chosen for a `Config` on a platform. `str` gives the report.

    Attributes:
        backend: The chosen one's name; empty only inside `Unsupported`.
        forced_by: "backend", the environment variable that forced the choice, or None.
        rejected: Every reason against each backend that does not fit.
        alternatives: Backends that fit too, but come later in the platform's order.
    """

    config: Config
    platform: str
    backend: str
    forced_by: str | None
    rejected: dict[str, list[Reason]] = field(hash=False)
    alternatives: list[str] = field(hash=False)
    _report: str = field(repr=False)

    def __str__(self) -> str:
        return self._report


class Unsupported(ValueError):
    """No backend fits, or the forced one does not. The message is the report of `selection`."""

    __module__ = "regard"

    def __init__(self, selection: Selection) -> None:
        super().__init__(str(selection))
        self.selection = selection

    def __reduce__(self) -> tuple[type[Unsupported], tuple[Selection]]:
        return type(self), (self.selection,)


@dataclass(frozen=True)
class Capabilities:
    """What a backend declares. Whatever it leaves out is refused for it.

    Attributes:
        device: "cpu" or "cuda".
        compute_capabilities: Of a GPU: 90 is SM 9.0.
        kv_cache_dtypes: Taken for keys and values, beside the queries' own dtype.
        block_sizes: Of paged keys; empty if the backend takes none.
    """

    device: str
    compute_capabilities: Sizes
    attn_types: frozenset[str]
    dtypes: frozenset[str]
    kv_cache_dtypes: frozenset[str]
    head_sizes: Sizes
    block_sizes: Sizes
    features: frozenset[str]
