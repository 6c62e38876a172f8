"""The rows, their cases, and their agreement with what `regard bench` makes of them."""

import collections
import dataclasses
import hashlib
import json

import pytest
import torch

import regard
from bench_tests.support import KINDS, STEP, small_row
from harness import own, rows, work
from harness.case import Case
from regard import _core
from regard._workloads import named_workloads


def test_the_sets_have_their_rows():
    assert [len(rows.named(name)) for name in ("main", "wider")] == [27, 36]
    picked = rows.named("vit-base", "mla", "mla-prefill")
    assert [row.group for row in picked] == ["vision", "mla", "mla", "mla"]


def test_every_row_describes_a_call():
    for row in [*named_workloads().values(), *rows.sweep(1), *rows.sweep(2)]:
        assert _core.check_workload(row) is None


def test_a_seed_keeps_its_rows():
    fields = "name", "type", "heads", "kv_heads", "head_size", "seqs", "value_size", "window"
    fields += "block_size", "mla", "dtype", "fp8", "softcap", "mask"
    text = json.dumps([[getattr(row, field) for field in fields] for row in rows.sweep(1)])
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "98b0ce4c86e0d4b5"
    assert rows.sweep(2) != rows.sweep(1)
    groups = collections.Counter(row.group for row in rows.sweep(2))
    assert (groups["decode"], groups["latent"], groups.total()) == (30, 15, 150)


@pytest.mark.parametrize("kind", KINDS)
def test_the_command_makes_the_same_call(kind, monkeypatch):
    """A backend that records its arguments sees the same from either side."""
    row, seen = small_row(**KINDS[kind]), []

    def form(value):
        return (value.shape, value.stride(), value.dtype) if torch.is_tensor(value) else value

    class Recorder(regard.Backend):
        name, arrays, capabilities = "recorder", "torch", regard.backends()["reference"]

        def plan(self, *arrays, **options):
            given = dict(zip("qkv", arrays, strict=True)) | options
            seen.append({name: form(value) for name, value in given.items()})
            return lambda *_: regard.attention(*arrays, **options, backend="cpu")

    regard.register_backend(Recorder())
    monkeypatch.setenv("REGARD_BACKEND", "recorder")
    try:
        case = Case(row, "cpu")
        own.regard_call(case)
        found = _core.measure(row, row.dtype, "cpu", 1)
    finally:
        regard.unregister_backend("recorder")
    assert seen[0] == seen[-1]
    assert found.measurements[0].passed
    # Each side draws its own tree.
    assert found.operations == pytest.approx(work.operations(case), rel=0.1 * (kind == "tree"))


@pytest.mark.parametrize(
    ("fields", "bound"),
    [
        ({}, 32768),
        ({"seqs": [[1, 16, 40]]}, 32768),
        ({"seqs": [[1, 17, 41]]}, 48),
        ({"context": 100}, 96),
        ({"context": 0}, 40),
    ],
)
def test_a_decoding_step_has_an_engines_bounds(fields, bound):
    _, options = own.arguments(Case(small_row(**STEP | fields), "cpu"))
    assert (options["max_seqlen_k"], 8 * options["block_table"].shape[1]) == (bound, bound)


def test_a_group_shares_the_blocks_of_its_prefix_and_no_others():
    row = small_row(**STEP | {"seqs": [[4, 1, 30]], "shared_prefix": [2, 20], "context": 0})
    table = Case(row, "cpu").block_table
    assert torch.equal(table[:2, :2], table[2:, :2])
    assert table.unique().tolist() == list(range(4 * 4 - 2 * 2))


def test_a_seed_decides_a_cases_values():
    first, again, other = (Case(small_row(**KINDS["tree"]), "cpu", seed) for seed in (0, 0, 1))
    for name in ("q", "k", "v", "block_table", "mask"):
        assert torch.equal(getattr(first, name), getattr(again, name))
        assert not torch.equal(getattr(first, name), getattr(other, name))


def test_the_floor_counts_useful_work_only():
    def moved(**fields):
        return work.bytes_moved(Case(small_row(**STEP | {"seqs": [[3, 1, 40]]} | fields), "cpu"))

    queries, key = 3 * 4 * 64 * 2, 2 * 64 * 2
    assert moved() == queries + 120 * key
    assert moved(fp8=True) == queries + 60 * key
    assert moved(window=[9, 0]) == moved(top_k=10) == queries + 30 * key
    assert moved(shared_prefix=[1, 32]) == queries + (40 + 8 + 8) * key

    long = Case(small_row(seqs=[[1, 4096, 4096]]), "cpu")
    assert work.floor(long) == pytest.approx(4 * 4096**2 * 4 * 32 / 800e6)
    sparse = Case(dataclasses.replace(long.row, mask="blocks"), "cpu")
    assert work.floor(sparse) == pytest.approx(work.floor(long) / 4)
