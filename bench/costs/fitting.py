"""Least squares on the logarithms of the times, through the chooser's own model."""

import collections
import dataclasses
import json
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import optimize, sparse

from costs.timings import candidates
from harness.case import UnfilledCase
from regard._core import tiles
from regard._workloads import Workload

SOURCE = Path(__file__).parents[2] / "src/backends"

# In the order of `TileCosts` and `BackendCosts`: a first guess, the least and the most.
TILE = np.array([
    (4000, 500, 30000), (1500, 10, 1e5), (1000, 20, 1e6), (0.6, 0.05, 1), (0.5, 0.05, 1),
    (330, 250, 5000), (500, 1, 1e5),
])  # fmt: skip
BACKEND = np.array([
    (0.3, 0.01, 1), (1000, 10, 2e4), (3000, 10, 2e4), (1000, 10, 2e4), (10, 0.01, 500),
])  # fmt: skip
COMMON_WEIGHT = 0.3  # An error that all of a row's candidates share changes no choice.
GUESS_WEIGHT = 0.01  # Holds a constant that no timing bears on.


@dataclasses.dataclass
class Sample:
    """One row on one backend."""

    name: str
    group: str
    known: Any  # The candidates, with the real lengths.
    guessed: Any  # The same, with the lengths that a plan guesses.
    microseconds: dict[str, float]


def load(files: Sequence[Path]) -> dict[str, list[Sample]]:
    samples = collections.defaultdict(list)
    for file in files:
        for record in map(json.loads, file.read_text(encoding="utf-8").splitlines()):
            row = Workload(**record["row"])
            asked = record["backend"], UnfilledCase(row), record["multiprocessors"]
            known, guessed = candidates(*asked), candidates(*asked, known=False)
            times = {n: t for n, t in record["microseconds"].items() if n in known.names and t > 0}
            samples[record["backend"]].append(Sample(row.name, row.group, known, guessed, times))
    return samples


def fit(backend: str, samples: list[Sample]) -> tuple[dict[str, list[float]], list[float]]:
    """The constants of each tile, and those of the backend."""
    names = [tile["name"] for tile in tiles.variants(backend)]
    points = [
        (number, sample.known, sample.known.names.index(name), name.removesuffix("+split"), time)
        for number, sample in enumerate(samples)
        for name, time in sample.microseconds.items()
    ]
    if untimed := set(names) - {name for *_, name, _ in points}:
        raise ValueError(f"no row ran on {backend}'s tile {min(untimed)}; time more rows")
    row = np.array([point[0] for point in points])
    tile = np.array([names.index(point[3]) for point in points])
    measured = np.array([1e3 * point[4] for point in points])
    # Only the candidates near a row's best have to be told apart.
    best = np.array([1e3 * min(sample.microseconds.values()) for sample in samples])
    weights = np.maximum((best[row] / measured) ** 2, 0.1)
    row_mean = sparse.csr_array((weights / np.bincount(row, weights)[row], (row, range(len(row)))))
    guess, least, most = np.log(np.concatenate([np.tile(TILE, (len(names), 1)), BACKEND]).T)
    shared = len(guess) - len(BACKEND)

    def constants(logs: np.ndarray) -> tuple[list[list[float]], list[float]]:
        return np.exp(logs[:shared]).reshape(len(names), -1).tolist(), np.exp(logs[shared:]).tolist()

    def errors(logs: np.ndarray) -> np.ndarray:
        own, common = constants(logs)
        pairs = zip(points, tile, strict=True)
        return np.log([p[1].estimate(p[2], own[t], common) for p, t in pairs] / measured)

    def weighted(values: Any) -> Any:
        return sparse.diags_array(weights) @ (values - (1 - COMMON_WEIGHT) * (row_mean @ values)[row])

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([weighted(errors(logs)), GUESS_WEIGHT * (logs - guess)])

    def jacobian(logs: np.ndarray) -> np.ndarray:
        """A timing depends on one tile, so a constant is varied for all tiles at once."""
        step, here = 1e-4, errors(logs)
        slopes = np.zeros((len(points), len(logs)))
        columns = [tile * len(TILE) + n for n in range(len(TILE))]
        columns += [np.full_like(tile, shared + n) for n in range(len(BACKEND))]
        for column in columns:
            moved = logs + step * np.isin(np.arange(len(logs)), column)
            slopes[np.arange(len(points)), column] = (errors(moved) - here) / step
        return np.vstack([weighted(slopes), GUESS_WEIGHT * np.eye(len(logs))])

    solution = optimize.least_squares(
        residuals, guess, jacobian, (least, most), loss="soft_l1", f_scale=0.03, ftol=1e-5
    )
    typical = np.average(np.abs(errors(solution.x)), weights=weights)
    print(f"{backend}: {len(points)} timings of {len(samples)} rows, off by {typical:.1%}")
    own, common = constants(solution.x)
    return dict(zip(names, own, strict=True)), common


def write_header(backend: str, own: dict[str, list[float]], common: list[float]) -> None:
    def braced(values: list[float]) -> str:
        return "{" + ", ".join(f"{float(f'{value:.3g}'):g}" for value in values) + "}"

    lines = [
        "// Written by bench/fit_costs.py.",
        "#pragma once\n",
        '#include "gpu/host/cost.hpp"\n',
        f"namespace regard::{backend} {{\n",
        f"inline constexpr gpu::BackendCosts kBackendCosts{braced(common)};",
        "inline constexpr auto kTileCosts = std::to_array<gpu::NamedCosts>({",
        *(f'    {{"{name}", {braced(values)}}},' for name, values in own.items()),
        "});\n",
        f"}}  // namespace regard::{backend}\n",
    ]
    (SOURCE / backend / "costs.hpp").write_text("\n".join(lines), encoding="utf-8")


def judge(backend: str, samples: list[Sample]) -> None:
    """Prints how much longer the chosen candidate took than the best: by group, and at worst."""
    losses = collections.defaultdict(list)
    for sample in samples:
        times, chosen = sample.microseconds, sample.guessed.chosen
        best = min(times, key=times.__getitem__)
        loss = times.get(chosen, math.inf) / times[best]
        for group in (sample.group, "all"):
            losses[group].append((loss, f"{sample.name} took {chosen}, not {best}"))
    for group, listed in sorted(losses.items()):
        mean, (worst, which) = statistics.geometric_mean(loss for loss, _ in listed), max(listed)
        print(f"{backend} {group}: {len(listed)} rows, {mean - 1:.1%}; {worst - 1:.0%} as {which}")
