"""Least squares on the logarithms of the times, through the chooser's own model."""

import collections
import dataclasses
import json
import math
import statistics
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import optimize, sparse

from costs.timings import Cutting, candidates, contenders, is_fitted, parse, tile_of
from harness.case import UnfilledCase
from regard._core import tiles
from regard._workloads import Workload

SOURCE = Path(__file__).parents[2] / "src/backends"

# In the order of `TileCosts` and `BackendCosts`: a first guess, the least and the most.
TILE = np.array([
    (4000, 500, 30000), (1500, 10, 1e5), (1000, 20, 1e6), (0.6, 0.05, 1), (0.5, 0.05, 1),
    (330, 250, 5000), (500, 1, 1e5), (10, 0.1, 1000), (100, 1, 1e4),
    (1.3, 1, 4), (1.3, 1, 4),
])  # fmt: skip
BACKEND = np.array([
    (0.3, 0.01, 1), (1000, 10, 2e4), (3000, 10, 2e4), (1000, 10, 2e4),
    (0.5, 0.01, 50), (0.1, 0.001, 1), (3000, 10, 2e4),
])  # fmt: skip
NEARNESS = 4  # A candidate counts by its speed, beside the best one's, to this power.
COMMON_WEIGHT = 0.2  # An error that all of a row's candidates share changes no choice.
GUESS_WEIGHT = 0.12  # Holds a constant near its present value, unless timings bear on it.


@dataclasses.dataclass
class Sample:
    """One row on one backend."""

    name: str
    group: str
    known: Any  # The candidates, with the real lengths.
    guessed: Any  # The same, with the lengths that a plan guesses.
    microseconds: dict[str, float]  # By the labels of timings.py.

    def point(self, label: str) -> tuple[int, Cutting | None]:
        name, cutting = parse(label)
        return self.known.names.index(name), cutting


def load(files: Sequence[Path]) -> dict[str, list[Sample]]:
    samples = collections.defaultdict(list)
    for file in files:
        for record in map(json.loads, file.read_text(encoding="utf-8").splitlines()):
            row = Workload(**record["row"])
            asked = record["backend"], UnfilledCase(row), record["multiprocessors"]
            known, guessed = candidates(*asked), candidates(*asked, known=False)
            names = contenders(known)  # Tiles may have come or gone since the file was written.
            timed = record["microseconds"].items()
            times = {label: time for label, time in timed if parse(label)[0] in names}
            if not times:
                continue
            samples[record["backend"]].append(Sample(row.name, row.group, known, guessed, times))
    return samples


class Model:
    """Every timing of a backend, as a function of the logarithms of its constants."""

    def __init__(self, backend: str, samples: list[Sample]) -> None:
        self.names = [tile["name"] for tile in tiles.variants(backend)]
        timed = [(n, name) for n, sample in enumerate(samples) for name in sample.microseconds]
        self._points = [(samples[n].known, *samples[n].point(label)) for n, label in timed]
        self._tile = np.array([self.names.index(tile_of(label)) for _, label in timed])
        self.untimed = [name for n, name in enumerate(self.names) if n not in self._tile]
        self.row = np.array([n for n, _ in timed])
        self.measured = np.array([1e3 * samples[n].microseconds[name] for n, name in timed])
        self.best = np.array([1e3 * min(sample.microseconds.values()) for sample in samples])

    def constants(self, every: np.ndarray) -> tuple[list[list[float]], list[float]]:
        own, common = np.split(every, [-len(BACKEND)])
        return own.reshape(len(self.names), -1).tolist(), common.tolist()

    def errors(self, logs: np.ndarray) -> np.ndarray:
        own, common = self.constants(np.exp(logs))
        pairs = zip(self._points, self._tile, strict=True)
        return np.log(
            [known.estimate(n, own[t], common, cutting) for (known, n, cutting), t in pairs]
            / self.measured
        )

    def slopes(self, logs: np.ndarray) -> np.ndarray:
        """A timing depends on one tile, so a constant is varied for all tiles at once."""
        step, here = 1e-3, self.errors(logs)
        slopes = np.zeros((len(here), len(logs)))
        columns = [self._tile * len(TILE) + n for n in range(len(TILE))]
        columns += [np.full_like(self._tile, len(logs) - 1 - n) for n in range(len(BACKEND))]
        for column in columns:
            moved = logs + step * np.isin(np.arange(len(logs)), column)
            slopes[np.arange(len(here)), column] = (self.errors(moved) - here) / step
        return slopes


