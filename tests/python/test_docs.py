"""The docs hold what the code does."""

import re
import runpy
from pathlib import Path

import pytest

import regard

ROOT = Path(__file__).resolve().parents[2]


def test_the_capability_table_is_current():
    script = runpy.run_path(ROOT / "docs" / "capability_table.py")
    on_disk = script["PAGE"].read_text(encoding="utf-8")
    assert on_disk == script["current_page"](), "run python docs/capability_table.py"


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "cpu on cpu"),
        ("docs/backends.md", "cuda on cuda:sm90"),
        ("docs/plugins.md", ""),
    ],
)
def test_a_pages_examples_run(page, printed, capsys):
    text = (ROOT / page).read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)
    assert examples
    exec("\n".join(examples), {"regard": regard})
    assert capsys.readouterr().out.startswith(printed)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_a_pages_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.S | re.M)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"


def test_the_chart_shows_the_pages_figures():
    script = runpy.run_path(ROOT / "docs" / "chart.py")
    drawn = re.findall(r">([^<>]+)</text>", script["CHART"].read_text(encoding="utf-8"))
    for section in script["SECTIONS"]:
        rows = script["ratios"](section)
        assert rows
        for labels in (rows.keys(), rows.values()):
            assert "|".join(labels) in "|".join(drawn), "run python docs/chart.py"
