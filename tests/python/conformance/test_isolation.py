"""A sequence's result depends on nothing else in the batch."""

import math
import random

import pytest
import torch

from .compare import assert_matches, assert_same_bits
from .problems import Sequences, normal


def packed_rows(result, problem, rows):
    return tuple(None if array is None else array[problem.rows][rows] for array in result)


@pytest.mark.parametrize("layout", ["ragged", "left_padded", "paged"])
@pytest.mark.parametrize("array", ["q", "k", "v"])
@pytest.mark.parametrize(
    "lengths", [[5, 7, 20, 1, 33, 9], [197, 130, 70, 300, 257], [2100, 1000, 1900]], ids=max
)
def test_poison_in_every_other_sequence(backend, lengths, array, layout):
    lengths, _ = backend.fit(lengths, heads=2, size=72)
    sequences = normal(backend.device, lengths, size=72)
    odd = (torch.arange(len(lengths)) % 2).repeat_interleave(torch.tensor(lengths)).bool()
    clean = sequences.arranged()
    want = packed_rows(backend.expected(clean), clean, ~odd)
    for poison in (math.nan, math.inf):
        getattr(sequences, array)[odd] = poison
        problem = sequences.arranged(layout)
        assert_matches(packed_rows(backend.run(problem), problem, ~odd), want)


@pytest.mark.parametrize("array", ["q", "k", "v"])
@pytest.mark.parametrize("size", [24, 72])
def test_poison_in_the_next_head(backend, size, array):
    """A head size that is rounded up for the hardware must not take in the channels after it."""
    sequences = normal(backend.device, [50, 9], heads=3, size=size)
    want = backend.expected(sequences.arranged())
    getattr(sequences, array)[:, 1] = math.nan
    got = backend.run(sequences.arranged())
    assert_matches(*([None if x is None else x[:, ::2] for x in pair] for pair in (got, want)))


@pytest.mark.parametrize("layout", ["ragged", "dense", "paged"])
def test_poison_far_behind_a_long_window(backend, layout):
    """The last 100 of 1,000 keys have queries, and the first of those sees back to key 750."""
    sequences = normal(backend.device, [100], [1000], heads=1, size=32)
    sequences.k[:736] = sequences.v[:736] = math.nan
    backend.check(sequences.arranged(layout, causal=True, window=(150, 0)))


def among(subject, others, place):
    """`subject`, one sequence, put before sequence `place` of `others`."""

    def insert(packed, lengths, rows):
        start = sum(lengths[:place])
        return torch.cat([packed[:start], rows, packed[start:]])

    return Sequences(
        others.q_lens[:place] + subject.q_lens + others.q_lens[place:],
        others.k_lens[:place] + subject.k_lens + others.k_lens[place:],
        insert(others.q, others.q_lens, subject.q),
        insert(others.k, others.k_lens, subject.k),
        insert(others.v, others.k_lens, subject.v),
    )


def assert_invariant(backend, subject, crowds, layout, **options):
    options["batch_invariant"] = True
    alone = subject.arranged(layout, **options)
    want = packed_rows(backend.check(alone), alone, slice(None))
    for others in crowds:
        place = (len(others.q_lens) + 1) // 2
        start = sum(others.q_lens[:place])
        problem = among(subject, others, place).arranged(layout, **options)
        rows = slice(start, start + subject.q_lens[0])
        assert_same_bits(packed_rows(backend.run(problem), problem, rows), want)


@pytest.mark.parametrize("layout", ["ragged", "paged"])
def test_batch_invariant_decode(backend, layout):
    subject = normal(backend.device, [1], [4097], heads=4, kv_heads=1)
    crowds = []
    for count in (1, 31, 127):
        k_lens = [5000, *random.Random(count).choices(range(1, 200), k=count - 1)]
        crowds.append(normal(backend.device, [1] * count, k_lens, heads=4, kv_heads=1))
    assert_invariant(backend, subject, crowds, layout, causal=True)


@pytest.mark.parametrize("layout", ["ragged", "dense"])
@pytest.mark.parametrize("size", [64, 72])
@pytest.mark.parametrize("length", [40, 300, 2100])
def test_batch_invariant_whatever_the_mean_length(backend, length, size, layout):
    def drawn(lengths):
        return normal(backend.device, *backend.fit(lengths, heads=2, size=size), size=size)

    crowds = [drawn(lengths) for lengths in ([9] * 60, [333] * 5, [3000, 2500])]
    assert_invariant(backend, drawn([length]), crowds, layout, dtype=torch.bfloat16)
