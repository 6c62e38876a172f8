"""Prepared steps whose sequences begin with the same blocks."""

import math

import pytest
import torch

from .compare import assert_matches, assert_same_bits
from .forests import Branch, lengths, planted, random_forest, spare_block
from .problems import normal
from .steps import EXTRAS, LATENT_SIZE

SYSTEM, OTHER = ("system", 400), ("other", 650)

# Two groups in turn, one with a deeper level, beside a loner, an idle place and a prompt.
GROUPS = [
    Branch((OTHER,), 3, 2), Branch((SYSTEM, ("a", 600))), Branch(own=500), Branch((SYSTEM,), 1),
    Branch((OTHER,), 200, 4), Branch((SYSTEM, ("a", 600)), 70, 3), Branch((SYSTEM,), 0, 0),
    Branch((SYSTEM,), 150, 100), Branch((OTHER,), 17), Branch((SYSTEM, ("a", 600)), 9),
    Branch((SYSTEM,), 33),
]  # fmt: skip


def step(backend, branches, *extras, heads=4, kv_heads=2, size=64, **arguments):
    if backend.name == "reference":
        heads, kv_heads = 2, 1
    pairs = zip(*lengths(branches), strict=True)
    sequences = normal(backend.device, *pairs, heads=heads, kv_heads=kv_heads, size=size)
    return planted(sequences, branches, *extras, **arguments)


@pytest.mark.parametrize("seed", range(24))
def test_a_random_forest(backend, seed):
    heads, kv_heads, size = [(4, 2, 64), (2, 2, 128), (7, 1, 64), (4, 1, 96)][seed % 4]
    problem = step(
        backend,
        random_forest(seed),
        ["plain", "window", "sinks"][seed % 3],
        heads=heads,
        kv_heads=kv_heads,
        size=size,
        block_size=[16, 1, 48, 128, 7][seed % 5],
        index_dtype=torch.int64 if seed % 7 == 0 else torch.int32,
    )
    first = backend.check_prepared(problem)
    assert_same_bits(backend.run_plan(backend.prepared(problem), problem), first)


@pytest.mark.parametrize("extra", EXTRAS)
def test_each_option(backend, extra):
    backend.check_prepared(step(backend, GROUPS, extra))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("layout", ["paged", "paged_dense"])
def test_each_layout_of_the_queries(backend, layout, dtype):
    few = [branch for branch in GROUPS if branch.queries < 8]
    backend.check_prepared(step(backend, few, layout=layout, dtype=dtype, spare=2))


@pytest.mark.parametrize("extra", ["plain", "e5m2"])
def test_a_latent_cache(backend, extra):
    branches = [Branch((SYSTEM,), 5 + 20 * n, 1 + n % 2) for n in range(5)]
    backend.check_prepared(step(backend, branches, extra, kv_heads=1, size=LATENT_SIZE))


@pytest.mark.parametrize("causal", [False, True])
def test_sequences_that_share_every_block(backend, causal):
    """Beams over one encoder output do. Under a causal mask the last keys are not seen by all."""
    branches = [Branch((("all", 512),), 0, 1 + n % 3) for n in range(6)]
    backend.check_prepared(step(backend, branches, causal=causal))


def test_a_block_in_common_is_no_prefix(backend):
    """Each row differs from the first in one early entry, though all its later ones agree."""
    problem = step(backend, [Branch((("all", 1024),))] * 9, filler=0.5)
    table = problem.options["block_table"]
    for row, column in enumerate([0, 3, 7, 8, 30, 62, 63], 1):
        table[row, column] = table[row, 64]
    backend.check_prepared(problem)


@pytest.mark.parametrize("left", [200, 500, 1100])
def test_a_block_behind_one_window_and_inside_another_stays_apart(backend, left):
    """The first sequence sees NaN, which the others must not."""
    branches = [Branch((("all", 1200),), own, 1 + own % 3) for own in [3, *range(60, 76)]]
    problem = step(backend, branches, window=(left, 0), filler=0.5)
    want = backend.expected(problem)
    table = problem.options["block_table"]
    problem.v[table[0, (1202 - left) // 16]] = math.nan
    got = backend.run_plan(backend.prepared(problem), problem)
    assert got[0][0].isnan().any()
    others = [None if array is None else array[1:] for array in got]
    assert_matches(others, [array[1:] for array in want])


def test_entries_behind_a_window_may_hold_anything(backend):
    branches = [Branch((("all", 1200),), 20 + 5 * n) for n in range(8)]
    problem = step(backend, branches, window=(600, 0))
    want = backend.expected(problem)
    problem.options["block_table"][:, : 610 // 16] = spare_block(problem)
    assert_matches(backend.run_plan(backend.prepared(problem), problem), want)


def test_an_invariant_result_does_not_depend_on_sharing(backend):
    shared = step(backend, GROUPS, batch_invariant=True)
    assert_same_bits(backend.check_prepared(shared), backend.run(shared))


def test_a_replay_follows_groups_that_change(backend):
    problem = step(backend, [Branch(own=700)] * 10, filler=0.5)
    table, whole = problem.options["block_table"], problem.options["block_table"].clone()
    plan, out, results = backend.plan(problem), problem.new_out(), []

    def work():
        plan.prepare()
        results.append(plan(*problem.arrays, out=out))

    replay = backend.record(work)
    for groups, columns in [(1, 40), (10, 0), (3, 30), (2, 43), (1, 9)]:
        table.copy_(whole)
        table[:, :columns] = whole[torch.arange(10) % groups, :columns]
        out.fill_(math.nan)
        replay()
        backend.verify(problem, results[-1])


def test_many_sequences(backend):
    count = 40 if backend.device == "cpu" else 1500
    branches = [Branch((("all", 128), (n % 3, 144)), 1 + n % 20) for n in range(count)]
    problem = step(backend, branches, heads=2, kv_heads=1)
    backend.check_prepared(problem)
