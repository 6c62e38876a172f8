"""The time of every candidate of a row."""

import dataclasses
import itertools
import math
import random
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from harness import own, rows, timing
from harness.case import Case, UnfilledCase
from regard._core import tiles
from regard._workloads import ENGINE_CONTEXT, Workload

Cutting = tuple[int, bool]  # The key tiles in a run, and whether rows are cut into strips.

BACKENDS = ("hopper", "cuda")
H100_CORES = 132
EFFORT = timing.Effort(copies=1, calls=4, graph_microseconds=1_500, warm_ups=1, samples=3)
FAR_BEHIND = 1.7
OTHER_CUTTINGS = 1  # Beside a candidate's best two.
MOST_OPERATIONS = 6e11  # In a row, since its worst candidates take many times as long as its best.
LARGE_SHARE = 0.1  # Of the rows, which may have eight times that.
MOST_LARGE_ELEMENTS = 1e8  # In its keys, were there one for each head.
MOST_MASK_ENTRIES = 3e8
RULED_SHARE = 0.2  # Of the rows without a mask, which get a soft cap or ALiBi.
RARE_SIZES = [32, 160, 256, 512, 1024]
UNPAGED_SIZES = [(64, 64), (96, 96), (128, 128), (128, 128), (192, 128), (256, 256)]


def drawn(first_seed: int) -> Iterator[Workload]:
    """The sweep's rows without end, and some of the kinds that it lacks."""
    for seed in itertools.count(first_seed):
        dice = random.Random(seed)
        for row in rows.sweep(seed):
            if _operations(row) < MOST_OPERATIONS:
                changed = dataclasses.replace(row, name=f"{row.name}/{seed}", **_changes(row, dice))
                yield enlarged(changed, dice) if dice.random() < LARGE_SHARE else changed


def _operations(row: Workload) -> int:
    return 4 * sum(count * q * k for count, q, k in row.seqs) * row.heads * row.head_size


def enlarged(row: Workload, dice: random.Random) -> Workload:
    """More sequences or longer ones. They outgrow L2, and hold the card at its power limit."""
    if row.group not in ("encoder", "prefill") or row.mask or row.dtype == "float32":
        return row
    more, longer = dice.choice([(2, 1), (1, 2)])
    for _ in range(dice.randint(2, 6)):
        seqs = [[count * more, q * longer, k * longer] for count, q, k in row.seqs]
        larger = dataclasses.replace(row, seqs=seqs)
        elements = sum(count * k for count, _, k in seqs) * row.heads * row.head_size
        if (
            _operations(larger) > 8 * MOST_OPERATIONS
            or elements > MOST_LARGE_ELEMENTS
            or max(k for _, _, k in seqs) > ENGINE_CONTEXT
        ):
            break
        row = larger
    return row


def _changes(row: Workload, dice: random.Random) -> dict[str, Any]:
    if row.mask:  # The model takes every tile to be seen, as under a bias.
        unmasked = {"mask": None, "type": "decoder"}
        return {"mask": "bias"} if dice.random() < 0.75 else unmasked
    if dice.random() < RULED_SHARE:
        return dice.choice([{"softcap": 50.0}, {"softcap": None, "alibi": True}])
    if row.group in ("encoder", "cross") and dice.random() < 0.25:
        size = {"head_size": dice.choice(RARE_SIZES)}
        return dice.choice([{"dtype": "float32"}, size, size | {"dtype": "float32"}])
    small = row.heads * row.seqs[0][1] * row.seqs[0][2] < MOST_MASK_ENTRIES
    if row.group in ("prefill", "decode") and len(row.seqs) == 1 and small and dice.random() < 0.3:
        return {"mask": "bias"}
    if row.group == "prefill" and not row.fp8 and dice.random() < 0.5:
        size, value_size = dice.choice(UNPAGED_SIZES)
        return {"block_size": None, "head_size": size, "value_size": value_size}
    if row.group == "latent" and dice.random() < 0.15:
        return {"fp8": True}
    if row.group in ("decode", "latent") and dice.random() < 0.3:
        return {"context": 0}  # A bound that the lengths reach.
    if row.group in ("decode", "latent", "mixed") and dice.random() < 0.4:
        return {"seqs": [_skewed(q, k, dice) for count, q, k in row.seqs for _ in range(count)]}
    return {}


