"""The limits of docs/api.md. Broadcast arrays reach them without the memory."""

import re

import numpy as np
import pytest

import regard

HEADS, SEQUENCES, TOKENS, BLOCKS, LIST, ELEMENTS = 2**20, 2**24, 10**9, 2 * 10**9, 2**24, 2**50


def reals(*shape):
    return np.broadcast_to(np.float32(1), shape)


def ints(*shape):
    return np.broadcast_to(np.int32(0), shape)


def call(q=(1, 1, 8), k=(1, 1, 8), **options):
    return {"q": reals(*q), "k": reals(*k), "v": reals(*k)} | options


def paged(blocks=1, block_size=16, columns=1):
    return call(k=(blocks, block_size, 1, 8), block_table=ints(1, columns), seq_lens=[1])


# The argument that an error names, the limit, and a call with that many.
LIMITS = {
    "heads": ("q", HEADS, lambda n: call(q=(1, n, 8))),
    "dense sequences": ("q", SEQUENCES, lambda n: call((n, 1, 1, 8), (n, 1, 1, 8))),
    "ragged sequences": ("cu_seqlens_q", SEQUENCES + 1, lambda n: call(cu_seqlens_q=ints(n))),
    "queries": ("q", TOKENS, lambda n: call(q=(n, 1, 8))),
    "keys": ("k", TOKENS, lambda n: call(k=(n, 1, 8))),
    "blocks": ("k", BLOCKS, lambda n: paged(blocks=n)),
    "block size": ("k", TOKENS, lambda n: paged(block_size=n)),
    "paged keys": ("block_table", TOKENS // 16, lambda n: paged(columns=n)),
    "ragged top_k": ("indices", LIST, lambda n: call(indices=ints(1, n))),
    "dense top_k": (
        "indices",
        LIST,
        lambda n: call((1, 1, 1, 8), (1, 1, 1, 8), indices=ints(1, 1, n)),
    ),
    "ranges": ("prefix_ranges", LIST, lambda n: call(prefix_ranges=ints(1, n, 2))),
}


@pytest.mark.parametrize("limit", LIMITS)
def test_a_call_at_a_limit_is_planned(limit):
    _, most, sized = LIMITS[limit]
    assert regard.plan(**sized(most)).backend == "cpu"


@pytest.mark.parametrize("function", [regard.attention, regard.plan])
@pytest.mark.parametrize("limit", LIMITS)
def test_a_call_past_a_limit_names_the_argument_and_the_limit(limit, function):
    name, most, sized = LIMITS[limit]
    for count in (most + 1, 2**32 + 1):
        with pytest.raises(ValueError, match=rf"^{name} has shape .*{count}.*the limit is {most} "):
            function(**sized(count))


@pytest.mark.parametrize("shape", [(2**10, 2**27, HEADS, 1), (SEQUENCES, 0, HEADS, 128)])
def test_axes_within_their_limits_may_not_multiply_past_the_limit_on_elements(shape):
    with pytest.raises(ValueError, match=f"^q has shape .*the limit is {ELEMENTS} elements"):
        regard.attention(**call(shape, shape))


def test_a_mask_may_broadcast_to_any_number_of_scores():
    q, k = (2**10, 2**29, 2**10, 1), (2**10, 2**29, 1, 1)
    assert regard.plan(**call(q, k, mask=reals(1))).config.has_mask


@pytest.mark.parametrize(("field", "most"), [("num_heads", HEADS), ("block_size", TOKENS)])
def test_a_config_has_the_same_limits(field, most):
    assert regard.select(regard.Config(head_size=64, **{field: most}), "cpu").backend == "cpu"
    with pytest.raises(ValueError, match=f"{field} is {most + 1}; it must be 1 to {most}"):
        regard.select(regard.Config(head_size=64, **{field: most + 1}), "cpu")


@pytest.mark.parametrize(
    ("tokens", "heads", "message"),
    [
        (TOKENS + 1, 1, f"the limit is {TOKENS} tokens"),
        (1, HEADS + 1, f"the limit is {HEADS} heads"),
        (TOKENS, 1, "slots[0] and slots[1] are both 0"),
    ],
)
def test_write_kv_refuses_too_much_and_writes_nothing(tokens, heads, message):
    rows, caches = reals(tokens, heads, 1), np.zeros((2, 1, 2, heads, 1), np.float32)
    with pytest.raises(ValueError, match=re.escape(message)):
        regard.write_kv(rows, rows, *caches, ints(tokens))
    assert not caches.any()


def test_rotary_has_the_same_limits():
    with pytest.raises(ValueError, match=f"^k has shape .*the limit is {HEADS} heads"):
        regard.rotary(reals(1, 1, 2), reals(1, HEADS + 1, 2), reals(1, 1), reals(1, 1))
