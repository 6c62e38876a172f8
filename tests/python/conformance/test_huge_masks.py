"""Additive masks whose terms are finite but huge, as `finfo.min` for a hidden key is."""

import math

import pytest
import torch

from .compare import TOLERANCES
from .harness import DTYPES
from .problems import normal

FLOAT32_MAX = torch.finfo(torch.float32).max

each_shape = pytest.mark.parametrize(("queries", "keys"), [(1, 4000), (150, 700)])
each_dtype = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])


def masked(backend, queries, keys, dtype, mask_dtype):
    """A dense batch of two whose values have a mean, and its mask, as yet of zeros."""
    if backend.device == "cpu":
        queries, keys = min(queries, 12), min(keys, 4000 if queries == 1 else 150)
    sequences = normal(backend.device, [queries] * 2, [keys] * 2)
    sequences.v += 0.5
    mask = torch.zeros(2, 2, queries, keys, dtype=DTYPES[mask_dtype], device=backend.device)
    return sequences.arranged("dense", dtype=DTYPES[dtype], mask=mask), mask


@each_shape
@each_dtype
@pytest.mark.parametrize("mask_dtype", ["bfloat16", "float32", "float64"])
def test_a_row_of_the_lowest_term_is_the_mean_of_the_values(
    backend, mask_dtype, dtype, queries, keys
):
    """The term absorbs every score, as in PyTorch."""
    problem, mask = masked(backend, queries, keys, dtype, mask_dtype)
    mask[1, 0, -1] = lowest = torch.finfo(mask.dtype).min
    out, lse = backend.run(problem)
    mean = problem.v[1, :, 0].double().mean(0)
    assert torch.dist(out[1, -1, 0].double(), mean) < TOLERANCES[out.dtype] * mean.norm()
    if lse is not None:
        # The lowest float64 has no float32, and -inf would say that the row saw no key.
        assert float(lse[1, -1, 0]) == pytest.approx(max(lowest, -FLOAT32_MAX), rel=2e-6)
    backend.verify(problem, out)


def _every_other(row, huge):
    row[::2] = huge


def _all_but_the_last_few(row, huge):
    row[:-3] = huge


def _all_but_the_first_few(row, huge):
    row[3:] = huge


def _all(row, huge):
    row[:] = huge


def _among_hidden_keys(row, huge):
    row[:] = -math.inf
    row[len(row) // 3 : -5] = huge


def _two_levels(row, huge):
    """The levels have unequal shares in any split of the keys."""
    row[:] = huge
    row[: len(row) // 5] = row[-7:] = huge / 2


PATTERNS = (
    *(_every_other, _all_but_the_last_few, _all_but_the_first_few),
    *(_all, _among_hidden_keys, _two_levels),
)


@each_shape
@pytest.mark.parametrize(
    ("dtype", "mask_dtype"),
    [("bfloat16", "bfloat16"), ("float16", "float32"), ("float16", "float64")],
)
@pytest.mark.parametrize("huge", [-3.3e38, -1e30, 1e30, 3.3e38])
def test_huge_terms_among_others(backend, huge, dtype, mask_dtype, queries, keys):
    """These absorb a score in float64 too, so every precision has the same right result."""
    problem, mask = masked(backend, queries, keys, dtype, mask_dtype)
    for pattern in PATTERNS:
        mask.normal_()
        pattern(mask[0, 1, 0], huge)
        pattern(mask[1, 0, -1], huge)
        backend.check(problem)


@each_shape
@pytest.mark.parametrize(
    ("mask_dtype", "large"),
    [("float16", -65504), ("float16", 3000), ("float32", -1e4), ("float32", 3000)],
)
def test_large_terms_that_leave_the_scores_some_digits(backend, mask_dtype, large, queries, keys):
    problem, mask = masked(backend, queries, keys, "float16", mask_dtype)
    for pattern in PATTERNS:
        mask.normal_()
        pattern(mask[1, 0, -1], large)
        backend.check(problem, largest_score=abs(large) / 4)


@each_shape
@pytest.mark.parametrize("huge", [-1e9, -1e12, 1e12])
def test_a_term_that_absorbs_the_scores_only_in_float32(backend, huge, queries, keys):
    """The row is the mean of the values, as in PyTorch, or else exact: nothing in between."""
    problem, mask = masked(backend, queries, keys, "float16", "float32")
    mask[1, 0, -1] = huge
    out, lse = backend.run(problem)
    exact = backend.expected(problem)[0][1, -1, 0]
    mean = problem.v[1, :, 0].double().mean(0)
    errors = [torch.dist(out[1, -1, 0].double(), want) / want.norm() for want in (exact, mean)]
    assert min(errors) < TOLERANCES[out.dtype]
    assert lse is None or float(lse[1, -1, 0]) == pytest.approx(huge, rel=2e-6)


@pytest.mark.parametrize("layout", ["ragged", "left_padded"])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_a_padding_mask_of_the_lowest_term(backend, causal, layout):
    """One sequence is all padding, and a causal query may see only padding. Rows share a mask."""
    q_lens, k_lens = backend.fit([130, 70, 200], [200, 70, 260], heads=4, size=64)
    sequences = normal(backend.device, q_lens, k_lens, heads=4, kv_heads=2)
    sequences.v += 0.5
    mask = torch.zeros(3, 1, 1, max(k_lens), dtype=torch.bfloat16, device=backend.device)
    mask[1] = mask[2, ..., : max(k_lens) // 2] = torch.finfo(mask.dtype).min
    problem = sequences.arranged(layout, dtype=torch.bfloat16, style="fused", causal=causal)
    backend.check(problem.with_options(mask=mask))


def test_a_sink_beside_a_row_of_the_lowest_term(backend):
    """The first head's sink outweighs the row, and the second's counts as one more key."""
    problem, mask = masked(backend, 1, 40, "float16", "float32")
    mask[1] = -FLOAT32_MAX
    backend.check(problem.with_options(sinks=mask.new_tensor([0, -FLOAT32_MAX])))
