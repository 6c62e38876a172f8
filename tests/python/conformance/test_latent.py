"""Latent attention as DeepSeek's models use it, dense and sparse."""

import itertools
import math

import pytest
import torch

import regard

from . import oracle
from .compare import TOLERANCES, assert_rows, assert_same_bits
from .problems import Sequences, ramp
from .steps import LATENT_SIZE, LATENT_VALUE_SIZE, latent_requests, paged, requests

ROTARY_SIZE = LATENT_SIZE - LATENT_VALUE_SIZE
EXPANDED_SIZE = 128  # Of a value, and of a key without its rotary channels.
SCALE = (EXPANDED_SIZE + ROTARY_SIZE) ** -0.5


@pytest.mark.parametrize(
    ("heads", "queries", "block_size", "dtype", "extras"),
    [
        (16, 1, 64, torch.bfloat16, "plain"),
        (16, 4, 1, torch.float16, "plain"),
        (20, 3, 100, torch.bfloat16, "sinks"),
        (32, 2, 16, torch.float16, "e4m3"),
        (64, 1, 48, torch.bfloat16, "e5m2"),
        (64, 3, 528, torch.float16, "window softcap"),
        (128, 1, 64, torch.bfloat16, "plain"),
        (128, 1, 64, torch.bfloat16, "e4m3"),
        (128, 4, 16, torch.float16, "plain"),
        (16, 90, 32, torch.bfloat16, "plain"),
    ],
    ids=str,
)
def test_latent_decode(backend, heads, queries, block_size, dtype, extras):
    lengths = [(queries, 4097), (1, 0), (queries, queries), (0, 9), (1, 700), (queries, 130)]
    sequences = latent_requests(backend, lengths, heads)
    problem = paged(sequences, *extras.split(), dtype=dtype, block_size=block_size, spare=2)
    assert_same_bits(backend.check(problem), backend.run(problem))


def write_afresh(problem, sequences):
    """Empties the latent cache, and fills it by `write_kv`."""
    block_size, table = problem.k.shape[1], problem.options["block_table"]
    slots = (table[..., None] * block_size + torch.arange(block_size).to(table)).flatten(1)
    slots = torch.cat([row[:length] for row, length in zip(slots, sequences.k_lens, strict=True)])
    latents = sequences.k.to(problem.q.dtype)
    problem.k.fill_(math.nan)
    regard.write_kv(latents, latents[..., :LATENT_VALUE_SIZE], problem.k, problem.v, slots)


@pytest.mark.parametrize(("heads", "queries"), [(16, 3), (128, 1)])
def test_latent_decode_equals_the_layer_with_keys_and_values_expanded(backend, heads, queries):
    """The latent call folds the keys' projection into q, and applies the values' to its result."""
    sequences = latent_requests(backend, [(queries, 700), (queries, 65)], heads)
    heads = sequences.q.shape[1]
    shape = (2, heads, LATENT_VALUE_SIZE, EXPANDED_SIZE)
    to_keys, to_values = torch.randn(shape, device=backend.device).double() / LATENT_VALUE_SIZE**0.5
    q = sequences.q[..., : EXPANDED_SIZE + ROTARY_SIZE].double()
    compressed, rotary = sequences.k.half().double().split([LATENT_VALUE_SIZE, ROTARY_SIZE], -1)

    k = torch.einsum("tc,hcd->thd", compressed[:, 0], to_keys)
    k = torch.cat([k, rotary.expand(-1, heads, -1)], -1)
    v = torch.einsum("tc,hcd->thd", compressed[:, 0], to_values)
    expanded = Sequences(sequences.q_lens, sequences.k_lens, q, k, v)
    exact = expanded.arranged(dtype=torch.float64, causal=True)
    want, want_lse = oracle.attend(*exact.arrays, exact.options)

    folded = torch.einsum("thd,hcd->thc", q[..., :EXPANDED_SIZE], to_keys)
    sequences.q = torch.cat([folded, q[..., EXPANDED_SIZE:]], -1).float()
    problem = paged(sequences, dtype=torch.float16, block_size=64, scale=SCALE)
    write_afresh(problem, sequences)
    out, lse = backend.run(problem)
    got = torch.einsum("thc,hcd->thd", out.double(), to_values)
    assert torch.dist(got, want) < TOLERANCES[torch.float16] * want.norm()
    if lse is not None:
        torch.testing.assert_close(lse.double(), want_lse, rtol=0, atol=2e-3)


def keys_within(sequences, spans):
    """The same queries, with each sequence's keys cut to its (begin, end)."""
    starts = itertools.accumulate(sequences.k_lens, initial=0)
    kept = torch.cat([torch.arange(*span) + at for span, at in zip(spans, starts, strict=False)])
    lengths = [end - begin for begin, end in spans]
    return Sequences(sequences.q_lens, lengths, sequences.q, sequences.k[kept], sequences.v[kept])


def test_latent_prefill_in_chunks_equals_the_whole(backend):
    """New tokens see each other causally, and all of each chunk of the past, which may be empty."""
    lengths = [(200, 1700), (129, 129), (1, 300), (70, 900)]
    sequences = requests(backend, lengths, heads=4, kv_heads=4, size=192, value_size=128)
    whole = sequences.arranged(causal=True)
    backend.check(whole)

    past = [k - q for q, k in zip(sequences.q_lens, sequences.k_lens, strict=True)]
    new = keys_within(sequences, list(zip(past, sequences.k_lens, strict=True)))
    parts = [backend.run(new.arranged(causal=True, return_lse=True))]
    step = max(past) // 3 + 1
    for begin in range(0, max(past), step):
        chunk = keys_within(sequences, [(min(begin, n), min(begin + step, n)) for n in past])
        parts.append(backend.run(chunk.arranged(return_lse=True)))
    backend.verify(whole, regard.merge(*zip(*parts, strict=True)))


@pytest.mark.parametrize(
    ("heads", "queries", "block_size", "extra"),
    [
        (128, 1, 64, "plain"),
        (128, 2, 64, "e4m3"),
        (64, 1, 1, "sinks"),
        (16, 4, 48, "plain"),
        (32, 40, 16, "plain"),
    ],
)
def test_sparse_latent_attention_on_the_top_2048(backend, heads, queries, block_size, extra):
    lengths = [(queries, 9000), (1, 0), (queries, 2048), (queries, 50), (1, 2500)]
    sequences = latent_requests(backend, lengths, heads)
    problem = paged(sequences, "sparse", extra, block_size=block_size)
    assert_same_bits(backend.check(problem), backend.run(problem))


@pytest.mark.parametrize("top_k", [100, 2048])
def test_lists_that_are_empty_nearly_empty_or_repeat_a_key(backend, top_k):
    sequences = ramp(backend.device, [1] * 6, [200] * 6, size=LATENT_SIZE)
    sequences.k[:] = sequences.v
    indices = torch.full((6, top_k), -1, dtype=torch.int32, device=backend.device)
    indices[1, 0] = 7
    indices[2, -1] = 199
    indices[3, -65:] = torch.arange(65)
    indices[4] = 30
    indices[5, [0, 1, top_k // 2, -1]] = indices.new_tensor([10, 50, 10, 10])
    out, _ = backend.run(paged(sequences, indices=indices, block_size=64))
    assert_rows(out, [0, 7, 199, 32, 30, 30])
