"""The named workloads, and what measuring one gives. include/regard/measure.hpp has the details."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

from regard._reports import Selection


@dataclass(frozen=True)
class Workload:
    """A row of workloads.json. Each entry of `seqs` is [count, query length, key length]."""

    name: str
    group: str
    type: str
    heads: int
    kv_heads: int
    head_size: int
    seqs: Sequence[Sequence[int]]
    value_size: int | None = None
    window: Sequence[int] = (-1, -1)
    block_size: int | None = None
    fused_qkv: bool = False
    mla: bool = False
    vision: bool = False


@dataclass(frozen=True)
class Measurement:
    """One backend's time and error. `operations` tells how much of the workload it ran."""

    backend: str
    description: str
    seconds: float
    operations: float
    error: float
    checked_rows: int
    passed: bool


@dataclass(frozen=True)
class Comparison:
    """The choice, and measurements of the chosen backend and then each other one that fits."""

    selection: Selection
    operations: float
    tolerance: float
    measurements: list[Measurement]


@dataclass(frozen=True)
class Trial:
    """One batch that tuning ran, such as "decode"."""

    name: str
    comparison: Comparison


@dataclass(frozen=True)
class Tuning:
    """A layer's backends, fastest first, and those whose result was wrong."""

    ranking: list[str]
    failed: list[str]
    trials: list[Trial]


def named_workloads() -> dict[str, Workload]:
    """Return the workloads that ship with the package, by name."""
    rows = json.loads(resources.files("regard").joinpath("workloads.json").read_text())
    return {row["name"]: Workload(**row) for row in rows}
