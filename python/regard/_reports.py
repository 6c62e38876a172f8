"""What selection reports and backends declare. The extension fills these in."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, field

from regard._core import Config, Sizes

_ANY_SIZE = Sizes()
_ANY_HEAD_SIZE = Sizes(most=576)
_NO_SIZE = Sizes(most=0)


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
        profile: The path of the profile that gave the order, or None.
        rejected: Every reason against each backend that does not fit.
        alternatives: Backends that fit too, but come later in the platform's order.
        block_size: The one recommended, if the config has a cache but gives no block size.
        notes: What a name was taken to mean, and what would be faster.
    """

    config: Config
    platform: str
    backend: str
    forced_by: str | None
    profile: str | None
    rejected: dict[str, list[Reason]] = field(hash=False)
    alternatives: list[str] = field(hash=False)
    block_size: int | None
    notes: list[str] = field(hash=False)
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


class Declined(Exception):
    """A backend cannot serve a device or a call. Selection reports that and moves on."""

    __module__ = "regard"


@dataclass(frozen=True)
class Device:
    """A platform that is present, as a backend is told of it.

    Attributes:
        name: "cpu" or "cuda:0".
        compute_capability: 90 for SM 9.0; 0 on a CPU.
        cores: Multiprocessors, or hardware threads.
    """

    name: str
    product: str
    compute_capability: int
    cores: int


@dataclass(frozen=True)
class Plugin:
    """A shared library that was loaded, and the names that it added."""

    name: str
    version: str
    path: str
    backends: list[str] = field(hash=False)
    platforms: list[str] = field(hash=False)


@dataclass(frozen=True)
class Capabilities:
    """What a backend declares. Whatever it leaves out is refused for it.

    The default serves plain, unpaged decoder attention on the CPU.

    Attributes:
        device: "cpu", "cuda", or the name of a plugin's platform.
        compute_capabilities: Of a GPU: 90 is SM 9.0.
        kv_cache_dtypes: Taken for keys and values, beside the queries' own dtype.
        block_sizes: Of paged keys; empty if the backend takes none.
        latent_head_sizes: Unless empty, these take the place of `head_sizes` for latent attention.
        latent_value_sizes: Likewise, for its values.
    """

    device: str = "cpu"
    compute_capabilities: Sizes = _ANY_SIZE
    attn_types: Set[str] = frozenset({"decoder"})
    dtypes: Set[str] = frozenset({"float32", "float16", "bfloat16"})
    kv_cache_dtypes: Set[str] = frozenset()
    head_sizes: Sizes = _ANY_HEAD_SIZE
    block_sizes: Sizes = _NO_SIZE
    features: Set[str] = frozenset()
    latent_head_sizes: Sizes = _NO_SIZE
    latent_value_sizes: Sizes = _NO_SIZE
