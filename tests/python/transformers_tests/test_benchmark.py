"""bench/models.py, on narrow models and the CPU."""

import runpy
import sys
from pathlib import Path

import pytest

import regard

SCRIPT = str(Path(__file__).parents[3] / "bench" / "models.py")


def run(monkeypatch, *arguments):
    command = [SCRIPT, "--device", "cpu", "--tiny", "--runs", "1", *arguments]
    monkeypatch.setattr(sys, "argv", command)
    monkeypatch.syspath_prepend(Path(SCRIPT).parent)
    runpy.run_path(SCRIPT, run_name="__main__")


def test_it_prints_a_row_for_each_job(monkeypatch, capsys):
    run(monkeypatch)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    expected = [("| BERT", "cpu")] * 2 + [("| Llama", "cpu")] * 3
    assert [(row[0].split(",")[0], row[1]) for row in rows] == expected


@pytest.mark.parametrize("model", ["bert", "llama"])
def test_it_fails_if_attention_sees_padding(model, monkeypatch):
    plan = regard.plan
    monkeypatch.setattr(regard, "plan", lambda q, k, v, causal, **_: plan(q, k, v, causal=causal))
    with pytest.raises(SystemExit, match="differs from sdpa"):
        run(monkeypatch, "--models", model)
