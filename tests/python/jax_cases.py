"""`regard.attention` under `jax.jit`, against the same call on NumPy arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from test_option_lists import KINDS, NEEDS, SAMPLES

import regard


@pytest.fixture
def place(device):
    try:
        where = jax.devices(device)[0]
    except RuntimeError as error:
        pytest.skip(str(error))
    return lambda array: jax.device_put(array, where)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=2e-5):
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*(np.asarray(x, np.float32) for x in pair), tolerance, tolerance)


@pytest.mark.parametrize("traced", [False, True], ids=["constant", "traced"])
@pytest.mark.parametrize("name", [name for name in KINDS if name not in ("out", "stream")])
def test_each_option(name, traced, place):
    options = {x: SAMPLES[x] for x in (name, NEEDS.get(name, name)) if x != "backend"}
    shape = (4, 1, 8) if name.startswith("cu_") else (2, 4, 1, 8)
    q, k, v = (normal(*shape, seed=seed) for seed in range(3))
    arrays = {x: place(np.array(y)) for x, y in options.items() if traced and isinstance(y, list)}
    function = jax.jit(lambda *qkv, **given: regard.attention(*qkv, **options | given))
    assert_close(function(*map(place, (q, k, v)), **arrays), regard.attention(q, k, v, **options))


def test_decoding_between_other_operations(place):
    """Its keys are split, so it needs a workspace."""
    q, cache = normal(2, 1, 8, 64), normal(512, 16, 2, 64, seed=1)
    table, lengths = np.arange(512).reshape(2, 256), np.array([4096, 1000])

    def step(q, cache, table, lengths):
        for _ in range(3):
            q = q + regard.attention(q, cache, cache * 2, block_table=table, seq_lens=lengths)
        return q

    halves = [place(jnp.asarray(x, jnp.bfloat16)) for x in (q, cache)]
    found = jax.jit(step)(*halves, place(table), place(lengths))
    assert found.dtype == jnp.bfloat16
    assert_close(found, step(q, cache, table, lengths), 0.05)


def test_vmap(place):
    x = normal(3, 2, 5, 2, 8)
    found = jax.vmap(lambda x: regard.attention(x, x, x, causal=True))(place(x))
    assert_close(found, np.stack([regard.attention(y, y, y, causal=True) for y in x]))


def test_errors_keep_their_messages(place):
    x = place(normal(5, 2, 8))

    def run(**options):
        return jax.jit(lambda x: regard.attention(x, x, x, **options))(x).block_until_ready()

    with pytest.raises(jax.errors.JaxRuntimeError, match="backend is 'fastest'"):
        run(backend="fastest")
    with pytest.raises(jax.errors.JaxRuntimeError, match="sinks has shape"):
        run(sinks=[1, 2, 3])
    for options, words in (({"casual": True}, "unknown option"), ({"out": x}, "out was given")):
        with pytest.raises(TypeError, match=words):
            run(**options)
    with pytest.raises(TypeError, match=r"scale is .*a constant number"):
        jax.jit(lambda x: regard.attention(x, x, x, scale=x.sum()))(x)
