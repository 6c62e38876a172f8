"""The chart of `regard bench --plot`. matplotlib is imported only when one is asked for."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from regard._cli import results
from regard._cli.output import writable
from regard._workloads import Comparison, Measurement

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")
_COLOURS = {"chosen": "#1f6fb2", "also fits": "#a9b4bf", "failed the check": "#c8372d"}


def prepare(name: str) -> Path:
    """Return the path to draw to, or raise `ValueError` if drawing there would fail."""
    if Path(name).suffix.lower() not in FORMATS:
        raise ValueError(f"--plot is '{name}'; it must end in one of {', '.join(FORMATS)}")
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError:
        raise ValueError("--plot needs matplotlib: pip install 'regard[plot]'") from None
    return writable("--plot", name)


def draw(comparison: Comparison, title: str, subtitle: str) -> Figure:
    """Draw a bar for each backend's speed, the fastest on top."""
    # A bare Figure needs no display, and leaves pyplot's state alone.
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    measured = sorted(comparison.measurements, key=results.rate)
    fastest = results.rate(measured[-1])
    unit, scale = ("TFLOP/s", 1e12) if fastest >= 1e12 else ("GFLOP/s", 1e9)
    roles = [_role(one, comparison) for one in measured]

    figure = Figure(figsize=(9, 1.9 + 0.55 * len(measured)), dpi=150, layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [one.backend for one in measured],
        [results.rate(one) / scale for one in measured],
        color=[_COLOURS[role] for role in roles],
        height=0.65,
    )
    axes.bar_label(bars, [_label(one, comparison) for one in measured], padding=6, fontsize=9)
    axes.set_xlim(0, 1.4 * fastest / scale)  # Room for the longest bar's label.
    axes.set_xlabel(f"{unit} (higher is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    lines = (textwrap.fill(line, 110) for line in subtitle.splitlines())
    axes.set_title("\n".join(lines), fontsize=9, loc="left", parse_math=False)
    figure.suptitle(title, fontweight="bold")
    key = [Patch(color=colour, label=role) for role, colour in _COLOURS.items() if role in roles]
    figure.legend(handles=key, loc="outside lower right", ncols=len(key), frameon=False)
    return figure


def _role(one: Measurement, comparison: Comparison) -> str:
    if not one.passed:
        return "failed the check"
    return "chosen" if one.backend == comparison.selection.backend else "also fits"


def _label(one: Measurement, comparison: Comparison) -> str:
    share = one.operations / comparison.operations
    part = "" if share == 1 else f" for {100 * share:.3g}% of the work"
    return f"{results.speed(one)}, error {one.error:.1e}\n{results.duration(one.seconds)}{part}"
