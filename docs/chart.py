"""Draws h100.svg from the two main tables of performance.md."""

import re
from pathlib import Path

PAGE = Path(__file__).with_name("performance.md")
CHART = Path(__file__).with_name("h100.svg")
SECTIONS = ("Vision and encoders", "Serving and latent attention")
FASTER, SLOWER = "#2a6fb0", "#c8553d"


def ratios(section):
    """Each workload's `× best peer`, as the page writes it."""
    text = PAGE.read_text(encoding="utf-8").partition(f"## {section}\n")[2].partition("\n## ")[0]
    headings, _, *rows = (line.split(" | ") for line in re.findall(r"^\| (.*) \|$", text, re.M))
    return {row[0]: row[headings.index("× best peer")] for row in rows}


def draw():
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "regard", "font.size": 9})
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained", sharex=True)
    for panel, section in zip(panels, SECTIONS, strict=True):
        rows = ratios(section)
        gains = [float(ratio) - 1 for ratio in rows.values()]
        colours = [SLOWER if gain < 0 else FASTER for gain in gains]
        panel.bar_label(
            panel.barh(list(rows), gains, left=1, color=colours), rows.values(), padding=2
        )
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=section, xlim=(0.5, 3.7), ylim=(len(rows) - 0.4, -0.6))
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(
        "Speed on an H100 over the best of FlashAttention-2 and -3, cuDNN and FlashInfer"
    )
    return figure


if __name__ == "__main__":
    draw().savefig(CHART, metadata={"Date": None, "Creator": None})
