"""Plans that are reused, captured in graphs and shared between streams."""

import concurrent.futures
import math

import pytest
import torch

import regard

from .compare import assert_rows, assert_same_bits
from .limits import FIXED_STRIDES
from .problems import normal, ramp


def recorded(backend, problem):
    """A function that repeats one planned run over poisoned outputs, and returns them."""
    plan, out, results = backend.plan(problem), problem.new_out(), []
    replay = backend.record(lambda: results.append(plan(*problem.arrays, out=out)))

    def again():
        for result in results[-1:]:
            for array in result if isinstance(result, tuple) else [result]:
                array.fill_(math.nan)
        replay()
        return results[-1] if isinstance(results[-1], tuple) else (out, None)

    return again


@pytest.mark.parametrize("layout", ["dense", "paged"])
def test_a_replay_reads_the_key_length_afresh(backend, layout):
    problem = ramp(backend.device, [1], [1024]).arranged(layout, causal=True)
    lengths = torch.tensor([16], dtype=torch.int32, device=backend.device)
    replay = recorded(backend, problem.with_options(seq_lens=lengths))
    assert_rows(replay()[0], [7.5])
    lengths.fill_(1000)
    assert_rows(replay()[0], [499.5])


@pytest.mark.parametrize("tokens", [200, 1200, 8000])
def test_a_replay_reads_the_offsets_afresh(backend, tokens):
    ([tokens], _) = backend.fit([tokens], heads=1, size=72)
    problem = normal(backend.device, [tokens // 4] * 4, heads=1, size=72).arranged(
        filler=0, spare=4
    )
    replay = recorded(backend, problem)
    backend.verify(problem, replay())
    for eighths in ([0, 1, 1, 6, 8], [0, 0, 0, 0, 5], [0, 0, 0, 0, 0], [0, 2, 4, 6, 8]):
        problem.options["cu_seqlens_q"].copy_(torch.tensor(eighths) * tokens // 8)
        backend.verify(problem, replay())


def test_a_replay_reads_the_padding_afresh(backend):
    ([tokens, *_], _) = backend.fit([300] * 3, heads=2, size=64)
    problem = normal(backend.device, [tokens] * 3).arranged("dense")
    starts = torch.zeros(3, dtype=torch.int32, device=backend.device)
    lengths = torch.ones_like(starts)
    problem = problem.with_options(
        seq_starts=starts, seq_starts_q=starts, seq_lens=lengths, seq_lens_q=lengths
    )
    replay = recorded(backend, problem)
    backend.verify(problem, replay())
    starts.copy_(torch.tensor([0, tokens // 2, 3]))
    lengths.copy_(torch.tensor([tokens, tokens // 3, 0]))
    backend.verify(problem, replay())


@pytest.mark.parametrize("planned", [True, False], ids=["planned", "unplanned"])
def test_work_goes_on_the_stream_that_is_captured(backend, planned):
    problem = ramp(backend.device, [8]).arranged(return_lse=False)
    problem.v.fill_(1)
    out = problem.new_out()
    options = backend.options_for(problem, out)

    def work():
        if planned:
            regard.plan(*problem.arrays, **options)(*problem.arrays, out=out)
        else:
            regard.attention(*problem.arrays, out=out, **options)

    replay = backend.record(work)
    problem.v.fill_(2)
    replay()
    assert_rows(out, [2] * 8)


def test_one_plan_serves_layers_with_other_addresses_and_strides(backend):
    lengths = backend.fit([130, 64, 250], heads=2, size=64)
    plan = backend.plan(normal(backend.device, *lengths).arranged())
    for style in ("contiguous", "fused", "head_major", "spaced", "contiguous"):
        layer = normal(backend.device, *lengths).arranged(style=style)
        if style != "contiguous" and backend.name in FIXED_STRIDES:
            with pytest.raises(ValueError, match="plan with arrays of this layout"):
                plan(*layer.arrays, out=layer.new_out())
            continue
        backend.verify(layer, plan(*layer.arrays, out=layer.new_out()))


def test_runs_in_a_row_see_each_others_results(backend):
    """A kernel that starts before the one ahead of it has finished must wait to read."""
    lengths = backend.fit([700, 90, 400], heads=4, size=64)
    problem = normal(backend.device, *lengths, heads=4).arranged(return_lse=False)
    plan = backend.plan(problem)

    def chain(wait):
        v = problem.v
        for _ in range(6):
            v = plan(problem.q, problem.k, v)
            wait()
        return [v]

    synchronize = getattr(torch, backend.device).synchronize
    assert_same_bits(chain(wait=lambda: None), chain(wait=synchronize))


def test_one_plan_runs_on_two_streams_at_once(backend):
    """On the CPU, two threads stand for the streams."""
    lengths = backend.fit([1500, 40, 700, 300], heads=4, size=64)
    layers = [
        normal(backend.device, *lengths, heads=4).arranged(return_lse=False) for _ in range(2)
    ]
    plan = backend.plan(layers[0])
    alone = [plan(*layer.arrays) for layer in layers]
    device = getattr(torch, backend.device)
    device.synchronize()

    def repeat(layer):
        with device.stream(device.Stream()):
            workspace = torch.empty(plan.workspace_bytes, dtype=torch.uint8, device=backend.device)
            outs = [plan(*layer.arrays, workspace=workspace) for _ in range(8)]
            device.synchronize()
        return outs

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        together = list(pool.map(repeat, layers))
    for layer, want, outs in zip(layers, alone, together, strict=True):
        backend.verify(layer, want)
        assert_same_bits(outs, [want] * len(outs))


@pytest.mark.parametrize(
    ("q_lens", "k_lens"), [([1], [5000]), ([20, 3] * 20, [20, 3] * 20)], ids=["decode", "ragged"]
)
def test_the_workspace_asked_for_is_enough_and_is_needed(backend, q_lens, k_lens):
    problem = normal(backend.device, q_lens, k_lens).arranged()
    plan = backend.plan(problem)
    needed = plan.workspace_bytes
    dirty = torch.full((needed + 2,), 0xA5, dtype=torch.uint8, device=backend.device)
    for _ in range(2):
        backend.verify(problem, plan(*problem.arrays, workspace=dirty[1:-1]))
    assert dirty[[0, -1]].tolist() == [0xA5, 0xA5]
    if needed:
        with pytest.raises(ValueError, match=rf"workspace has {needed - 1} bytes.* {needed}"):
            plan(*problem.arrays, workspace=dirty[: needed - 1])
