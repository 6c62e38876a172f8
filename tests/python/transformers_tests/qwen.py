"""Small Qwen-VL towers and whole models, with prompts that hold images."""

import torch
import transformers
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

from .half_precision import images
from .support import DECODER, build

FAMILIES = ["qwen2.5-vl", "qwen3-vl"]
DEPTH = 4
TEXT_DEPTH = DECODER["num_hidden_layers"]
IMAGE_TOKEN = 5
# Two frames in one entry, frames that end within a window, and one of a single merged token.
GRIDS = [(1, 14, 20), (2, 8, 6), (1, 2, 2)]

_TOWER_CLASSES = {
    "qwen2.5-vl": modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel,
    "qwen3-vl": transformers.Qwen3VLVisionModel,
    "qwen3-vl-moe": transformers.Qwen3VLMoeVisionModel,
}
_MODEL_CLASSES = {
    "qwen2.5-vl": transformers.Qwen2_5_VLForConditionalGeneration,
    "qwen3-vl": transformers.Qwen3VLForConditionalGeneration,
}


def _tower_settings(family):
    """Two heads of the full tower's size, and Qwen2.5-VL's windows of 64 patches."""
    settings = {"depth": DEPTH, "num_heads": 2, "intermediate_size": 32, "patch_size": 2}
    settings |= {"out_hidden_size": DECODER["hidden_size"], "initializer_range": 0.1}
    if family == "qwen2.5-vl":
        return settings | {"hidden_size": 160, "window_size": 16, "fullatt_block_indexes": [1, 3]}
    return settings | {"hidden_size": 144, "deepstack_visual_indexes": [1]}


def tower(family):
    return build(_TOWER_CLASSES[family], **_tower_settings(family))


def tower_inputs(tower, grids=GRIDS, device="cpu"):
    patches, grid = images(tower.config, grids)
    return {"hidden_states": patches.to(device), "grid_thw": grid.to(device)}


def whole_model(family):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    return build(
        _MODEL_CLASSES[family],
        vision_config=_tower_settings(family),
        text_config=DECODER | {"rope_parameters": rope, "initializer_range": 0.1},
        image_token_id=IMAGE_TOKEN,
    )


def prompts(model, device="cpu"):
    """Two prompts with an image each; the shorter is padded on the left."""
    grids = [(1, 12, 10), (1, 4, 6)]
    pixels, grid = images(model.config.vision_config, grids)
    rows = [[7, *[IMAGE_TOKEN] * (h * w // 4), 8, 9] for _, h, w in grids]
    ids = torch.tensor([[0] * (len(rows[0]) - len(row)) + row for row in rows])
    inputs = {
        "input_ids": ids,
        "attention_mask": (ids != 0).long(),
        "mm_token_type_ids": (ids == IMAGE_TOKEN).int(),
        "pixel_values": pixels,
        "image_grid_thw": grid,
    }
    return {name: value.to(device) for name, value in inputs.items()}
