"""What `Plan.step` refuses. The conformance suite covers what it computes."""

import numpy as np
import pytest
import torch

import regard


def arguments():
    return {
        "q": torch.randn(3, 4, 16),
        "k": torch.zeros(4, 4, 2, 16),
        "v": torch.zeros(4, 4, 2, 16),
        "new_k": torch.randn(3, 2, 16),
        "new_v": torch.randn(3, 2, 16),
        "cos": torch.ones(8, 8),
        "sin": torch.zeros(8, 8),
    }


def plan_for(given, **changes):
    options = {"cu_seqlens_q": [0, 1, 3], "seq_lens": [6, 2], "block_table": [[0, 1], [2, 3]]}
    return regard.plan(given["q"], given["k"], given["v"], causal=True, **options | changes)


NO_TABLES = {"cos": None, "sin": None}


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"new_k": None}, ValueError, "new_k is required"),
        ({"new_v": None}, ValueError, "new_v is required"),
        ({"new_k": torch.ones(2, 2, 16)}, ValueError, r"new_k has shape \[2, 2, 16\]"),
        ({"new_v": torch.ones(3, 2, 16).half()}, TypeError, "new_v has dtype float16"),
        ({"sin": None}, ValueError, "sin is required"),
        ({"cos": None}, ValueError, "cos is required"),
        (dict.fromkeys(NO_TABLES, torch.ones(8, 16)), ValueError, "room for 1 to 8 pairs"),
        (dict.fromkeys(NO_TABLES, torch.ones(5, 8)), ValueError, "position 5, but cos has 5 rows"),
        ({"positions": [0, -1, 2]}, ValueError, "token 0 of sequence 1 has the position -1"),
        ({"positions": [0, 1]}, ValueError, r"positions has shape \[2\]"),
        ({"rotary_start": 2}, ValueError, "room for 1 to 7 pairs"),
        ({"rotary_start": -2}, ValueError, "rotary_start is -2"),
        (NO_TABLES | {"interleaved": True}, ValueError, "interleaved was given without cos"),
        (NO_TABLES | {"positions": [0, 1, 2]}, ValueError, "positions was given without cos"),
        (NO_TABLES | {"rotary_start": 4}, ValueError, "rotary_start was given without cos"),
        ({"out": torch.ones(3, 4, 8)}, ValueError, "out has shape"),
        ({"workspace": torch.ones(1)}, ValueError, "workspace has 4 bytes"),
    ],
)
def test_a_refused_step_stores_nothing(changes, error, words):
    given = arguments()
    with pytest.raises(error, match=words):
        plan_for(given).step(**given | changes)
    assert not given["k"].any()
    assert not given["v"].any()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"seq_lens": [6, 1]}, "sequence 1 has 2 new tokens, but a length of 1"),
        ({"block_table": [[0, 1], [1, 3]]}, "sequences 0 and 1 both store a key at 1 in block 1"),
    ],
)
def test_each_new_key_needs_a_place_of_its_own(changes, words):
    given = arguments()
    with pytest.raises(ValueError, match=words):
        plan_for(given, **changes).step(**given)
    assert not given["k"].any()


@pytest.mark.parametrize(
    ("name", "inside"), [("v", "k"), ("new_k", "k"), ("new_v", "v"), ("out", "q")]
)
def test_what_is_written_lies_apart(name, inside):
    given = arguments()
    given[name] = given[inside][0, :3] if name.startswith("new") else given[inside]
    with pytest.raises(ValueError, match=rf"{name} .*{inside}|{inside} .*{name}"):
        plan_for(given).step(**given)


def test_a_latent_key_turns_only_past_its_values():
    given = arguments()
    given |= {
        "v": given["k"][..., :8],
        "new_v": None,
        "cos": torch.ones(8, 4),
        "sin": torch.ones(8, 4),
    }
    plan = plan_for(given)
    with pytest.raises(ValueError, match="rotary_start is 0; it must be 8 to 15"):
        plan.step(**given)
    with pytest.raises(ValueError, match="new_v is not a view of new_k"):
        plan.step(**given | {"new_v": torch.ones(3, 2, 8)}, rotary_start=8)
    plan.step(**given | {"new_v": given["new_k"][..., :8]}, rotary_start=8)
    assert torch.equal(given["v"][1, 1], given["new_k"][0, :, :8])


def test_numpy_caches_must_be_writable():
    given = {name: array.numpy() for name, array in arguments().items()}
    assert isinstance(plan_for(given).step(**given), np.ndarray)
    np.testing.assert_array_equal(given["v"][2, :2], given["new_v"][1:])
    given["v"].flags.writeable = False
    with pytest.raises(ValueError, match="v is read-only"):
        plan_for(given).step(**given)


def test_autograd_learns_that_the_caches_changed():
    given = arguments()
    versions = [given[name]._version for name in "qkv"]
    plan_for(given).step(**given)
    assert [given[name]._version > was for name, was in zip("qkv", versions, strict=True)] == [
        False,
        True,
        True,
    ]
