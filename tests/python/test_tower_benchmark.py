"""bench/towers.py, on narrow towers and the CPU."""

import runpy
import sys
from pathlib import Path

import pytest

import regard

SCRIPT = str(Path(__file__).parents[2] / "bench" / "towers.py")


def run(monkeypatch):
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--device", "cpu", "--tiny", "--runs", "1"])
    monkeypatch.syspath_prepend(Path(SCRIPT).parent)
    runpy.run_path(SCRIPT, run_name="__main__")


def test_it_prints_a_row_for_each_tower(monkeypatch, capsys):
    run(monkeypatch)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [(row[0], row[2]) for row in rows] == [("| Qwen3-VL", "cpu"), ("| Qwen2.5-VL", "cpu")]


def test_it_fails_if_attention_mixes_the_images(monkeypatch):
    plan = regard.plan
    monkeypatch.setattr(
        regard, "plan", lambda q, k, v, **_: plan(q, k, v, causal=False, cu_seqlens_q=[0, len(q)])
    )
    with pytest.raises(SystemExit, match="differs from sdpa"):
        run(monkeypatch)
