"""Decoders whose image tokens see each other."""

import pytest
import torch
import transformers

from .models import siglip_tower
from .support import DECODER, batch, build, compare_forward, compare_generation, masked, pair

IMAGE_TOKEN = 1
IMAGE = "iiii"
LEFT = (f"x{IMAGE}xx{IMAGE}x", f"....xx{IMAGE}xx", "..........xx")
RIGHT = (f"x{IMAGE}xx{IMAGE}x", f"{IMAGE}xx......", "xx..........")
HOLES = (f"x{IMAGE}.x{IMAGE}x",)


def gemma3(sliding_window=5):
    text = DECODER | {"sliding_window": sliding_window, "query_pre_attn_scalar": 16}
    model = build(
        transformers.Gemma3ForConditionalGeneration,
        text_config=text | {"layer_types": ["sliding_attention", "full_attention"]},
        vision_config=siglip_tower() | {"vision_use_head": False},
        mm_tokens_per_image=len(IMAGE),
        image_token_index=IMAGE_TOKEN,
    )
    # It starts as zeros, which would make all image tokens alike.
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model


def prompts(rows):
    inputs = batch(*(row.replace("i", "x") for row in rows))
    is_image = torch.tensor([[mark == "i" for mark in row] for row in rows])
    inputs["input_ids"][is_image] = IMAGE_TOKEN
    pixels = torch.randn("".join(rows).count(IMAGE), 3, 8, 8)
    return inputs | {"token_type_ids": is_image.long(), "pixel_values": pixels}


def text_calls(calls):
    return [call for call in calls if not call.config.vision]


@pytest.mark.parametrize("rows", [LEFT, RIGHT], ids=["left", "right"])
def test_images_arrive_as_prefix_ranges(rows, device):
    inputs = {name: value.to(device) for name, value in prompts(rows).items()}
    with torch.backends.cudnn.flags(enabled=False):  # Its float32 convolutions round to TF32.
        calls = text_calls(compare_forward(*pair(gemma3().to(device)), inputs))
    assert [(call.backend, call.config.use_mm_prefix) for call in calls] == [(device, True)] * 2
    assert not masked(calls)


def test_holes_arrive_as_a_mask():
    assert masked(compare_forward(*pair(gemma3()), prompts(HOLES))) == 2


@pytest.mark.parametrize(("window", "dense"), [(3, 1), (4, 0)])
def test_a_window_that_cuts_an_image_arrives_as_a_mask(window, dense):
    assert masked(compare_forward(*pair(gemma3(window)), prompts(LEFT))) == dense


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_only_the_prompt_needs_ranges(cache):
    calls = compare_generation(*pair(gemma3()), prompts(LEFT), cache_implementation=cache)
    assert [call.config.use_mm_prefix for call in text_calls(calls)] == [True] * 2 + [False] * 10
    assert not masked(calls)
