"""Steps that turn and store their own keys."""

import dataclasses
import math

import pytest
import torch

from . import memory, oracle
from .forests import Branch
from .problems import LAYOUTS, normal
from .steps import LATENT_SIZE, LATENT_VALUE_SIZE, latent_requests, paged
from .test_shared_prefixes import step as shared_step

Q_LENS, K_LENS = [1, 19, 0, 3, 1], [70, 19, 5, 34, 1]


def turned(rows, cos, sin, interleaved=False, rotary_start=0):
    """In float64. The tables have a row for each token."""
    rows, cos, sin = rows.double().clone(), cos.double()[:, None], sin.double()[:, None]
    part = rows[..., rotary_start : rotary_start + 2 * cos.shape[-1]]
    x, y = (part[..., 0::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    x[:], y[:] = x * cos - y * sin, y * cos + x * sin
    return rows


def new_places(problem):
    """For each new token: its place in q, its key's number, and that key's place in the cache."""
    options, places = problem.options, []
    for sequence, ((start, count), (first, keys)) in enumerate(
        oracle.spans(problem.q, problem.k, options)
    ):
        for nth in range(count):
            key = keys - count + nth
            if "block_table" in options:
                block, slot = divmod(key, problem.k.shape[1])
                stored = int(options["block_table"][sequence, block]), slot
            else:
                stored = (sequence, first + key)[4 - problem.k.dim() :]
            places.append(((sequence, start + nth)[4 - problem.q.dim() :], key, stored))
    tokens, keys, stored = zip(*places, strict=True)
    return (
        tuple(map(list, zip(*tokens, strict=True))),
        list(keys),
        tuple(map(list, zip(*stored, strict=True))),
    )


def check_step(backend, problem, pairs=None, own_positions=False, prepared=False, **turning):
    """The caches must gain the new tokens and nothing else, and the result be attention on them."""
    q, k, v = problem.arrays
    tokens, positions, stored = new_places(problem)
    latent = k.shape[-1] == LATENT_SIZE
    caches = {"k_scale": k} if latent else {"k_scale": k, "v_scale": v}
    news = [
        memory.allocate((*q.shape[:-2], *cache.shape[-2:]), q.dtype, q.device, problem.style)
        for cache in caches.values()
    ]
    for new in news:
        new[tokens] = torch.randn(new[tokens].shape, device=q.device).to(q.dtype)
    wanted, turned_q = [new[tokens].double() for new in news], q.clone()
    if pairs is not None:
        angles = 7 * torch.rand(max(positions) + 1, pairs, device=q.device)
        cos, sin = angles.cos(), angles.sin()
        if own_positions:
            positions = torch.randint(len(angles), (len(positions),), device=q.device)
        rows = cos[positions], sin[positions]
        wanted[0] = turned(wanted[0], *rows, **turning)
        turned_q[tokens] = turned(q[tokens], *rows, **turning).to(q.dtype)
        turning |= {"cos": cos, "sin": sin}
        if own_positions:
            turning["positions"] = torch.full(q.shape[:-2], -1, device=q.device)
            turning["positions"][tokens] = positions
    before, original_q = [cache.double() for cache in caches.values()], q.clone()
    before = [array.clone() for array in before]

    plan = backend.prepared(problem) if prepared else backend.plan(problem)
    result = plan.step(q, k, v, *news, out=problem.new_out(), **turning)

    for (scale, cache), old, new in zip(caches.items(), before, wanted, strict=True):
        now = cache.double().clone()
        divisor = torch.as_tensor(problem.options.get(scale, 1), device=q.device).reshape(-1, 1)
        limits = torch.finfo(cache.dtype)
        margin = limits.tiny * limits.eps + 8 * torch.finfo(torch.float32).eps
        torch.testing.assert_close(now[stored], new / divisor, rtol=limits.eps, atol=margin)
        now[stored] = old[stored]
        torch.testing.assert_close(now, old, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(q, original_q, rtol=0, atol=0, equal_nan=True)
    backend.verify(dataclasses.replace(problem, q=turned_q), result, largest_score=4)


def sequences(backend, size=64, **sizes):
    return normal(backend.device, Q_LENS, K_LENS, heads=4, kv_heads=2, size=size, **sizes)


@pytest.mark.parametrize("pairs", [None, 32])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout(backend, layout, pairs):
    check_step(backend, paged(sequences(backend), layout=layout, spare=2), pairs)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("pairs", "start"), [(36, 0), (8, 0), (12, 20), (5, 3), (1, 70)])
def test_any_part_of_a_head_turns(backend, pairs, start, interleaved):
    problem = paged(sequences(backend, 72), dtype=torch.float16)
    check_step(backend, problem, pairs, interleaved=interleaved, rotary_start=start)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_wider_dtypes(backend, dtype):
    check_step(backend, paged(sequences(backend), dtype=dtype), 16)


@pytest.mark.parametrize("style", memory.ALIGNED[2:] + memory.UNALIGNED)
def test_each_memory_style(backend, style):
    check_step(backend, paged(sequences(backend), style=style), 16)


@pytest.mark.parametrize("extra", ["e4m3", "e5m2", "narrow_window"])
def test_scaled_caches_and_windows(backend, extra):
    check_step(backend, paged(sequences(backend), extra), 32)


def test_values_of_another_size(backend):
    check_step(backend, paged(sequences(backend, value_size=24), block_size=5), 32)


@pytest.mark.parametrize("layout", ["paged", "paged_dense"])
def test_positions_of_the_callers(backend, layout):
    problem = paged(sequences(backend), layout=layout, index_dtype=torch.int64)
    check_step(backend, problem, 32, own_positions=True)


def test_a_latent_cache(backend):
    problem = paged(latent_requests(backend, [(1, 40), (2, 9)]))
    check_step(backend, problem, 32, interleaved=True, rotary_start=LATENT_VALUE_SIZE)


def test_many_sequences_some_of_them_idle(backend):
    q_lens = [n % 5 // 2 for n in range(70 if backend.device == "cpu" else 1300)]
    check_step(backend, paged(normal(backend.device, q_lens, [9] * len(q_lens), heads=1)), 32)


def test_a_prepared_step_on_shared_prefixes(backend):
    branches = [Branch((("all", 400),), 3 + n, 1 + n % 2) for n in range(6)]
    check_step(backend, shared_step(backend, branches), 32, prepared=True)


@pytest.mark.parametrize("name", ["seq_lens", "block_table", "positions"])
def test_a_token_without_a_place_changes_no_other_key(backend, name):
    problem = paged(normal(backend.device, [1, 1], [20, 30]), filler=0.5)
    plan, (q, k, v) = backend.plan(problem), problem.arrays
    arrays = problem.options | {"positions": torch.tensor([3, 4], device=q.device)}
    _, _, stored = new_places(problem)
    before, tables = k.clone(), torch.ones(2, 40, 8, device=q.device)
    arrays[name][0] = 100_000

    def step():
        return plan.step(q, k, v, q, q, cos=tables[0], sin=tables[1], positions=arrays["positions"])

    if backend.device == "cpu":
        with pytest.raises(ValueError, match=name.removesuffix("s")):
            step()
    else:
        result = step()
        assert name != "positions" or math.isnan(
            (result[0] if isinstance(result, tuple) else result)[0].sum()
        )
        kept = [axis[0 if name == "positions" else 1 :] for axis in stored]
        before[tuple(kept)] = k[tuple(kept)]
    torch.testing.assert_close(k, before, rtol=0, atol=0, equal_nan=True)
