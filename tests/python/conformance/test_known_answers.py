"""Small inputs, with answers worked out by hand, that have tripped attention kernels."""

import contextlib
import itertools
import math

import pytest
import torch

import regard

from .compare import assert_rows
from .harness import RefusedError
from .problems import LAYOUTS, Problem, normal, pair, ramp

each_layout = pytest.mark.parametrize("layout", LAYOUTS)
each_poison = pytest.mark.parametrize("poison", [math.nan, math.inf])


def sigmoid(x):
    return 1 / (1 + math.exp(-x))


def assert_answer(backend, problem, rows):
    out, lse = backend.check(problem)
    assert_rows(out[problem.rows], rows)
    return None if lse is None else lse[problem.rows].flatten().tolist()


@each_layout
@each_poison
def test_unused_slots_stay_out(backend, layout, poison):
    problem = ramp(backend.device, [1], [33]).arranged(
        layout, block_size=128, spare=95, filler=poison
    )
    lse = assert_answer(backend, problem, [16])
    assert lse is None or lse == pytest.approx([math.log(33)], abs=1e-4)


@each_poison
def test_dense_key_padding_stays_out(backend, poison):
    q, k, v = ramp(backend.device, [1], [128]).arranged("dense").arrays
    k[:, 33:] = v[:, 33:] = poison
    lengths = torch.tensor([33], device=backend.device)
    assert_answer(backend, Problem(q, k, v, {"seq_lens": lengths}), [16])


@each_layout
@each_poison
def test_keys_behind_the_window_stay_out(backend, layout, poison):
    sequences = ramp(backend.device, [4], [40])
    sequences.k[:16] = sequences.v[:16] = poison
    problem = sequences.arranged(layout, causal=True, window=(19, 0))
    assert_answer(backend, problem, [26.5, 27.5, 28.5, 29.5])


def test_a_block_behind_the_window_may_have_any_table_entry(backend):
    problem = ramp(backend.device, [4], [40]).arranged("paged", causal=True, window=(19, 0))
    problem.options["block_table"][0, 0] = -1
    assert_answer(backend, problem, [26.5, 27.5, 28.5, 29.5])


@each_layout
def test_the_next_sequence_stays_out(backend, layout):
    sequences = ramp(backend.device, [5, 7])
    sequences.q[5:] = sequences.k[5:] = sequences.v[5:] = math.nan
    problem = sequences.arranged(layout)
    out, _ = backend.run(problem)
    assert_rows(out[problem.rows][:5], [2] * 5)


@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_a_fully_masked_row_is_zero(backend, kind):
    mask = torch.tensor([[1, 1, 1, 0], [0, 0, 0, 1], [0, 0, 0, 0]], device=backend.device)
    mask = mask.bool() if kind == "boolean" else mask.float().log()
    problem = ramp(backend.device, [3], [4]).arranged("dense", mask=mask)
    lse = assert_answer(backend, problem, [1, 3, 0])
    assert lse is None or lse[2] == -math.inf


@each_layout
def test_a_window_that_holds_no_key_gives_zero(backend, layout):
    problem = ramp(backend.device, [5], [2]).arranged(layout, window=(0, 1))
    assert_answer(backend, problem, [0, 0, 0, 0.5, 1])


@each_layout
def test_decode_rows_that_only_pad_a_graph_are_zero(backend, layout):
    problem = ramp(backend.device, [1] * 4, [5, 0, 0, 0]).arranged(layout, causal=True)
    assert_answer(backend, problem, [2, 0, 0, 0])


def test_rows_past_the_last_sequence_are_zero(backend):
    out, _ = backend.check(ramp(backend.device, [5]).arranged(spare=3))
    assert_rows(out, [2, 2, 2, 2, 2, 0, 0, 0])


@each_layout
def test_a_sequence_without_keys_is_zero(backend, layout):
    problem = ramp(backend.device, [2, 2, 2], [3, 0, 5]).arranged(layout)
    assert_answer(backend, problem, [1, 1, 0, 0, 2, 2])


@each_layout
def test_causal_aligns_the_last_query_with_the_last_key(backend, layout):
    assert_answer(backend, ramp(backend.device, [2], [5]).arranged(layout, causal=True), [1.5, 2])
    more_queries = ramp(backend.device, [5], [2])
    more_queries.v += 1
    assert_answer(backend, more_queries.arranged(layout, causal=True), [0, 0, 0, 1, 1.5])


@each_layout
def test_a_sliding_window_of_four_is_three_to_the_left(backend, layout):
    problem = ramp(backend.device, [8]).arranged(layout, causal=True, window=(3, 0))
    assert_answer(backend, problem, [0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5])


def test_softcap_is_applied(backend):
    problem = pair(backend.device, 1, 8).arranged(scale=1, softcap=2)
    assert_answer(backend, problem, [0.8807])


