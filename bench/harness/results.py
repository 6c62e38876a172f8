"""What a run finds, and which peer a row is held against. Times are microseconds a call."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Literal

# Those that read a paged cache, and those that are given the keys unpaged.
PAGED_PEERS = ("fa3", "flashmla", "flashinfer")
UNPAGED_PEERS = ("fa2", "cudnn", "sdpa", "flex")
PEERS = UNPAGED_PEERS + PAGED_PEERS

AUTO = "auto"  # In place of a backend's name: the one that Regard chooses.
ALLOWED_SLOWDOWN = 1.02
# One build in two processes differs by about this much on an H100, however long it is timed.
PROCESS_MICROSECONDS = 0.5


@dataclass(frozen=True)
class Outcome:
    """One library on one row. `note` is its plan if it is right, and otherwise the reason."""

    status: Literal["right", "refused", "wrong", "failed"]
    note: str = ""
    error: float | None = None
    microseconds: float | None = None

    @property
    def is_fault(self) -> bool:
        return self.status in ("wrong", "failed")


@dataclass(frozen=True)
class Standing:
    """One row: Regard's backends beside the peers."""

    name: str
    group: str
    paged: bool
    floor: float | None
    peers: dict[str, Outcome]
    backends: dict[str, Outcome]

    @property
    def best_peer(self) -> str | None:
        """The fastest. Unpaged keys are easier, so on a paged row such peers are a last resort."""
        times = {name: one.microseconds for name, one in self.peers.items() if one.microseconds}
        if self.paged and not times.keys().isdisjoint(PAGED_PEERS):
            times = {name: times[name] for name in PAGED_PEERS if name in times}
        return min(times, key=times.__getitem__, default=None)

    def ratio(self, backend: str) -> float | None:
        """The best peer's time over the backend's: under 1, Regard loses."""
        own, peer = self.backends[backend].microseconds, self.best_peer
        return self.peers[peer].microseconds / own if own and peer else None


@dataclass(frozen=True)
class Duel:
    """One row and backend on two builds. `ratios` has each round's time here over the other's."""

    name: str
    group: str
    backend: str
    this: Outcome
    other: Outcome
    ratios: list[float] = field(default_factory=list)

    @property
    def ratio(self) -> float | None:
        return statistics.median(self.ratios) if self.ratios else None

    @property
    def noise(self) -> float | None:
        """Half of the median's 95% confidence interval, and what the process may add."""
        if not self.ratios:
            return None
        lower, _, upper = statistics.quantiles(self.ratios, n=4)
        interval = 1.82 * (upper - lower) / math.sqrt(len(self.ratios))  # If they are normal.
        return interval + PROCESS_MICROSECONDS / self.other.microseconds

    @property
    def is_slower(self) -> bool:
        return bool(self.ratios) and self.ratio - self.noise > ALLOWED_SLOWDOWN

    @property
    def is_unsure(self) -> bool:
        return bool(self.ratios) and abs(self.ratio - ALLOWED_SLOWDOWN) <= self.noise

    @property
    def is_lost(self) -> bool:
        """Whether only the other build runs the row."""
        return self.other.status == "right" and self.this.status != "right"
