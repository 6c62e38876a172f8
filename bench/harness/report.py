"""The tables of a run: one line for each row, then a summary by group, then what went wrong."""

import statistics
from collections.abc import Iterable, Sequence

from harness.results import ALLOWED_SLOWDOWN, AUTO, Duel, Outcome, Standing
from harness.table import NOTHING, Table, number

LOSS = 0.95  # A ratio under this is a loss that noise does not explain.
HEADINGS = {
    "fa2": "FA2",
    "cudnn": "cuDNN",
    "sdpa": "SDPA",
    "flex": "Flex",
    "fa3": "FA3",
    "flashmla": "FlashMLA",
    "flashinfer": "FlashInfer",
}


def print_standings(standings: Iterable[Standing], names: Sequence[str], markdown: bool) -> None:
    """`standings` may be measured as it is read; `names` are its rows'."""
    seen: list[Standing] = []
    for one in standings:
        if not seen:
            own = [text for name in one.backends for text in (_label(name), "× best peer")]
            peers = [HEADINGS[name] for name in one.peers]
            table = Table(["Workload", "Floor", *peers, *own], names, markdown)
        cells = [one.name, number(one.floor, 1)]
        cells += [
            NOTHING if peer.status == "refused" else _time(peer) for peer in one.peers.values()
        ]
        for name, outcome in one.backends.items():
            cells += [_time(outcome), number(one.ratio(name), 2)]
        table.add(cells)
        seen.append(one)

    for backend in seen[0].backends if seen[0].peers else ():
        _print_summary(seen, backend, markdown)
    faulty_peers = [
        (one.name, HEADINGS[name], peer)
        for one in seen
        for name, peer in one.peers.items()
        if peer.is_fault
    ]
    own = [(one.name, _label(name), x) for one in seen for name, x in one.backends.items()]
    _print_notes(own + faulty_peers)


def _print_summary(standings: list[Standing], backend: str, markdown: bool) -> None:
    groups: dict[str, list[Standing]] = {}
    for one in standings:
        groups.setdefault(one.group, []).append(one)
    title = f"{_label(backend)}, × best peer"
    headings = [title, "Rows", "Refused", "Compared", "Geometric mean", f"Under {LOSS}", "Lowest"]
    table = Table(headings, groups, markdown)
    for group, members in [*groups.items(), ("all", standings)]:
        refused = sum(one.backends[backend].status == "refused" for one in members)
        ratios = [ratio for one in members if (ratio := one.ratio(backend))]
        mean = statistics.geometric_mean(ratios) if ratios else None
        losses, lowest = sum(ratio < LOSS for ratio in ratios), min(ratios, default=None)
        counts = (str(count) for count in (len(members), refused, len(ratios)))
        table.add([group, *counts, number(mean, 2), str(losses), number(lowest, 2)])


def print_duels(duels: Iterable[Duel], names: Sequence[str], markdown: bool) -> None:
    """`duels` may be measured as it is read; `names` are its rows'."""
    headings = [
        "Workload",
        "Backend",
        "Other",
        "This",
        "This ÷ other",
        "Noise",
        "Rounds",
        "Verdict",
    ]
    table = Table(headings, names, markdown)
    backends: dict[str, list[Duel]] = {}
    for one in duels:
        figures = number(one.ratio, 3), number(one.noise, 3), str(len(one.ratios))
        times = _time(one.other), _time(one.this)
        table.add([one.name, one.backend, *times, *figures, _verdict(one)])
        backends.setdefault(one.backend, []).append(one)

    slower = f"Over {ALLOWED_SLOWDOWN} beyond the noise"
    headings = ["This ÷ other", "Compared", "Geometric mean", "Lowest", "Highest", slower]
    table = Table(headings, backends, markdown)
    for backend, members in backends.items():
        ratios = [one.ratio for one in members if one.ratio]
        mean = statistics.geometric_mean(ratios) if ratios else None
        figures = (
            number(x, 3) for x in (mean, min(ratios, default=None), max(ratios, default=None))
        )
        table.add([backend, str(len(ratios)), *figures, str(sum(x.is_slower for x in members))])
    _print_notes(
        (one.name, f"{backend} of {build}", outcome)
        for backend, members in backends.items()
        for one in members
        for build, outcome in (("this build", one.this), ("the other build", one.other))
    )


def _verdict(duel: Duel) -> str:
    if duel.is_lost:
        return "LOST"
    return "SLOWER" if duel.is_slower else "unsure" if duel.is_unsure else ""


def _print_notes(outcomes: Iterable[tuple[str, str, Outcome]]) -> None:
    notes = [
        f"- {row}, {who}, {one.status}: {one.note}"
        for row, who, one in outcomes
        if one.status != "right"
    ]
    if notes:
        print("", *notes, sep="\n")


def _label(backend: str) -> str:
    return "Regard" if backend == AUTO else f"`{backend}`"


def _time(outcome: Outcome) -> str:
    return number(outcome.microseconds, 1) if outcome.status == "right" else outcome.status
