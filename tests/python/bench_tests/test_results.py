"""Ranking, tables, the JSON file and the chart, on set times."""

import re
import runpy

import pytest

import tables
from bench_tests.support import ROOT
from harness import record
from harness.results import Duel, Outcome, Standing

REFUSED = Outcome("refused", "no way")


def timed(microseconds):
    return Outcome("right", "a plan", 1e-3, microseconds) if microseconds else REFUSED


def standing(name="row", group="decode", paged=False, own=10, **peers):
    times = {peer: timed(time) for peer, time in peers.items()}
    return Standing(name, group, paged, 5, times, {"auto": timed(own), "cuda": timed(40)})


def duel(ratios, microseconds=1000):
    return Duel("row", "decode", "hopper", timed(microseconds), timed(microseconds), ratios)


def saved(tmp_path, results):
    assert list(record.kept(results, "a card, a build", tmp_path / "run.json")) == results
    return str(tmp_path / "run.json")


@pytest.mark.parametrize(
    ("paged", "times", "best", "ratio"),
    [
        (False, {"cudnn": 8, "fa3": 20}, "cudnn", 0.8),
        (True, {"cudnn": 8, "fa3": 20, "flashmla": 15}, "flashmla", 1.5),
        (True, {"fa2": 9, "cudnn": 8, "fa3": None}, "cudnn", 0.8),
        (True, {"fa3": None}, None, None),
    ],
)
def test_on_a_paged_row_unpaged_peers_are_a_last_resort(paged, times, best, ratio):
    row = standing(paged=paged, **times)
    assert (row.best_peer, row.ratio("auto")) == (best, ratio)


@pytest.mark.parametrize(
    ("one", "slower", "unsure"),
    [
        (duel([1.01] * 10), False, False),
        (duel([1.03] * 10), True, False),
        (duel([1.0] * 9 + [5.0]), False, False),
        (duel([0.93, 1.13] * 5), False, True),
        (duel([1.03] * 10, microseconds=20), False, True),
    ],
)
def test_a_row_is_slower_only_beyond_its_noise(one, slower, unsure):
    assert (one.is_slower, one.is_unsure) == (slower, unsure)


@pytest.fixture
def run_file(tmp_path):
    results = [
        standing("a", "vision", fa2=80, fa3=40),
        standing("b", "decode", fa2=None, fa3=9),
        standing("c", "decode", fa2=20, fa3=10),
        standing("d", "masks", own=None, fa2=None, fa3=30),
    ]
    return saved(tmp_path, results)


def test_the_tables_keep_a_refused_row_and_sum_up_by_group(run_file, capsys):
    tables.main([run_file, "--markdown", "--backends", "auto"])
    lines = capsys.readouterr().out.splitlines()
    for line in [
        "| Workload | Floor | FA2 | FA3 | Regard | × best peer |",
        "| b | 5.0 | – | 9.0 | 10.0 | 0.90 |",
        "| d | 5.0 | – | 30.0 | refused | – |",
        "| decode | 2 | 0 | 2 | 0.95 | 1 | 0.90 |",
        "| all | 4 | 1 | 3 | 1.53 | 1 | 0.90 |",
        "- d, Regard, refused: no way",
    ]:
        assert line in lines


def test_a_part_of_a_run_is_ranked_anew(run_file, capsys):
    tables.main([run_file, "--backends", "cuda", "--peers", "fa2", "--only", "a", "c"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["a", "5.0", "80.0", "40.0", "2.00"] in lines
    assert ["all", "2", "0", "2", "1.00", "1", "0.50"] in lines


def test_two_builds_have_their_verdicts(tmp_path, capsys):
    lost = Duel("gone", "decode", "hopper", REFUSED, Outcome("right"))
    tables.main([saved(tmp_path, [duel([1.1] * 10), lost]), "--markdown"])
    text = capsys.readouterr().out
    assert "| 1.100 | 0.001 | 10 | SLOWER |" in text
    assert "| gone | hopper | – | refused | – | – | 0 | LOST |" in text


def test_bad_arguments_for_the_tables(run_file, capsys):
    for arguments, words in [
        ([run_file, "--peers", "flex"], "--peers has 'flex'; the run has fa2, fa3"),
        ([run_file, "--only", "e"], "workload is 'e'"),
        ([__file__], "is not a file that --json wrote"),
    ]:
        with pytest.raises(SystemExit):
            tables.main(arguments)
        assert words in capsys.readouterr().err


def test_the_chart_is_drawn_from_a_run(run_file, tmp_path, capsys):
    draw, chart = runpy.run_path(ROOT / "docs" / "chart.py")["main"], tmp_path / "chart.svg"
    draw([run_file, "-o", str(chart)])
    drawn = re.findall(r">([^<>]+)</text>", chart.read_text(encoding="utf-8"))
    assert {"a", "4.00", "b", "0.90", "c", "1.00"} <= set(drawn)
    assert "d" not in drawn
    with pytest.raises(SystemExit):
        draw([saved(tmp_path, [standing(fa3=9)]), "-o", str(chart)])
    assert "on each row of vision, encoder" in capsys.readouterr().err
