"""The index arithmetic of the GPU adapters, which is the same on any device."""

import contextlib
import math
import sys

import pytest
import torch
from conformance.draw import Draw
from conformance.harness import RefusedError
from conformance.problems import LAYOUTS, normal

import regard
from regard._adapters import once

each_adapter = pytest.mark.parametrize(
    "adapter", ["flash_attn", "flashinfer", "torch_sdpa"], indirect=True
)
only_flashinfer = pytest.mark.parametrize("adapter", ["flashinfer"], indirect=True)


def served(backend, problems):
    """Checks each problem that the backend does not refuse, and counts them."""
    count = 0
    for problem in problems:
        with contextlib.suppress(RefusedError):
            backend.check(problem)
            count += 1
    return count


@each_adapter
def test_drawn_cases(adapter, request):
    backend, _ = adapter
    draws = request.config.getoption("draws") or 25
    assert served(backend, (Draw(backend, seed).problem() for seed in range(draws))) > draws / 2


@pytest.mark.slow
@pytest.mark.parametrize("adapter", ["flex_attention"], indirect=True)
def test_drawn_cases_on_flex_attention(adapter, request):
    test_drawn_cases(adapter, request)


@each_adapter
def test_keys_behind_the_window_are_never_loaded(adapter):
    sequences = normal("cpu", [40, 1], [100, 70])
    for array in (sequences.k, sequences.v):
        array[:48] = array[100:148] = math.nan
    problems = (sequences.arranged(layout, causal=True, window=(12, 0)) for layout in LAYOUTS)
    assert served(adapter[0], problems) >= 3


@each_adapter
def test_more_queries_than_keys_and_any_scale(adapter):
    sequences = normal("cpu", [30, 9], [4, 9])
    masks = [{"causal": True}, {"window": (2, -1)}, {"window": (-1, 14)}]
    problems = (
        sequences.arranged(scale=scale, **mask) for scale in (0.1, 0.0, -0.1) for mask in masks
    )
    assert served(adapter[0], problems) >= 3


@each_adapter
@pytest.mark.parametrize("layout", LAYOUTS)
def test_bad_indices_stay_in_bounds(adapter, layout):
    backend, module = adapter
    problem = normal("cpu", [20, 3, 9], [5, 40, 17]).arranged(layout, index_dtype=torch.int64)
    if backend.missing(problem, problem.new_out()):
        return
    bounds = {"causal": True, "scale": 1.0, "max_seqlen_q": 16, "max_seqlen_k": 16}
    for name, sound in problem.options.items():
        for place, value in [(0, 2**63 - 1), (1, -(2**63)), (1, 31), (-1, 2**32 + 5)]:
            spoilt = sound.clone()
            spoilt[place] = value
            options = problem.options | bounds | {name: spoilt}
            assert module.plan(*problem.arrays, **options)(*problem.arrays).shape == problem.q.shape


@only_flashinfer
@pytest.mark.parametrize("layout", ["ragged", "dense", "paged"])
def test_flashinfer_splits_the_keys_of_a_decoding_step(adapter, layout):
    backend, _ = adapter
    sequences = normal("cpu", [1, 1, 1], [1100, 0, 5], heads=4, kv_heads=1)
    backend.check(sequences.arranged(layout, causal=True, max_seqlen_q=1))
    assert [schedule.requests > 3 for _, schedule in once._built] == [True]


@only_flashinfer
def test_flashinfer_declines_an_encoders_window(adapter):
    problem = normal("cpu", [9]).arranged(window=(2, 2))
    with pytest.raises(regard.Unsupported, match=r"window is \(2, 2\); it has only causal"):
        regard.attention(*problem.arrays, backend=adapter[0].name, **problem.options)


def test_flashinfer_of_another_series_is_declined(imported):
    sys.modules["flashinfer"].__version__ = "0.6.18"
    with pytest.raises(regard.Declined, match=r"FlashInfer is 0\.6\.18.* needs 0\.7\.x"):
        imported("flashinfer")


@pytest.mark.parametrize("fault", ["missing", "too_old"])
def test_without_a_usable_package_flash_attn_calls_pytorch(imported, fault):
    if fault == "missing":
        sys.modules["flash_attn.flash_attn_interface"] = None
    else:
        sys.modules["flash_attn.flash_attn_interface"]._flash_attn_varlen_forward = lambda q: q
    q = torch.zeros(4, 1, 8, dtype=torch.float16)
    run = imported("flash_attn").plan(q, q, q, causal=True, scale=1, max_seqlen_q=4, max_seqlen_k=4)
    with pytest.raises(NotImplementedError, match=r"_flash_attention_forward.* the 'CPU' backend"):
        run(q, q, q)


@pytest.mark.parametrize("adapter", ["torch_sdpa"], indirect=True)
def test_padding_out_of_all_proportion_is_declined(adapter):
    backend, _ = adapter
    problem = normal("cpu", [2] * 300, heads=1, size=8).arranged()
    with pytest.raises(regard.Unsupported, match="600 tokens of q to 300 × 600; give max_seqlen_q"):
        regard.attention(*problem.arrays, backend=backend.name, **problem.options)
    backend.check(problem.with_options(max_seqlen_q=2, max_seqlen_k=2))