def test_a_sink_with_no_key_in_sight_is_the_whole_sum(backend):
    sinks = torch.tensor([1.5], device=backend.device)
    lse = assert_answer(backend, ramp(backend.device, [1], [0]).arranged(sinks=sinks), [0])
    assert lse is None or lse == pytest.approx([1.5])


def test_a_repeated_index_counts_once(backend):
    indices = torch.tensor([[6, -1, 6, 2, 6]], device=backend.device)
    assert_answer(backend, ramp(backend.device, [1], [8]).arranged(indices=indices), [4])


def test_a_prefix_range_overrides_causal_and_window(backend):
    ranges = torch.tensor([[[1, 4]]], device=backend.device)
    problem = ramp(backend.device, [6]).arranged(causal=True, window=(1, 0), prefix_ranges=ranges)
    assert_answer(backend, problem, [0, 1.5, 2, 2, 3.5, 4.5])


@pytest.mark.parametrize("layout", ["ragged", "paged"])
@pytest.mark.parametrize("kv_dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_scales_are_applied(backend, layout, kv_dtype):
    sequences = pair(backend.device, 1, 4)
    sequences.v *= 2
    problem = sequences.arranged(layout, kv_dtype=kv_dtype, scale=1, k_scale=0.25, v_scale=0.5)
    assert_answer(backend, problem, [0.7311])


@pytest.mark.parametrize("kv_dtype", [torch.float8_e4m3fn, torch.float16], ids=str)
def test_a_sum_over_131072_keys_keeps_its_precision(backend, kv_dtype):
    q = torch.zeros(1, 1, 128, dtype=torch.float16, device=backend.device)
    ones = torch.ones(131072, 1, 128, dtype=kv_dtype, device=backend.device)
    out, _ = backend.run(Problem(q, ones, ones))
    assert_rows(out, [1])


def test_each_call_uses_its_own_scale(backend):
    problem = pair(backend.device, 1, 1).arranged()
    for scale in (1, 3, 1):
        assert_answer(backend, problem.with_options(scale=scale), [sigmoid(scale)])


def test_each_call_uses_its_own_strides_and_dtype(backend):
    sequences = normal(backend.device, [40, 40])
    backend.check(sequences.arranged("dense"))
    backend.check(sequences.arranged("dense", style="fused"))
    backend.check(sequences.arranged("dense", style="fused", dtype=torch.bfloat16))


def test_the_default_scale_comes_from_the_true_head_size(backend):
    assert_answer(backend, pair(backend.device, 8, 1, size=72, channel=71).arranged(), [0.7197])


def test_the_widest_common_head_runs_where_select_says(backend):
    problem = pair(backend.device, 16, 1, size=512, channel=511).arranged(causal=True)
    assert_answer(backend, problem, [0.6698])
    config = regard.Config(head_size=512, dtype="float16", attn_type="decoder")
    plan = regard.plan(*problem.arrays, **problem.options)
    assert plan.backend == regard.select(config, platform=backend.device).backend
    assert_rows(plan(*problem.arrays), [0.6698])


@pytest.mark.parametrize("block_size", [1, 3, 16, 48, 256, 528])
def test_any_block_size(backend, block_size):
    problem = ramp(backend.device, [1], [100]).arranged("paged", block_size=block_size)
    assert_answer(backend, problem, [49.5])
    backend.check(normal(backend.device, [3], [100]).arranged("paged", block_size=block_size))


def mixes(device, size):
    """Problems whose last row is known, over block sizes, cache dtypes, sinks and types."""
    sequences = ramp(device, [5], size=size)
    sequences.v[:] = 1
    for block_size, kv_dtype in itertools.product((16, 48), (torch.bfloat16, torch.float8_e4m3fn)):
        problem = sequences.arranged(
            "paged", dtype=torch.bfloat16, kv_dtype=kv_dtype, block_size=block_size
        )
        for attn_type in ("decoder", "encoder", "encoder_only", "encoder_decoder"):
            typed = problem.with_options(attn_type=attn_type)
            yield typed, 1
            yield typed.with_options(sinks=torch.zeros(1, device=device)), 5 / 6


@pytest.mark.parametrize("size", [64, 72, 512])
def test_each_mix_is_served_or_refused(backend, size):
    for problem, last_row in mixes(backend.device, size):
        with contextlib.suppress(RefusedError):
            assert_rows(backend.run(problem)[0][-1], [last_row])


@pytest.mark.parametrize("size", [64, 72, 512])
def test_the_cpu_has_a_backend_for_each_mix(size):
    for problem, last_row in mixes("cpu", size):
        assert_rows(regard.attention(*problem.arrays, **problem.options)[-1], [last_row])
