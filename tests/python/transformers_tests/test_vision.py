"""Qwen vision towers, packed into one call a layer."""

import copy

import pytest
import torch
import transformers
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

import regard
import regard.transformers

from .half_precision import images
from .support import DECODER, assert_close, build, compare_forward, compare_generation, masked, pair

DEPTH = 4
TOWER = {
    "depth": DEPTH,
    "hidden_size": 32,
    "num_heads": 2,
    "intermediate_size": 32,
    "out_hidden_size": 64,
    "patch_size": 2,
    "initializer_range": 0.2,
}
DEEPSTACK = TOWER | {"deepstack_visual_indexes": [1]}
TOWERS = {
    "qwen2.5-vl": lambda: build(
        modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel,
        **TOWER,
        window_size=8,
        fullatt_block_indexes=[1, 3],
    ),
    "qwen3-vl": lambda: build(transformers.Qwen3VLVisionModel, **DEEPSTACK),
    "qwen3-vl-moe": lambda: build(transformers.Qwen3VLMoeVisionModel, **DEEPSTACK),
}
GRIDS = [(1, 6, 10), (2, 4, 4), (1, 2, 2)]


def inputs_for(tower, grids=GRIDS):
    return dict(zip(["hidden_states", "grid_thw"], images(tower.config, grids), strict=True))


@pytest.mark.parametrize("name", TOWERS)
def test_one_call_a_layer(name):
    eager, ours = pair(TOWERS[name]())
    for grids in (GRIDS, GRIDS[::-1]):  # As many tokens, so a stale plan would still run.
        calls = compare_forward(eager, ours, inputs_for(eager, grids), real=...)
        assert len(calls) == DEPTH
        assert all(call.config.vision for call in calls)
        assert not masked(calls)


@pytest.mark.parametrize(("name", "expected"), [("qwen2.5-vl", 2), ("qwen3-vl", 1)])
def test_layers_share_a_plan(name, expected, monkeypatch):
    plans, plan = [], regard.plan

    def counted(*args, **options):
        plans.append(options)
        return plan(*args, **options)

    monkeypatch.setattr(regard, "plan", counted)
    tower = regard.transformers.enable(TOWERS[name]())
    tower(**inputs_for(tower))
    assert len(plans) == expected


def test_a_tower_is_right_without_packing():
    eager, ours = TOWERS["qwen3-vl"](), TOWERS["qwen3-vl"]()
    ours.set_attn_implementation("regard")
    assert len(compare_forward(eager, ours, inputs_for(eager), real=...)) == 4 * DEPTH


def test_a_copy_uses_its_own_weights_and_can_leave_regard():
    eager, ours = pair(TOWERS["qwen3-vl"]())
    copied, inputs = copy.deepcopy(ours), inputs_for(eager)
    torch.nn.init.zeros_(ours.blocks[0].attn.qkv.weight)
    assert len(compare_forward(eager, copied, inputs, real=...)) == DEPTH
    copied.set_attn_implementation("sdpa")
    with regard.transformers.record() as calls:
        assert_close(copied(**inputs)[0], eager(**inputs)[0])
    assert not calls


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_whole_model_with_a_backend_for_each_part(cache):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    model = build(
        transformers.Qwen3VLForConditionalGeneration,
        vision_config=DEEPSTACK,
        text_config=DECODER | {"rope_parameters": rope},
        image_token_id=5,
    )
    eager, ours = pair(model)
    regard.transformers.enable(ours, backend="cpu", vision_backend="reference")
    pixels, grid = images(model.config.vision_config, [(1, 4, 4), (1, 2, 4)])
    ids = torch.tensor([[7, 5, 5, 5, 5, 8, 9], [0, 0, 0, 7, 5, 5, 9]])
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long()}
    inputs |= {"mm_token_type_ids": (ids == 5).int(), "pixel_values": pixels}
    inputs |= {"image_grid_thw": grid}
    calls = compare_generation(eager, ours, inputs, cache_implementation=cache)
    assert [call.backend for call in calls] == ["reference"] * DEPTH + ["cpu"] * 2 * 6
    assert not masked(calls)
