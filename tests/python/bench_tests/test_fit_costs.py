"""bench/fit_costs.py, on timings that the chooser's own model made up."""

import dataclasses
import itertools
import json
import random

import numpy as np
import pytest

from costs import fitting, timings
from harness.case import UnfilledCase
from regard._core import tiles

BACKEND = "cuda"
COMMON = [0.3, 2000, 900, 1500, 0.8, 0.2, 3000]
COSTS = {tile["name"]: list(tile["costs"]) for tile in tiles.variants(BACKEND)}


def made_up(row):
    known = timings.candidates(BACKEND, UnfilledCase(row), 132)
    times = {}
    for label in timings.worth_timing(BACKEND, known, random.Random(0)):
        name, cutting = timings.parse(label)
        own = COSTS[timings.tile_of(label)]
        times[label] = known.estimate(known.names.index(name), own, COMMON, cutting) / 1e3
    return {
        "backend": BACKEND,
        "multiprocessors": 132,
        "row": dataclasses.asdict(row),
        "microseconds": times,
    }


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    file = tmp_path_factory.mktemp("costs") / "times.json"
    rows = itertools.islice(timings.drawn(1000), 300)
    file.write_text("\n".join(json.dumps(made_up(row)) for row in rows), encoding="utf-8")
    return fitting.load([file])[BACKEND]


def test_the_fit_finds_the_times_again(samples):
    own, common = fitting.fit(BACKEND, samples)
    logs = np.log(np.concatenate([*own.values(), common]))
    assert np.median(np.abs(fitting.Model(BACKEND, samples).errors(logs))) < 0.02


def test_a_tile_that_never_ran_is_named_and_kept(samples, capsys):
    own, _ = fitting.fit(BACKEND, samples[:1])
    assert "no row ran on the tile wide-1024-16x16" in capsys.readouterr().out
    assert own["wide-1024-16x16"] == COSTS["wide-1024-16x16"]


def test_named_tiles_are_fitted_and_the_rest_is_held(samples):
    tile = timings.tile_of(next(iter(samples[0].microseconds)))
    slower = [
        dataclasses.replace(
            sample,
            microseconds={
                name: time * (1.3 if timings.tile_of(name) == tile else 1)
                for name, time in sample.microseconds.items()
            },
        )
        for sample in samples
    ]
    own, common = fitting.fit(BACKEND, slower, [tile])
    assert [name for name in own if own[name] != COSTS[name]] == [tile]
    assert common == list(tiles.costs(BACKEND))


def test_rows_with_each_option_are_drawn_and_judged(samples, capsys):
    rows = list(itertools.islice(timings.drawn(1000), 300))
    assert min(sum(row.alibi for row in rows), sum(bool(row.softcap) for row in rows)) > 10
    fitting.judge(BACKEND, samples)
    assert f"{BACKEND} all: " in capsys.readouterr().out


def test_rows_can_be_drawn_for_one_tile():
    rows = timings.contested(timings.drawn(1000), ["wide-1024-16x16"])
    assert all(row.head_size > 256 for row in itertools.islice(rows, 2))


def test_the_time_runs_out_though_no_row_is_contested():
    rows = timings.for_seconds(timings.drawn(1000), 0.2)
    assert list(timings.contested(rows, ["no-such-tile"])) == []


@pytest.mark.parametrize("cutting", [None, (12, False), (3, True)])
def test_a_label_names_a_candidate_and_its_cutting(cutting):
    label = timings.label("wide-576-16x16+split", cutting)
    assert timings.parse(label) == ("wide-576-16x16+split", cutting)
    assert timings.tile_of(label) == "wide-576-16x16"


def test_timings_from_before_a_tile_was_added_still_load(tmp_path):
    record = made_up(next(timings.drawn(1000)))
    file = tmp_path / "times.json"
    file.write_text(json.dumps(record), encoding="utf-8")
    newest, *others = fitting.load([file])[BACKEND][0].microseconds
    del record["microseconds"][newest]
    file.write_text(json.dumps(record), encoding="utf-8")
    assert list(fitting.load([file])[BACKEND][0].microseconds) == others


def test_enlarged_rows_are_large_and_none_is_huge():
    dice = random.Random(0)
    operations = [
        4 * sum(count * q * k for count, q, k in large.seqs) * row.heads * row.head_size
        for row in itertools.islice(timings.drawn(1000), 600)
        if (large := timings.enlarged(row, dice)) is not row
    ]
    assert 2 < max(operations) / timings.MOST_OPERATIONS <= 8


def test_the_header_is_written_as_it_is_kept(tmp_path, monkeypatch):
    kept = (fitting.SOURCE / BACKEND / "costs.hpp").read_text(encoding="utf-8")
    (tmp_path / BACKEND).mkdir()
    monkeypatch.setattr(fitting, "SOURCE", tmp_path)
    fitting.write_header(BACKEND, COSTS, tiles.costs(BACKEND))
    assert (tmp_path / BACKEND / "costs.hpp").read_text(encoding="utf-8") == kept
