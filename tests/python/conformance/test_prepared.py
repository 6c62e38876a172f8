"""Plans whose schedule is made ahead, and schedules that have gone stale."""

import concurrent.futures
import math

import pytest
import torch

from .compare import assert_same_bits
from .draw import Draw
from .forests import Branch
from .steps import MIXED, SKEWED, latent_requests, paged, requests
from .test_addresses import FAULTS, GARBAGE, sound_problem
from .test_serving_loop import refill
from .test_shared_prefixes import GROUPS, step


@pytest.mark.parametrize("seed", range(1000, 1060))
def test_a_drawn_case(backend, seed):
    backend.check_prepared(Draw(backend, seed).problem())


STEPS = {
    "mixed": MIXED,
    "skewed": SKEWED,
    "one": [(1, 9000)],
    "drafts": [(4, 2000), (3, 3), (2, 700)],
    "prompt": [(700, 2500)],
    "short": [(1, 1 + n % 50) for n in range(1100)],
    "idle": [(0, 0), (0, 9), (1, 0)],
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 2), (3, 1)])
def test_a_step_with_a_loose_bound(backend, name, heads, kv_heads):
    lengths = STEPS[name][: 40 if backend.device == "cpu" else None]
    problem = paged(requests(backend, lengths, heads=heads, kv_heads=kv_heads))
    table = problem.options["block_table"]
    backend.check_prepared(
        problem.with_options(block_table=torch.nn.functional.pad(table, (0, 2000)))
    )


@pytest.mark.parametrize("heads", [16, 128])
def test_a_latent_step(backend, heads):
    backend.check_prepared(paged(latent_requests(backend, [*SKEWED, (2, 900)], heads)))


def test_an_invariant_result_has_the_same_bits(backend):
    problem = paged(requests(backend, MIXED), batch_invariant=True)
    assert_same_bits(backend.check_prepared(problem), backend.run(problem))


