"""float16 over very many keys, where small weights and the rounding of long sums add up."""

import pytest
import torch

from . import oracle
from .limits import DRIFT_PER_KEY, KEEP_LONG_SUMS, LOSE_SMALL_WEIGHTS
from .problems import Problem, normal

CHECKED_QUERIES = 4


def sequences_for(backend, crowded, keys):
    """A crowded call has rows enough to fill a GPU, so that no backend needs to split its keys."""
    if backend.name not in KEEP_LONG_SUMS:
        pytest.skip("this backend does not promise it")
    queries, heads = (1, 1) if not crowded else (12, 1) if backend.device == "cpu" else (1024, 32)
    return normal(backend.device, [queries], [keys], heads=heads, kv_heads=1)


def check_the_last_rows(backend, problem, tolerance=1e-3):
    out, _ = backend.run(problem)
    last = Problem(problem.q[-CHECKED_QUERIES:, :2], problem.k, problem.v, problem.options.copy())
    last.options.pop("cu_seqlens_q")
    want, _ = oracle.attend(*last.arrays, last.options)
    assert torch.dist(out[-CHECKED_QUERIES:, :2].double(), want) < tolerance * want.norm()


each_crowd = pytest.mark.parametrize("crowded", [False, True], ids=["one_query", "crowded"])


@each_crowd
@pytest.mark.parametrize("place", [0, -20], ids=["first", "late"])
def test_a_sink_key_does_not_drown_the_others(backend, place, crowded):
    """Each of their weights, e^-18, is under the least float16; together they count."""
    sequences = sequences_for(backend, crowded, 32768)
    sequences.q[..., 0] = 8
    sequences.k[..., 0] = sequences.k[place] = 0
    sequences.k[place, :, 0] = 18
    sequences.v += 1
    sequences.v[place] = 0.02 * torch.randn_like(sequences.v[place])
    tolerance = 2e-2 if backend.name in LOSE_SMALL_WEIGHTS and place == 0 else 1e-3
    check_the_last_rows(backend, sequences.arranged(causal=True), tolerance)


@each_crowd
@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}], ids=["plain", "invariant"])
@pytest.mark.parametrize("keys", [2**17, 2**20])
def test_very_many_values_of_one_sign(backend, keys, options, crowded):
    """A sum that rounds towards zero, as a tensor core's does, falls behind."""
    tolerance = 1e-3 if backend.device == "cpu" else max(1e-3, DRIFT_PER_KEY * keys)
    if backend.device == "cpu":
        keys //= 128 if backend.name == "reference" else 16
    sequences = sequences_for(backend, crowded, keys)
    sequences.v.abs_()
    check_the_last_rows(backend, sequences.arranged(**options), tolerance)
