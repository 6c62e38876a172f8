"""Scores that strain an online softmax, above all one that rescales only now and then."""

import math

import pytest
import torch

from .harness import DTYPES
from .problems import normal

each_dtype = pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
each_length = pytest.mark.parametrize("length", [60, 450, 2200])

# What is added to the score of the key that lies a fraction x along the sequence.
PROFILES = {
    "rising": lambda x: 400 * x,
    "creeping": lambda x: 30 * x,
    "falling": lambda x: -400 * x,
    "stairs": lambda x: 5 * (16 * x).floor(),
    "sawtooth": lambda x: 90 * (5 * x).frac(),
    "cliff": lambda x: 600 * (x > 0.7) - 300,
    "very_negative": lambda x: torch.full_like(x, -2000),
    "very_positive": lambda x: torch.full_like(x, 2000),
}


def sequences_for(backend, length, heads=2):
    q_lens, k_lens = backend.fit([length, length - 7], heads=heads, size=64)
    return normal(backend.device, q_lens, k_lens, heads=heads)


def add_to_scores(sequences, offsets):
    """Adds offsets [keys, heads] through the last channel, at the default scale of 1/8.

    Some rows get half of it, none or its opposite, since neighbouring rows share a warp's choice
    of when to rescale.
    """
    factors = sequences.q.new_tensor([1, 1, 0.5, 1, 0, 1, -1])
    rows = torch.arange(len(sequences.q), device=factors.device)
    sequences.q[:, :, -1] = 8 * factors[rows % len(factors), None]
    sequences.k[:, :, -1] = offsets


@each_dtype
@each_length
@pytest.mark.parametrize("profile", PROFILES)
def test_scores_that_drift(backend, profile, length, dtype):
    sequences = sequences_for(backend, length)
    offsets = PROFILES[profile](torch.cat([torch.linspace(0, 1, n) for n in sequences.k_lens]))
    add_to_scores(sequences, offsets[:, None])
    problem = sequences.arranged(dtype=DTYPES[dtype], causal=profile == "sawtooth")
    backend.check(problem, largest_score=float(offsets.abs().max()))


@each_dtype
@each_length
@pytest.mark.parametrize("jump", [12, 80, 700])
def test_one_key_that_towers_over_the_rest(backend, jump, length, dtype):
    """Each head of each sequence has it in another place, from the first key to the last."""
    sequences = sequences_for(backend, length, heads=6)
    offsets = []
    for count in sequences.k_lens:
        places = torch.randint(count, (6,))
        places[:3] = torch.tensor([0, count - 1, min(count - 1, 128)])
        offsets.append(jump * (torch.arange(count)[:, None] == places))
    add_to_scores(sequences, torch.cat(offsets))
    backend.check(sequences.arranged(dtype=DTYPES[dtype]), largest_score=jump)


@each_dtype
@each_length
@pytest.mark.parametrize("deviation", [8, 200])
def test_widely_spread_scores(backend, deviation, length, dtype):
    sequences = sequences_for(backend, length)
    sequences.q *= math.sqrt(deviation)
    sequences.k *= math.sqrt(deviation)
    backend.check(sequences.arranged(dtype=DTYPES[dtype]), largest_score=5 * deviation)


@each_length
@pytest.mark.parametrize("scale", [0.0, -0.125, -3.0, 1e-30])
@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"window": (9, 2)}], ids=str)
def test_a_scale_that_is_zero_tiny_or_negative(backend, mask, scale, length):
    """Masking before scaling would give 0 × -inf, or turn -inf into +inf."""
    problem = sequences_for(backend, length).arranged(scale=scale, **mask)
    backend.check(problem, largest_score=40 * abs(scale))


@each_dtype
def test_very_negative_scores_beside_masked_keys(backend, dtype):
    """A mask that is a large finite number instead of -inf would outweigh these."""
    sequences = sequences_for(backend, 200)
    sequences.q.zero_()
    sequences.q[:, :, 0] = 32768
    sequences.k[:, :, 0] = -32768
    problem = sequences.arranged(dtype=DTYPES[dtype], window=(20, 5), scale=2.0**-14)
    backend.check(problem, largest_score=2**16 / 10)


def test_values_near_the_largest_float16(backend):
    sequences = sequences_for(backend, 450)
    sequences.v[:] = 60000
    out, _ = backend.check(sequences.arranged())
    assert out.isfinite().all()
