"""bench/hosts.py, on narrow models and the CPU."""

import runpy
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "bench" / "hosts.py"


def test_it_prints_a_row_for_each_job(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), "--device", "cpu", "--tiny", "--runs", "1"])
    monkeypatch.syspath_prepend(SCRIPT.parent)
    runpy.run_path(str(SCRIPT), run_name="__main__")
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[1] for row in rows] == ["cpu"] * 5
