"""Draws h100.svg from the file that `bench/run.py --json` wrote for the main rows."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

CHART = Path(__file__).with_name("h100.svg")
PANELS = {
    "Vision and encoders": ("vision", "encoder"),
    "Serving and latent attention": ("prefill", "decode", "mla"),
}
FASTER, SLOWER = "#2a6fb0", "#c8553d"


def ratios(run: dict[str, Any], groups: tuple[str, ...]) -> dict[str, float]:
    """Each row's `× best peer`, for the backend that Regard chooses."""
    found = {
        row["name"]: row["ratios"].get("auto") for row in run["rows"] if row["group"] in groups
    }
    if not found or None in found.values():
        raise ValueError(f"it must compare `auto` with a peer on each row of {', '.join(groups)}")
    return found


def draw(run: dict[str, Any]) -> Figure:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharex=True)
    shown = {title: ratios(run, groups) for title, groups in PANELS.items()}
    every = [ratio for rows in shown.values() for ratio in rows.values()]
    limits = min(*every, 1) - 0.4, max(*every, 1) + 0.4  # With room for the bars' labels.
    for panel, (title, rows) in zip(panels, shown.items(), strict=True):
        gains = [ratio - 1 for ratio in rows.values()]
        colours = [SLOWER if round(ratio, 2) < 1 else FASTER for ratio in rows.values()]
        bars = panel.barh(list(rows), gains, left=1, color=colours)
        panel.bar_label(bars, [f"{ratio:.2f}" for ratio in rows.values()], padding=2)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=title, xlim=limits, ylim=(len(rows) - 0.4, -0.6))
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Speed inside a layer, over the best peer's ({run['setting'].split(',')[0]})")
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN.json")
    parser.add_argument("-o", "--output", type=Path, default=CHART, metavar="FILE.svg")
    arguments = parser.parse_args(argv)
    try:
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": "regard", "font.size": 9}):
            figure = draw(json.loads(arguments.run.read_text(encoding="utf-8")))
            figure.savefig(arguments.output, metadata={"Date": None, "Creator": None})
    except (KeyError, TypeError):
        parser.error(f"{arguments.run} is not a run of bench/run.py beside its peers")
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.run}: {error}")


if __name__ == "__main__":
    main()
