"""Serving steps one after another: replayed, side by side, and in changing company."""

import concurrent.futures
import itertools

import pytest
import torch

import regard

from .compare import assert_same_bits
from .problems import normal
from .steps import MIXED, SKEWED, latent_requests, paged, requests
from .test_isolation import among, packed_rows
from .test_plans import recorded


def refill(problem, lengths):
    """Gives the problem's index arrays other requests, on other blocks, in place."""
    options = problem.options
    q_lens, k_lens = zip(*lengths, strict=True)
    options["cu_seqlens_q"].copy_(torch.tensor([0, *itertools.accumulate(q_lens)]))
    options["seq_lens"].copy_(torch.tensor(k_lens))
    options["block_table"].random_(len(problem.k))
    if "indices" in options:
        limits = torch.tensor(k_lens).repeat_interleave(torch.tensor(q_lens))[:, None]
        picks = torch.randperm(options["indices"].shape[1] + max(k_lens))
        picks = picks[: options["indices"].shape[1]].expand(len(limits), -1)
        options["indices"].fill_(-1)[: len(limits)] = picks.masked_fill(picks >= limits, -1)


@pytest.mark.parametrize("kind", ["decode", "mixed", "mixed sinks e4m3", "latent", "latent sparse"])
def test_a_replay_follows_new_requests_and_block_tables(backend, kind):
    """The capture sees one short request. Later ones need their keys split, and then do not."""
    kind, *extras = kind.split()
    room = [(60 if kind == "mixed" else 1, 6000)] + [(1, 40)] * 5
    sequences = (latent_requests if kind == "latent" else requests)(backend, room)
    queries, keys = sequences.q_lens[0], sequences.k_lens[0]
    problem = paged(sequences, *extras, filler=0.5, max_seqlen_q=queries)
    idle = [(0, 0)]
    refill(problem, [(1, 3)] + idle * 5)
    replay = recorded(backend, problem)
    for lengths in (
        [(1, keys), (1, 0), (1, keys // 2), (1, 1), (1, keys), (1, 7)],
        idle * 2 + [(1, keys // 3), (queries, keys - 1)] + idle * 2,
        idle * 6,
        [(queries, queries)] + [(1, 5)] * 5,
    ):
        refill(problem, lengths)
        backend.verify(problem, replay())


@pytest.mark.parametrize("captured", [False, True], ids=["called", "replayed"])
@pytest.mark.parametrize("lengths", [MIXED, SKEWED], ids=["mixed", "skewed"])
def test_two_threads_run_one_plan_with_no_workspace_given(backend, lengths, captured):
    first = paged(requests(backend, lengths), return_lse=False)
    plan, device = backend.plan(first), getattr(torch, backend.device)
    layers = [first.arrays, tuple(-array for array in first.arrays)]
    alone = [plan(*layer) for layer in layers]
    outs = [[first.new_out() for _ in range(8)] for _ in layers]

    def work_of(layer, outs):
        def work():
            for out in outs:
                plan(*layer, out=out)

        return backend.record(work) if captured else work

    def on_a_new_stream(work):
        with device.stream(device.Stream()):
            work()

    works = list(map(work_of, layers, outs))
    device.synchronize()
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(on_a_new_stream, works))
    device.synchronize()
    backend.verify(first, alone[0])
    for want, got in zip(alone, outs, strict=True):
        assert_same_bits(got, [want] * len(got))


@pytest.mark.parametrize("lengths", [[(1, 3000)], [(1, 600)] * 8], ids=["one", "eight"])
def test_a_step_sees_all_that_was_queued_before_it(backend, lengths):
    """A kernel may start before the one that writes its cache has ended."""
    problem = paged(requests(backend, lengths), return_lse=False)
    plan, device = backend.plan(problem), getattr(torch, backend.device)
    q, k, v = problem.arrays
    seq_lens, table = problem.options["seq_lens"], problem.options["block_table"]
    whole, slots = seq_lens.clone(), table[:, 0] * k.shape[1]
    news = 9 * torch.randn(5, 2, len(slots), *k.shape[2:], device=k.device).to(k.dtype)

    def steps(outs, wait):
        for step, (out, (new_k, new_v)) in enumerate(zip(outs, news, strict=True)):
            seq_lens.copy_(whole // (step + 1))
            regard.write_kv(new_k, new_v, k, v, slots)
            wait()
            plan(q, k, v, out=out)

    apart, together = ([problem.new_out() for _ in news] for _ in range(2))
    steps(apart, device.synchronize)
    backend.record(lambda: steps(together, lambda: None))()
    assert_same_bits(together, apart)
    assert not torch.equal(apart[0], apart[-1])


def test_a_workspace_may_hold_what_any_other_step_left(backend):
    problems = [paged(requests(backend, lengths), "sinks") for lengths in (SKEWED, MIXED)]
    plans = [backend.plan(problem) for problem in problems]
    size = max(plan.workspace_bytes for plan in plans)
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=backend.device)
    for problem, plan in 2 * list(zip(problems, plans, strict=True)):
        backend.verify(problem, plan(*problem.arrays, workspace=workspace))


def same_bits_in_each_crowd(backend, subject, crowds, extras, indices=None):
    """Every other crowd states its longest lengths, as some engines do."""

    def run(sequences, start, **options):
        rows = slice(start, start + subject.q_lens[0])
        problem = paged(sequences, *extras, batch_invariant=True, **options)
        if indices is not None:
            problem.options["indices"][rows] = indices
        result = backend.check(problem) if sequences is subject else backend.run(problem)
        return packed_rows(result, problem, rows)

    want = run(subject, 0)
    for others, bounded in zip(crowds, itertools.cycle([True, False])):
        place = len(others.q_lens) // 2
        crowd = among(subject, others, place)
        bounds = {"max_seqlen_q": max(crowd.q_lens), "max_seqlen_k": max(crowd.k_lens)}
        assert_same_bits(run(crowd, sum(others.q_lens[:place]), **bounds if bounded else {}), want)


@pytest.mark.parametrize(("size", "extras"), [(128, "plain"), (64, "sinks alibi e4m3")])
@pytest.mark.parametrize(
    "lengths", [(1, 4097), (4, 2500), (40, 40), (300, 3000)], ids=lambda pair: f"{pair[0]}_queries"
)
def test_batch_invariant_in_mixed_batches(backend, lengths, size, extras):
    crowds = [SKEWED, MIXED, [(1500, 1500), (1, 9)], [(1, 100)] * 40]
    subject, *crowds = (requests(backend, each, size=size) for each in ([lengths], *crowds))
    same_bits_in_each_crowd(backend, subject, crowds, extras.split())


@pytest.mark.parametrize("extra", ["plain", "sparse"])
def test_batch_invariant_latent_decode(backend, extra):
    crowds = [[(1, 7000), (1, 5)], [(2, 100)] * 20]
    subject, *crowds = (latent_requests(backend, each) for each in ([(1, 4097)], *crowds))
    indices = paged(subject, extra).options.get("indices")
    same_bits_in_each_crowd(backend, subject, crowds, [extra], indices)


def test_batch_invariant_however_wide_the_indices_are_padded(backend):
    sequences = normal(backend.device, [1], [4096], heads=4, kv_heads=1, size=64)
    indices = torch.randperm(4096, device=backend.device)[None, :1000].int()
    problem = paged(sequences, batch_invariant=True, indices=indices)
    padded = torch.nn.functional.pad(indices, (0, 2000), value=-1)
    assert_same_bits(backend.run(problem.with_options(indices=padded)), backend.check(problem))
