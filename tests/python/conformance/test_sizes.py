"""Head sizes, lengths and batch sizes, by which kernels choose their tiles and schedules."""

import random

import pytest
import torch

from .compare import assert_same_bits
from .problems import normal

LENGTHS = {
    "short": [1, 7, 16, 31, 32, 33, 48, 63, 64],
    "medium": [191, 192, 193, 255, 256, 257, 319, 321, 383, 384, 385, 449, 511, 513],
    "long": [2047, 2048, 2049, 2113, 2303, 2305, 3071, 3073, 4097, 4993],
}
COUNTS = {"short": 40, "medium": 5, "long": 2}
MASKS = {
    "full": {},
    "causal": {"causal": True},
    "window": {"window": (64, 64)},
    "sliding": {"causal": True, "window": (300, 0)},
}


def drawn(backend, q_lens, k_lens=None, *, heads, kv_heads=None, size):
    lengths = backend.fit(q_lens, k_lens, heads=heads, size=size)
    return normal(backend.device, *lengths, heads=heads, kv_heads=kv_heads, size=size)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["float16", "bfloat16"])
@pytest.mark.parametrize("size", range(8, 129, 8))
def test_each_head_size(backend, size, dtype, length):
    lengths = random.Random(f"{size} {dtype}").choices(LENGTHS[length], k=COUNTS[length])
    sequences = drawn(backend, lengths, heads=2 if length == "long" else 3, size=size)
    backend.check(sequences.arranged(dtype=dtype, style="fused", max_seqlen_q=max(lengths)))


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("size", [32, 64, 72, 80, 128])
def test_each_mask_with_unequal_lengths(backend, size, length, mask):
    choices = random.Random(f"{size} {mask}").choices
    q_lens, k_lens = (choices(LENGTHS[length], k=min(COUNTS[length], 12)) for _ in range(2))
    sequences = drawn(backend, q_lens, k_lens, heads=2, kv_heads=1, size=size)
    layout = "left_padded" if size in (64, 80) else "ragged"
    backend.check(sequences.arranged(layout, dtype=torch.bfloat16, **MASKS[mask]))


@pytest.mark.parametrize("tokens", [1, 63, 64, 65, 127, 128, 129, 191, 192, 193, 197, 577, 1500])
@pytest.mark.parametrize("size", [64, 72])
def test_dense_lengths_at_tile_edges(backend, size, tokens):
    backend.check(drawn(backend, [tokens] * 3, heads=2, size=size).arranged("dense"))


@pytest.mark.parametrize("layout", ["ragged", "dense"])
@pytest.mark.parametrize(
    ("count", "lengths", "heads"),
    [
        (33, [0, 5, 64, 130, 200], 4),
        (150, [129, 197, 300], 12),
        (1100, [0, 1, 9, 17, 40, 64], 4),
        (4500, [0, 1, 2, 70], 1),
    ],
    ids=["33", "150", "1100", "4500"],
)
def test_many_sequences(backend, layout, count, lengths, heads):
    """Far more tiles than a GPU has multiprocessors, so that each takes many in turn."""
    size = 64 if backend.device == "cuda" else 16
    sequences = drawn(
        backend, random.Random(count).choices(lengths, k=count), heads=heads, size=size
    )
    problem = sequences.arranged(layout, dtype=torch.bfloat16)
    assert_same_bits(backend.check(problem), backend.run(problem))


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("size", [72, 128])
def test_many_heads_of_long_sequences(backend, size, mask):
    sequences = drawn(backend, [1537, 900, 2100], heads=16, kv_heads=4, size=size)
    problem = sequences.arranged(dtype=torch.bfloat16, **MASKS[mask])
    assert_same_bits(backend.check(problem), backend.run(problem))


@pytest.mark.parametrize("place", [0, 57, 200])
def test_one_long_sequence_among_short_ones(backend, place):
    lengths = random.Random(place).choices([3, 20, 33], k=200)
    lengths.insert(place, 2500)
    backend.check(drawn(backend, lengths, heads=2, size=80).arranged())


@pytest.mark.parametrize("layout", ["ragged", "paged"])
def test_one_query_on_many_keys(backend, layout):
    """The only parallel work lies along the keys."""
    sequences = normal(backend.device, [1], [32768], heads=4, kv_heads=1)
    backend.check(sequences.arranged(layout, causal=True))


def test_many_queries_on_one_key(backend):
    backend.check(normal(backend.device, [3000, 700], [1, 2]).arranged())
