"""Measurements, their ratios and the table that shows them. Times are in microseconds."""

import dataclasses
import statistics

PEERS = {"fa2": "FA2", "cudnn": "cuDNN", "fa3": "FA3", "flashinfer": "FlashInfer"}
HEADINGS = ["Workload", "Floor", *PEERS.values(), "Regard", "× best peer", "Target", "Met"]
FALLBACK_HEADINGS = ["`cuda`", "× FA2"]
_WIDTHS = [26, *(max(8, len(heading)) for heading in HEADINGS[1:] + FALLBACK_HEADINGS)]


@dataclasses.dataclass(frozen=True)
class Timing:
    """One contender on one workload. Without a time, `detail` says why."""

    microseconds: float | None = None
    error: float | None = None
    wrong: bool = False
    recorded: bool = False  # Taken from a file instead of this run.
    detail: str = ""

    def __str__(self) -> str:
        if self.microseconds is None:
            return "wrong" if self.wrong else "–"
        return f"{self.microseconds:.1f}{'†' if self.recorded else ''}"


@dataclasses.dataclass(frozen=True)
class Result:
    name: str
    floor: float
    timings: dict[str, Timing]
    target: float | None = None

    @property
    def ratio(self) -> float | None:
        """The best peer's time over Regard's."""
        own = self.timings["regard"].microseconds
        peers = [t.microseconds for n, t in self.timings.items() if n in PEERS and t.microseconds]
        return min(peers) / own if own and peers else None

    @property
    def fallback_ratio(self) -> float | None:
        """FlashAttention-2's time over that of Regard's `cuda` backend."""
        fa2, own = (self.timings.get(name, Timing()).microseconds for name in ("fa2", "cuda"))
        return fa2 / own if fa2 and own else None

    @property
    def wrong(self) -> bool:
        return any(timing.wrong for name, timing in self.timings.items() if name not in PEERS)

    def cells(self) -> list[str]:
        ratio, target = self.ratio, self.target
        cells = [
            self.name,
            f"{self.floor:.1f}",
            *(str(self.timings.get(name, Timing())) for name in [*PEERS, "regard"]),
            _factor(ratio),
            _factor(target),
            ("yes" if ratio >= target else "no") if ratio and target else "–",
        ]
        if "cuda" in self.timings:
            cells += [str(self.timings["cuda"]), _factor(self.fallback_ratio)]
        return cells


def _factor(value: float | None) -> str:
    return f"{value:.2f}" if value else "–"


def line(cells: list[str], markdown: bool) -> str:
    if markdown:
        return f"| {' | '.join(cells)} |"
    numbers = (cell.rjust(width) for cell, width in zip(cells[1:], _WIDTHS[1:], strict=False))
    return " ".join([cells[0].ljust(_WIDTHS[0]), *numbers])


def header(markdown: bool, fallback: bool) -> str:
    headings = HEADINGS + FALLBACK_HEADINGS if fallback else HEADINGS
    rule = "\n" + line(["---"] + ["--:"] * (len(headings) - 1), markdown) if markdown else ""
    return line(headings, markdown) + rule


def footer(results: list[Result]) -> str:
    """The geometric mean, and what the table has no room for."""
    notes = []
    if rated := [result for result in results if result.ratio]:
        mean = statistics.geometric_mean(result.ratio for result in rated if result.ratio)
        notes.append(f"Geometric mean on {len(rated)} of {len(results)} rows: {mean:.2f}×")
        if all(result.target for result in rated):
            targets = statistics.geometric_mean(result.target for result in rated if result.target)
            notes[-1] += f"; of their targets: {targets:.2f}×"
    if ratios := [result.fallback_ratio for result in results if result.fallback_ratio]:
        mean, lowest = statistics.geometric_mean(ratios), min(ratios)
        notes.append(f"`cuda` on {len(ratios)} rows: {mean:.2f}× FA2; the lowest is {lowest:.2f}×")
    if any(timing.recorded for result in results for timing in result.timings.values()):
        notes.append("† Recorded earlier on an H100 (bench/h100.json), not timed in this run")
    for result in results:
        notes += [
            f"{result.name}, {name}: {timing.detail}"
            for name, timing in result.timings.items()
            if timing.microseconds is None
        ]
    return "\n".join(f"- {note}" for note in notes)