def _log(constants: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(constants, np.finfo(float).tiny))


def fit(
    backend: str, samples: list[Sample], only: Collection[str] = ()
) -> tuple[dict[str, list[float]], list[float]]:
    """The constants of each tile, and those of the backend. With `only`, just those tiles' move."""
    model = Model(backend, samples)
    guess, *limits = np.log(np.concatenate([np.tile(TILE, (len(model.names), 1)), BACKEND]).T)
    kept = np.concatenate([*(t["costs"] for t in tiles.variants(backend)), tiles.costs(backend)])
    asked = [name for name in model.names if name in only or not only]
    moving = [name in asked and name not in model.untimed for name in model.names]
    free = np.concatenate([np.repeat(moving, len(TILE)), [not only] * len(BACKEND)])
    # The timings correct a tile's present constants, if it has any.
    fitted = [is_fitted(own) for own in model.constants(kept)[0]]
    held = np.concatenate([np.repeat(fitted, len(TILE)), [True] * len(BACKEND)])
    guess[held] = np.clip(_log(kept), *limits)[held]
    guess, limits = guess[free], [limit[free] for limit in limits]

    def whole(logs: np.ndarray) -> np.ndarray:
        every = _log(kept)
        every[free] = logs
        return every

    # Long rows are more of a model's time, and only candidates near the best must be told apart.
    best = model.best[model.row]
    weights = np.clip(np.sqrt(best / np.median(best)), 0.3, 3)
    weights *= np.maximum((best / model.measured) ** NEARNESS, 0.05)
    shares = weights / np.bincount(model.row, weights)[model.row]
    row_mean = sparse.csr_array((shares, (model.row, range(len(shares)))))

    def weighted(values: np.ndarray) -> np.ndarray:
        common = (row_mean @ values)[model.row]
        return sparse.diags_array(weights) @ (values - (1 - COMMON_WEIGHT) * common)

    def errors(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([weighted(model.errors(whole(logs))), GUESS_WEIGHT * (logs - guess)])

    def slopes(logs: np.ndarray) -> np.ndarray:
        own = weighted(model.slopes(whole(logs))[:, free])
        return np.vstack([own, GUESS_WEIGHT * np.eye(len(logs))])

    if free.any():
        settings = {"loss": "soft_l1", "f_scale": 0.03, "ftol": 1e-4}
        found = optimize.least_squares(errors, guess, slopes, optimize.Bounds(*limits), **settings)
        kept[free] = np.exp(found.x)
    error = np.median(np.abs(model.errors(_log(kept))))
    print(f"{backend}: {len(best)} timings of {len(samples)} rows, typically off by {error:.0%}")
    for name in asked:
        if name in model.untimed:
            print(f"{backend}: no row ran on the tile {name}, so it keeps its constants")
    own, common = model.constants(kept)
    return dict(zip(model.names, own, strict=True)), common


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


def _time_as_prepared(backend: str, sample: Sample, name: str) -> float:
    """In that one of the candidate's timed cuttings which `prepare` would prefer."""
    own = next(tile["costs"] for tile in tiles.variants(backend) if tile["name"] == tile_of(name))

    def estimate(label: str) -> float:
        index, cutting = sample.point(label)
        return float(sample.known.estimate(index, own, tiles.costs(backend), cutting))

    for timed in (name, f"{name}+split"):
        if labels := [label for label in sample.microseconds if parse(label)[0] == timed]:
            return sample.microseconds[min(labels, key=estimate)]
    return math.inf


def judge(backend: str, samples: list[Sample]) -> None:
    """Prints how much longer the chosen candidate took than the best: by group, and at worst."""
    losses, untimed = collections.defaultdict(list), 0
    for sample in samples:
        times, chosen = sample.microseconds, sample.guessed.chosen
        best = min(times, key=times.__getitem__)
        loss = _time_as_prepared(backend, sample, chosen) / times[best]
        if loss == math.inf:
            untimed += 1
            continue
        for group in (sample.group, "all"):
            losses[group].append((loss, f"{sample.name} took {chosen}, not {best}"))
    for group, listed in sorted(losses.items()):
        mean, (worst, which) = statistics.geometric_mean(loss for loss, _ in listed), max(listed)
        print(f"{backend} {group}: {len(listed)} rows, {mean - 1:.1%}; {worst - 1:.0%} as {which}")
    if untimed:
        print(f"{backend}: on {untimed} more rows it now chooses a candidate that was not timed")
