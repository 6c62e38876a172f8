"""Sounds and images, on either platform."""

import numpy as np
import pytest
import torch
import transformers
from engine import ON_GPU, graphs, run, run_both
from random_models import TEXT, images, qwen_prompts, save, save_qwen, tokenizer


def error(output, logits):
    """Of each step's best log-probabilities. `logits` end with those after the last token."""
    steps = output.outputs[0].logprobs
    exact = logits[0, -len(steps) - 1 : -1].log_softmax(-1)
    pairs = zip(exact, steps, strict=True)
    return np.mean([abs(p.logprob - float(row[t])) for row, step in pairs for t, p in step.items()])


@torch.no_grad()
def test_whisper(tmp_path):
    config = transformers.WhisperConfig(
        vocab_size=256,
        d_model=128,
        encoder_ffn_dim=128,
        decoder_ffn_dim=128,
        encoder_layers=2,
        encoder_attention_heads=2,
        init_std=0.1,
        decoder_layers=2,
        decoder_attention_heads=2,
        decoder_start_token_id=1,
        pad_token_id=0,
        bos_token_id=0,
        eos_token_id=0,
        begin_suppress_tokens=None,
    )
    model = save(tmp_path, transformers.WhisperForConditionalGeneration, config)
    words = ["<|endoftext|>", "<|startoftranscript|>", *(f"w{n}" for n in range(254))]
    listener = transformers.WhisperFeatureExtractor()
    speller = transformers.WhisperTokenizer({word: n for n, word in enumerate(words)}, [])
    transformers.WhisperProcessor(listener, speller).save_pretrained(tmp_path)
    sounds = [np.random.default_rng(n).normal(0, 0.1, 16_000 * n).astype("f") for n in (1, 3, 2)]
    prompts = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (sound, 16_000)}},
            "decoder_prompt": {"prompt_token_ids": [1, 7, 9]},
        }
        for sound in sounds
    ]
    arguments = {"max_num_batched_tokens": 4096, **graphs("FULL_DECODE_ONLY")}
    heard = listener(sounds, sampling_rate=16_000, return_tensors="pt").input_features

    def mean_error(result):
        said = [[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in result.outputs]
        logits = model(heard, decoder_input_ids=torch.tensor(said)).logits
        return np.mean([error(*pair) for pair in zip(result.outputs, logits[:, None], strict=True)])

    ours, stock = run_both(tmp_path, prompts, **arguments)
    assert mean_error(ours) < 1.5 * mean_error(stock) + 1e-5 < 0.1
    assert set(ours.kinds) == {"vision", "decoder", "encoder_decoder"}


@torch.no_grad()
@pytest.mark.parametrize("window", [24, 128], ids=["longer_than_the_window", "within_it"])
def test_gemma4s_images(tmp_path, window):
    """Their tokens see each other in the layers with a window, as far back as that goes."""
    special = {
        f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "image", "boa", "eoa", "audio")
    }
    config = transformers.Gemma4Config(
        text_config={
            **TEXT,
            "vocab_size": 272,
            "head_dim": 64,
            "global_head_dim": 128,
            "initializer_range": 0.05,
            "sliding_window": window,
            "layer_types": ["sliding_attention", "full_attention"],
            "hidden_size_per_layer_input": 0,
            "use_bidirectional_attention": "vision",
            "tie_word_embeddings": False,
        },
        vision_config={
            "hidden_size": 128,
            "intermediate_size": 64,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "default_output_length": 70,
        },
        **{f"{name}_id": 3 + n for n, name in enumerate(special)},
        video_token_id=256,
        tie_word_embeddings=False,
    )
    model = save(tmp_path, transformers.Gemma4ForConditionalGeneration, config)
    for layer in model.model.language_model.layers:  # Its scores have no scale, and are too sharp.
        layer.self_attn.q_norm.weight.fill_(0.2)
    model.save_pretrained(tmp_path)
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70),
        tokenizer(**special),
        transformers.Gemma4VideoProcessor(),
        image_seq_length=70,
    )
    processor.save_pretrained(tmp_path)
    text, pictures = "w1 <image> w2 w3 <image> w4", images((90, 90), (60, 120))
    ours = run(
        tmp_path,
        ["w7 w8 w9", {"prompt": text, "multi_modal_data": {"image": pictures}}],
        max_model_len=256,
        disable_chunked_mm_input=True,
        limit_mm_per_prompt={"image": 2, "video": 0, "audio": 0},
        **graphs("FULL_DECODE_ONLY"),
    )
    output, inputs = ours.outputs[1], processor(text=text, images=pictures, return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == output.prompt_token_ids
    made = torch.tensor([output.outputs[0].token_ids])
    inputs["input_ids"] = torch.cat([inputs["input_ids"], made], dim=1)
    inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], 0 * made], dim=1)
    del inputs["attention_mask"]
    assert error(output, model(**inputs).logits) < (0.015 if ON_GPU else 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("captured", [False, True], ids=["eager", "in_graphs"])
def test_a_vision_tower(tmp_path, captured):
    vision = {"hidden_size": 144, "deepstack_visual_indexes": [0], "initializer_range": 0.05}
    save_qwen(tmp_path, "Qwen3VL", transformers.Qwen3VLVideoProcessor, 16, **vision)
    arguments = graphs("FULL_DECODE_ONLY", cudagraph_mm_encoder=captured)
    arguments |= {"max_model_len": 512, "limit_mm_per_prompt": {"image": 2, "video": 0}}
    ours, stock = run_both(tmp_path, qwen_prompts(), sampling={"max_tokens": 1}, **arguments)
    np.testing.assert_allclose(ours.logprobs, stock.logprobs, rtol=0, atol=0.3)
    assert any("regard" in name and "rotary" in name for name in ours.kernels)
    towers = [call for call in ours.calls if call.kind == "vision"]
    assert bool(towers) != captured
    assert all("max_seqlen_q" in call.options for call in towers)