def _skewed(queries: int, keys: int, dice: random.Random) -> list[int]:
    """A served batch has a long tail of lengths."""
    return [1, queries, min(queries + round(keys * dice.lognormvariate(-0.6, 1)), ENGINE_CONTEXT)]


def candidates(backend: str, case: Case, multiprocessors: int, *, known: bool = True) -> Any:
    """Their estimates go by the real lengths if those are `known`, and else by a plan's guess."""
    arrays, options = own.arguments(case)
    lengths = list(case.row.seqs) if known else []
    return tiles.Candidates(backend, *arrays, options, lengths, multiprocessors)


def contenders(listed: Any) -> list[str]:
    return [name for index, name in enumerate(listed.names) if listed.contends(index)]


def label(name: str, cutting: Cutting | None) -> str:
    """As in `direct-128-64x64+split@12`, and `@12s` for strips."""
    return name if cutting is None else f"{name}@{cutting[0]}{'s' * cutting[1]}"


def parse(labelled: str) -> tuple[str, Cutting | None]:
    name, _, run = labelled.partition("@")
    return name, (int(run.removesuffix("s")), run.endswith("s")) if run else None


def tile_of(labelled: str) -> str:
    return parse(labelled)[0].removesuffix("+split")


def worth_timing(backend: str, listed: Any, dice: random.Random) -> list[str]:
    """The contenders that are not far behind by today's costs, each in a few of its cuttings."""
    costs = {tile["name"]: tile["costs"] for tile in tiles.variants(backend)}
    ranked = {}
    for name in contenders(listed):
        index, own = listed.names.index(name), costs[tile_of(name)]
        ranked[name] = sorted(
            (estimate, cutting)
            for cutting in listed.cuttings(index) or [None]
            if (estimate := listed.estimate(index, own, tiles.costs(backend), cutting)) < math.inf
        )
    best = min(ways[0][0] for ways in ranked.values())
    labels = []
    for name, ways in ranked.items():
        if ways[0][0] < FAR_BEHIND * best or not is_fitted(costs[tile_of(name)]):
            near = [cutting for estimate, cutting in ways if estimate < FAR_BEHIND * ways[0][0]]
            some = near[:2] + dice.sample(near[2:], min(len(near[2:]), OTHER_CUTTINGS))
            labels += [label(name, cutting) for cutting in some]
    return labels


def is_fitted(costs: Iterable[float]) -> bool:
    return min(costs) > 0


def _timed(backend: str, case: Case, labels: Iterable[str]) -> Iterator[tuple[str, float]]:
    for labelled in labels:
        tiles.force(*parse(labelled))
        try:
            call = own.regard_call(case, backend)
        finally:
            tiles.force("")
        # A prepared decoding step may split its keys whatever its candidate.
        if "+split" in labelled or "split as needed" not in call.plan:
            yield labelled, timing.microseconds([call], EFFORT)


def tile_names() -> list[str]:
    return [tile["name"] for backend in BACKENDS for tile in tiles.variants(backend)]


def contested(some: Iterable[Workload], names: Collection[str]) -> Iterator[Workload]:
    """The rows for which one of these tiles contends, on either backend."""
    for row in some:
        case = UnfilledCase(row)
        listed = (candidates(backend, case, H100_CORES) for backend in BACKENDS)
        if any(tile_of(name) in names for own in listed for name in contenders(own)):
            yield row


def for_seconds(some: Iterable[Workload], seconds: float) -> Iterator[Workload]:
    end = time.monotonic() + seconds
    return itertools.takewhile(lambda _: time.monotonic() < end, some)


def measure(some: Iterable[Workload]) -> Iterator[dict[str, Any]]:
    """A record for each row and backend."""
    if not torch.cuda.is_available():
        raise ValueError("PyTorch finds no GPU")
    multiprocessors = torch.cuda.get_device_properties().multi_processor_count
    dice = random.Random(0)
    for row in some:
        case = Case(row)
        for backend in BACKENDS:
            try:
                own.regard_call(case, backend)
            except own.Refused:
                continue
            labels = worth_timing(backend, candidates(backend, case, multiprocessors), dice)
            yield {
                "backend": backend,
                "multiprocessors": multiprocessors,
                "row": dataclasses.asdict(row),
                "microseconds": dict(_timed(backend, case, labels)),
            }
