"""Long prompts on caches that are slow to load: fp8, and blocks that are small or odd."""

import math

import pytest

from .steps import latent_requests, paged, requests

# Prompts with many rows among decoding sequences, and one that has fewer keys than queries.
STEP = [(1, 900), (400, 3001), (2, 70), (250, 250), (0, 40), (300, 120), (700, 1500)]
CACHES = [("e4m3", 16), ("e5m2", 5), ("plain", 1), ("plain", 24)]


@pytest.mark.parametrize("extra", ["plain", "window", "prefix_ranges"])
@pytest.mark.parametrize(("cache", "block_size"), CACHES)
@pytest.mark.parametrize("size", [72, 128, 512])
def test_a_mixed_step(backend, size, cache, block_size, extra):
    problem = paged(requests(backend, STEP, size=size), cache, extra, block_size=block_size)
    backend.check(problem)
    backend.check_prepared(problem)


@pytest.mark.parametrize("layout", ["ragged", "left_padded"])
def test_fp8_that_is_not_paged(backend, layout):
    backend.check(paged(requests(backend, STEP), "e4m3", layout=layout))


def test_latent_prompts(backend):
    backend.check(paged(latent_requests(backend, [(90, 700), (1, 300)]), "e4m3", block_size=64))


@pytest.mark.parametrize(("cache", "block_size"), CACHES)
def test_poison_behind_a_window(backend, cache, block_size):
    sequences = requests(backend, [(400, 2000)])
    (queries,), (keys,) = sequences.q_lens, sequences.k_lens
    behind = max(keys - queries - keys // 8, 0) // block_size * block_size
    sequences.k[:behind] = sequences.v[:behind] = math.nan
    backend.check(paged(sequences, cache, block_size=block_size, window=(keys // 8, 0)))


def test_a_bound_that_leaves_no_room_for_some(backend):
    if backend.name not in ("cuda", "hopper"):
        pytest.skip("its bounds are no mere hints")
    sequences = requests(backend, [(400, 900), (400, 5000), (400, 700)])
    backend.check(paged(sequences, "e4m3", max_seqlen_k=1000))