@pytest.mark.parametrize("together", [True, False], ids=["one_graph", "prepared_outside"])
@pytest.mark.parametrize("kind", ["decode", "mixed", "latent"])
def test_a_replay_follows_each_preparation(backend, kind, together):
    room = [(60 if kind == "mixed" else 1, 6000)] + [(1, 40)] * 5
    sequences = (latent_requests if kind == "latent" else requests)(backend, room)
    queries, keys = sequences.q_lens[0], sequences.k_lens[0]
    problem = paged(sequences, filler=0.5, max_seqlen_q=queries)
    refill(problem, [(1, 3)] + [(0, 0)] * 5)
    plan, outs, results = backend.plan(problem), [problem.new_out() for _ in range(2)], []

    def work():
        if together:
            plan.prepare()
        results[:] = [plan(*problem.arrays, out=out) for out in outs]

    if not together:
        plan.prepare()
    replay = backend.record(work)
    for lengths in (
        [(1, keys), (1, 0), (1, keys // 2), (1, 1), (1, keys), (1, 7)],
        [(0, 0)] * 6,
        [(0, 0), (1, keys // 3), (queries, keys - 1)] + [(1, 5)] * 3,
    ):
        refill(problem, lengths)
        for out in outs:
            out.fill_(math.nan)
        if not together:
            plan.prepare()
        replay()
        for result in results:
            backend.verify(problem, result)


@pytest.mark.parametrize("kind", ["decode", "mixed"])
def test_a_follower_has_its_own_scale_and_each_schedule_of_its_leader(backend, kind):
    room = requests(backend, [(60 if kind == "mixed" else 1, 6000)] + [(1, 40)] * 5)
    queries, keys = room.q_lens[0], room.k_lens[0]
    problem = paged(room, filler=0.5, max_seqlen_q=queries)
    refill(problem, [(1, 3)] + [(0, 0)] * 5)
    scaled = problem.with_options(scale=0.05)
    leader, follower = backend.prepared(problem), backend.plan(scaled, scaled.new_out())
    follower.follow(leader)
    for lengths in ([(1, keys), (1, 0), (1, 30)] * 2, [(queries, keys - 1)] + [(1, 5)] * 5):
        refill(problem, lengths)
        leader.prepare()
        backend.verify(scaled, backend.run_plan(follower, scaled))
        backend.verify(problem, backend.run_plan(leader, problem))


def test_a_plan_follows_only_a_prepared_plan_of_the_same_step(backend):
    problem = paged(requests(backend, MIXED))
    leader = backend.prepared(problem)
    with pytest.raises(ValueError, match="the plan to follow has not been prepared"):
        backend.plan(problem).follow(backend.plan(problem))
    with pytest.raises(ValueError, match="has been prepared cannot follow"):
        backend.prepared(problem).follow(leader)
    other = problem.with_options(block_table=problem.options["block_table"].clone())
    with pytest.raises(ValueError, match="their block tables differ"):
        backend.plan(other).follow(leader)


def test_one_schedule_serves_two_streams_at_once(backend):
    problem = step(backend, GROUPS, return_lse=False)
    plan, device = backend.prepared(problem), getattr(torch, backend.device)
    layers = [problem.arrays, tuple(-array for array in problem.arrays)]
    alone = [plan(*layer) for layer in layers]
    device.synchronize()

    def repeat(layer):
        with device.stream(device.Stream()):
            outs = [plan(*layer) for _ in range(4)]
            device.synchronize()
        return outs

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for want, outs in zip(alone, pool.map(repeat, layers), strict=True):
            assert_same_bits(outs, [want] * len(outs))
    backend.verify(problem, alone[0])


@pytest.mark.parametrize(("layout", "name"), [fault for fault in FAULTS if fault[1] != "indices"])
def test_validate_names_what_has_changed(backend, layout, name):
    problem = sound_problem(backend, layout, name, torch.int32, 40).with_options(validate=True)
    plan, array = backend.prepared(problem), problem.options[name]
    place = (1, 0) if name == "block_table" else (2 if "starts" in name else 1,)
    before = int(array[place])
    now = int(array[0, 0]) if name == "block_table" else before - 1
    array[place] = now
    if "starts" in name:  # So that the sequence still ends within its row.
        array[place] = now = before + 1
    out = problem.new_out()
    message = rf"{name}\[{', '.join(map(str, place))}\] is {now}, but was {before} .*prepare"
    with pytest.raises(ValueError, match=message):
        plan(*problem.arrays, out=out)
    assert out.isnan().all()
    plan.prepare()
    backend.verify(problem, backend.run_plan(plan, problem))


@pytest.mark.parametrize("extra", ["plain", "sparse"])
def test_a_stale_schedule_does_no_harm(backend, extra):
    branches = [Branch((("all", 500),), 30, 1 + n % 4) for n in range(8)]
    problem = step(backend, branches, extra)
    for cache in (problem.k, problem.v):
        cache.nan_to_num_(0.5)
    plan = backend.prepared(problem)
    for lengths in ([(20, 530)] + [(0, 0)] * 7, [(0, 0)] * 8, [(1, 2)] * 8):
        refill(problem, lengths)
        backend.run_plan(plan, problem)
    plan.prepare()
    backend.verify(problem, backend.run_plan(plan, problem))


def test_a_preparation_that_never_ran_does_no_harm(backend):
    problem = step(backend, GROUPS)
    plan = backend.plan(problem)

    def work():  # The schedule gets memory that this has left.
        torch.randint(-2, 900, (1 << 18,), dtype=torch.int32, device=backend.device)
        plan.prepare()

    replay = backend.record(work)
    backend.run_plan(plan, problem)
    replay()
    backend.verify(problem, backend.run_plan(plan, problem))


@pytest.mark.parametrize("index_dtype", GARBAGE, ids=str)
@pytest.mark.parametrize("name", ["cu_seqlens_q", "seq_lens", "block_table"])
def test_garbage_does_no_harm(backend, name, index_dtype):
    problem = step(backend, GROUPS, "window", index_dtype=index_dtype)
    plan = backend.plan(problem)
    array, sound = problem.options[name], problem.options[name].clone()
    for place, value in zip(
        [1, -1, slice(None), slice(0, None, 2)], GARBAGE[index_dtype], strict=False
    ):
        array.copy_(sound)[place] = value
        if backend.device == "cpu":
            with pytest.raises(ValueError, match=name):
                plan.prepare()
        else:
            plan.prepare()
            backend.run_plan(plan, problem)
    array.copy_(sound)
    plan.prepare()
    backend.verify(problem, backend.run_plan(plan, problem))
