"""The row format of every benchmark, and what measuring a row gives.

docs/cli.md describes a row's fields, and include/regard/measure.hpp the results. This file imports
nothing of Regard's at run time, so that the benchmark can load it beside another build.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from regard._reports import Selection

DTYPES = ("bfloat16", "float16", "float32")

# An engine captures the graph of a decoding step once, for the longest context that it serves.
ENGINE_CONTEXT = 32768
MOST_QUERIES_IN_A_STEP = 16

# Names for several groups at once.
SETS = {
    "main": ("vision", "encoder", "prefill", "decode", "mla"),
    "wider": ("masks", "wide", "float32", "caches", "steps", "prefixes", "diffusion", "recent"),
}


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
    dtype: str = "bfloat16"
    fp8: bool = False
    softcap: float | None = None
    mask: str | None = None
    shared_prefix: Sequence[int] | None = None
    context: int | None = None
    sinks: bool = False
    alibi: bool = False
    top_k: int | None = None
    batch_invariant: bool = False

    @property
    def planned_context(self) -> int:
        """The least tokens that a block table is sized for: by default, an engine's in a step."""
        if self.context is not None:
            return self.context
        is_step = all(queries <= MOST_QUERIES_IN_A_STEP for _, queries, _ in self.seqs)
        return ENGINE_CONTEXT if is_step else 0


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


def parse_workloads(text: str) -> dict[str, Workload]:
    """Return a JSON list's rows by name. `_core.check_workload` judges their values."""
    listed = json.loads(text)
    if not isinstance(listed, list):
        raise ValueError("it must hold a list of rows")
    rows: dict[str, Workload] = {}
    for number, fields in enumerate(listed, start=1):
        try:
            row = Workload(**fields)
        except TypeError as error:
            raise ValueError(f"row {number} is not a workload: {error}") from None
        if not (isinstance(row.name, str) and isinstance(row.group, str)):
            raise ValueError(f"row {number} has a name or a group that is not a string")
        if rows.setdefault(row.name, row) is not row:
            raise ValueError(f"row {number} repeats the name '{row.name}'")
    return rows


def named_workloads() -> dict[str, Workload]:
    """Return the workloads that ship with the package, by name."""
    return parse_workloads(resources.files("regard").joinpath("workloads.json").read_text())


def pick(rows: dict[str, Workload], names: Iterable[str]) -> list[Workload]:
    """Return, in their own order, the rows that `names` holds by name, by group or by set."""
    groups = dict.fromkeys(row.group for row in rows.values())
    sets = {name: members for name, members in SETS.items() if groups.keys() >= set(members)}
    wanted: set[str] = set()
    for name in names:
        if name not in rows and name not in groups and name not in sets:
            raise ValueError(
                f"workload is '{name}'; known workloads: {', '.join(rows)}; "
                f"groups: {', '.join([*sets, *groups])}"
            )
        wanted.update(sets.get(name, [name]))
    return [row for row in rows.values() if not wanted.isdisjoint((row.name, row.group))]
