"""Qwen vision towers, packed into one call a layer."""

import copy
import pickle
import weakref

import pytest
import torch
from transformers import vision_utils

import regard
import regard.transformers

from . import qwen
from .qwen import DEPTH, FAMILIES, GRIDS, TEXT_DEPTH, tower_inputs
from .support import assert_close, compare_forward, compare_generation, llama, masked, pair, spy_on


@pytest.mark.parametrize("name", [*FAMILIES, "qwen3-vl-moe"])
def test_one_call_a_layer(name):
    eager, ours = pair(qwen.tower(name))
    for grids in (GRIDS, GRIDS[::-1]):  # As many tokens, so a stale plan would still run.
        calls = compare_forward(eager, ours, tower_inputs(eager, grids), real=...)
        assert len(calls) == DEPTH
        assert all(call.config.vision for call in calls)
        assert not masked(calls)


@pytest.mark.parametrize(("name", "bounds"), [("qwen2.5-vl", [64, 280]), ("qwen3-vl", [280])])
def test_layers_share_a_plan_that_knows_the_longest_sequence(name, bounds, monkeypatch):
    plans, rotations = spy_on("plan", monkeypatch), spy_on("rotary", monkeypatch)
    tower = regard.transformers.enable(qwen.tower(name))
    tower(**tower_inputs(tower))
    assert [plan["max_seqlen_q"] for plan in plans] == bounds
    assert [int(plan["cu_seqlens_q"].diff().max()) for plan in plans] == bounds
    assert len(rotations) == DEPTH


@pytest.mark.parametrize("name", FAMILIES)
def test_offsets_from_the_caller_get_no_bound_from_the_grid(name):
    eager, ours = pair(qwen.tower(name))
    inputs = tower_inputs(eager)
    inputs["cu_seqlens"] = torch.tensor([0, len(inputs["hidden_states"])], dtype=torch.int32)
    if name == "qwen2.5-vl":
        windows = vision_utils.get_vision_window_index(inputs["grid_thw"], 2, 32, 2)
        inputs["window_index"], inputs["cu_window_seqlens"] = windows
    compare_forward(eager, ours, inputs, real=...)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_forward_pass_needs_no_no_grad(name):
    eager, ours = pair(qwen.tower(name))
    result = ours(**tower_inputs(eager)).last_hidden_state
    assert_close(result, eager(**tower_inputs(eager)).last_hidden_state)
    with pytest.raises(RuntimeError, match="no backward pass"):
        result.sum().backward()


def test_the_name_alone_packs_a_tower():
    eager, ours = qwen.tower("qwen3-vl"), qwen.tower("qwen3-vl")
    ours.set_attn_implementation("regard")
    assert len(compare_forward(eager, ours, tower_inputs(eager), real=...)) == DEPTH

    rebuilt = type(ours)(ours.config).eval()  # From a config that bears a tower's name for Regard.
    rebuilt.load_state_dict(eager.state_dict())
    assert len(compare_forward(eager, rebuilt, tower_inputs(eager), real=...)) == DEPTH


def test_offsets_that_change_in_place_are_followed_and_not_kept():
    eager, ours = pair(qwen.tower("qwen3-vl"))
    inputs = tower_inputs(eager)
    inputs["cu_seqlens"] = torch.tensor([0, 100, len(inputs["hidden_states"])], dtype=torch.int32)
    compare_forward(eager, ours, inputs, real=...)
    inputs["cu_seqlens"][1] = 7
    compare_forward(eager, ours, inputs, real=...)
    offsets = weakref.ref(inputs.pop("cu_seqlens"))
    assert offsets() is None


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)
def test_a_copy_uses_its_own_weights_and_can_leave_regard(clone):
    eager, ours = pair(qwen.tower("qwen3-vl"))
    copied, inputs = clone(ours), tower_inputs(eager)
    torch.nn.init.zeros_(ours.blocks[0].attn.qkv.weight)
    assert len(compare_forward(eager, copied, inputs, real=...)) == DEPTH
    copied.set_attn_implementation("sdpa")
    with regard.transformers.record() as calls:
        assert_close(copied(**inputs)[0], eager(**inputs)[0])
    assert not calls


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_whole_model_with_a_backend_for_each_part(name, cache):
    eager, ours = pair(qwen.whole_model(name))
    regard.transformers.enable(ours, backend="cpu", vision_backend="reference")
    inputs = qwen.prompts(eager)
    compare_forward(eager, ours, inputs)
    calls = compare_generation(eager, ours, inputs, cache_implementation=cache)
    assert [call.backend for call in calls] == ["reference"] * DEPTH + ["cpu"] * TEXT_DEPTH * 6
    assert not masked(calls)


@pytest.mark.parametrize("padding", ["right", "holes"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_whole_model_with_other_padding(name, padding):
    eager, ours = pair(qwen.whole_model(name))
    inputs = qwen.prompts(eager)
    mask = inputs["attention_mask"]
    if padding == "right":
        shift = int(mask[1].sum())
        for key in ("input_ids", "attention_mask", "mm_token_type_ids"):
            inputs[key][1] = inputs[key][1].roll(shift)
    else:
        mask[0, -2] = 0
    assert masked(compare_forward(eager, ours, inputs)) == (padding == "holes") * TEXT_DEPTH


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_a_whole_model_with_packed_prompts(name):
    eager, ours = pair(qwen.whole_model(name))
    ids = torch.arange(10, 19)[None]
    positions = torch.tensor([0, 1, 2, 0, 1, 2, 3, 4, 5]).expand(4, 1, -1)
    with regard.transformers.record() as calls:
        actual = ours(ids, position_ids=positions, use_cache=False).logits
    assert_close(actual, torch.cat([eager(part).logits for part in ids.split([3, 6], 1)], 1))
    assert not masked(calls)


@pytest.mark.parametrize(
    ("arguments", "environment", "vision", "text"),
    [
        ({"backend": "reference"}, {}, "cpu", "reference"),
        ({"vision_backend": "reference"}, {}, "reference", "cpu"),
        ({}, {"REGARD_BACKEND": "reference"}, "cpu", "reference"),
        ({}, {"REGARD_VISION_BACKEND": "reference"}, "reference", "cpu"),
        ({"backend": "cpu"}, {"REGARD_VISION_BACKEND": "reference"}, "reference", "cpu"),
        ({"vision_backend": "cpu"}, {"REGARD_VISION_BACKEND": "reference"}, "cpu", "cpu"),
    ],
)
def test_vision_and_text_are_forced_apart(arguments, environment, vision, text, monkeypatch):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    model = regard.transformers.enable(qwen.whole_model("qwen3-vl"), **arguments)
    with torch.no_grad(), regard.transformers.record() as calls:
        model(**qwen.prompts(model))
    assert [call.backend for call in calls] == [vision] * DEPTH + [text] * TEXT_DEPTH


def test_a_backend_with_no_layer_to_run_is_refused():
    with pytest.raises(ValueError, match=r"^backend is 'cpu'.*only vision.*pass vision_backend"):
        regard.transformers.enable(qwen.tower("qwen3-vl"), backend="cpu")
    with pytest.raises(ValueError, match=r"^vision_backend is 'cpu'.*no vision.*pass backend"):
        regard.transformers.enable(llama(), vision_backend="cpu")
