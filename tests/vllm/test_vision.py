"""Vision encoders, and image tokens in a decoder."""

import numpy as np
import pytest
import torch
import transformers
from engine import assert_same_text, run, run_both, start
from random_models import SPREAD, TEXT, images, qwen_prompts, rename, save, save_qwen, tokenizer

pytestmark = pytest.mark.cpu

ENGINE = {"max_model_len": 512, "limit_mm_per_prompt": {"image": 2, "video": 0}}


@pytest.fixture(scope="module")
def qwen25(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    vision = {"hidden_size": 160, "fullatt_block_indexes": [1]}
    save_qwen(folder, "Qwen2_5_VL", transformers.Qwen2VLVideoProcessor, 14, **vision)
    return folder


@pytest.fixture(scope="module")
def stock_qwen25(qwen25):
    return run(qwen25, qwen_prompts(), regard=False, **ENGINE)


def test_qwen25_vl(qwen25, stock_qwen25):
    ours = run(qwen25, qwen_prompts(), **ENGINE)
    assert_same_text(ours, stock_qwen25)
    windows, whole = (call.query_lengths for call in ours.calls if call.kind == "vision")
    assert max(windows) == 64 < max(whole)
    assert len(whole) == 3


def test_a_traced_encoder(qwen25, stock_qwen25):
    tracing = {"compile_mm_encoder": True, "mode": "DYNAMO_TRACE_ONCE", "backend": "eager"}
    ours = run(qwen25, qwen_prompts(), enforce_eager=False, compilation_config=tracing, **ENGINE)
    assert_same_text(ours, stock_qwen25)
    assert "vision" not in ours.kinds, "the graph calls Regard's operator itself"


def test_qwen3_vl(tmp_path):
    vision = {"hidden_size": 144, "deepstack_visual_indexes": [0]}
    save_qwen(tmp_path, "Qwen3VL", transformers.Qwen3VLVideoProcessor, 16, **vision)
    ours, stock = run_both(tmp_path, qwen_prompts(), **ENGINE)
    assert_same_text(ours, stock)
    assert [len(call.query_lengths) for call in ours.calls if call.kind == "vision"] == [3, 3]


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    config = transformers.Gemma3Config(
        text_config={
            **TEXT,
            "sliding_window": 24,
            "layer_types": ["sliding_attention", "full_attention"],
            "query_pre_attn_scalar": 16,
        },
        vision_config={
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 112,
            "patch_size": 14,
            "vision_use_head": False,
        },
        mm_tokens_per_image=16,
        boi_token_index=3,
        eoi_token_index=4,
        image_token_index=5,
    )
    model = save(folder, transformers.Gemma3ForConditionalGeneration, config)
    # transformers leaves this at zero, which would make all image tokens alike.
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=SPREAD)
    model.save_pretrained(folder)
    # vLLM wants the tower's names as published checkpoints have them.
    rename(folder, "vision_tower.", "vision_tower.vision_model.")
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 112, "width": 112}),
        tokenizer(
            boi_token="<start_of_image>",
            eoi_token="<end_of_image>",
            image_token="<image_soft_token>",
        ),
        image_seq_length=16,
    )
    processor.save_pretrained(folder)
    return folder, model, processor


def test_image_tokens_see_each_other_as_in_transformers(gemma3):
    """vLLM's CPU backend keeps them causal, so it is no reference here."""
    folder, model, processor = gemma3
    text, pictures = "w1 <start_of_image> w2 w3 <start_of_image> w4", images((90, 90), (60, 120))
    prompts = ["w7 w8 w9", {"prompt": text, "multi_modal_data": {"image": pictures}}]
    ours = run(
        folder, prompts, max_model_len=128, max_num_batched_tokens=32, disable_chunked_mm_input=True
    )
    assert any("prefix_ranges" in call.options for call in ours.calls)

    inputs = processor(text=text, images=pictures, return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == ours.outputs[1].prompt_token_ids
    expected = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=12,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    logprobs, tokens = torch.cat(expected.logits).log_softmax(-1).topk(5)
    assert ours.tokens[1] == tokens[:, 0].tolist()
    np.testing.assert_allclose(ours.logprobs[12:], logprobs, rtol=0, atol=1e-3)


def test_an_image_that_could_be_split_leaves_the_decoder_to_vllm(gemma3):
    arguments = {"max_model_len": 128, "max_num_batched_tokens": 32}
    with pytest.raises(ValueError, match="pass --disable-chunked-mm-input"):
        run(gemma3[0], attention_backend="CUSTOM", **arguments)
    result = start(gemma3[0], ["w7 w8 w9"], **arguments)
    assert (result.kinds, result.stock_calls) == ({}, 2 * 12)


def test_the_encoders_backend_is_chosen_apart(qwen25, stock_qwen25):
    mixed = start(qwen25, qwen_prompts(), mm_encoder_attn_backend="TORCH_SDPA", **ENGINE)
    assert_same_text(mixed, stock_qwen25)
    assert set(mixed.kinds) == {"decoder"}
    mixed = start(qwen25, qwen_prompts(), attention_backend="CPU_ATTN", **ENGINE)
    assert set(mixed.kinds) == {"vision"}
