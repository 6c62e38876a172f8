"""Random mixtures of layouts, strides and options."""

import pytest
import torch

import regard

from . import memory
from .compare import assert_same_bits
from .draw import Draw
from .harness import DTYPES
from .problems import LAYOUTS, Problem, normal

FEATURES = sorted(regard.backends()["reference"].features)


def pytest_generate_tests(metafunc):
    if "draw" in metafunc.fixturenames:
        metafunc.parametrize("draw", range(metafunc.config.getoption("draws", None) or 150))


def test_a_drawn_case_is_right_and_repeats_its_bits(backend, draw):
    problem = Draw(backend, draw).problem()
    assert not backend.missing(problem, problem.new_out())
    assert_same_bits(backend.check(problem), backend.run(problem))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("demand", [*FEATURES, "paged", "fp8"])
def test_each_feature_is_honoured_or_refused(backend, demand, seed):
    backend.check(Draw(backend, seed, demand).problem())


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("attn_type", ["decoder", "encoder", "encoder_only", "encoder_decoder"])
def test_each_type_and_dtype_is_honoured_or_refused(backend, attn_type, dtype):
    sequences = normal(backend.device, [33, 20], [40, 20])
    backend.check(sequences.arranged(dtype=DTYPES[dtype], attn_type=attn_type))


@pytest.mark.parametrize("size", [1, 7, 36, 136, 256, 575, 576, 1023, 1024])
def test_an_unusual_head_size_is_honoured_or_refused(backend, size):
    backend.check(normal(backend.device, [9, 20], size=size).arranged())


@pytest.mark.parametrize("layout", LAYOUTS[:4])
@pytest.mark.parametrize("style", memory.ALIGNED + memory.EXPANDED + memory.UNALIGNED)
def test_each_memory_style_is_honoured_or_refused(backend, style, layout):
    lengths = backend.fit([150, 70, 3], heads=4, size=72)
    sequences = normal(backend.device, *lengths, heads=4, kv_heads=2, size=72)
    backend.check(sequences.arranged(layout, style=style))


@pytest.mark.parametrize("causal", [False, True])
def test_packed_arrays_without_offsets_are_one_sequence(backend, causal):
    problem = normal(backend.device, [30], [77]).arranged()
    backend.check(Problem(*problem.arrays, {"causal": causal}))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("q_lens", "k_lens"),
    [([0], [0]), ([0, 0], [4, 9]), ([3, 3], [0, 0]), ([0, 0, 5, 0], [0, 7, 5, 0])],
    ids=["nothing", "no_queries", "no_keys", "mostly_empty"],
)
def test_empty_sequences(backend, layout, q_lens, k_lens):
    for spare in (0, 4):
        backend.check(normal(backend.device, q_lens, k_lens).arranged(layout, spare=spare))


def test_a_batch_of_no_sequences_leaves_zeros(backend):
    problem = normal(backend.device, [6]).arranged()
    offsets = torch.zeros(1, dtype=torch.int32, device=backend.device)
    out, _ = backend.check(problem.with_options(cu_seqlens_q=offsets))
    assert not out.any()
