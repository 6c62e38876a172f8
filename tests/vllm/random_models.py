"""Small models with random weights, saved as vLLM loads them."""

import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

VOCABULARY = 256
# Weights this large make attention sharp, so that a wrong mask or score changes the result.
SPREAD = 0.15
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": SPREAD,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def save(folder, model_class, config):
    torch.manual_seed(0)
    model = model_class(config).eval()
    model.save_pretrained(folder)
    return model


def rename(folder, old, new):
    file = folder / "model.safetensors"
    weights = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file({name.replace(old, new): w for name, w in weights.items()}, file)


def token_prompts(*lengths):
    random = np.random.default_rng(0)
    return [{"prompt_token_ids": random.integers(3, VOCABULARY, n).tolist()} for n in lengths]


def images(*sizes):
    random = np.random.default_rng(0)
    return [Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8)) for size in sizes]


def tokenizer(**special):
    """The words are w0, w1 and so on. `special` names more tokens, which are numbered from 3."""
    words = ["<pad>", "<bos>", "<eos>", *special.values()]
    words += ["\n" * count for count in range(1, 5)]  # Gemma 3 puts them around an image.
    words += [f"w{i}" for i in range(VOCABULARY - len(words))]
    inner = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "w0"))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+|\S+"), "removed", invert=True)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        extra_special_tokens=special,
    )


QWEN_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"


def save_qwen(folder, family, video_processor, patch_size, **vision):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
    config = getattr(transformers, f"{family}Config")(
        text_config={**TEXT, "rope_parameters": rope},
        vision_config={
            "depth": 2,
            "num_heads": 2,
            "intermediate_size": 64,
            "out_hidden_size": TEXT["hidden_size"],
            "patch_size": patch_size,
            "initializer_range": SPREAD,
            **vision,
        },
        **{f"{name}_id": 3 + i for i, name in enumerate(QWEN_TOKENS)},
    )
    save(folder, getattr(transformers, f"{family}ForConditionalGeneration"), config)
    pixels = {"patch_size": patch_size, "size": {"shortest_edge": 64**2, "longest_edge": 256**2}}
    getattr(transformers, f"{family}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(**pixels),
        video_processor=video_processor(**pixels),
        tokenizer=tokenizer(**QWEN_TOKENS),
    ).save_pretrained(folder)


def qwen_prompts():
    first, second, third = images((170, 230), (100, 70), (130, 130))
    return [
        {
            "prompt": f"w1 w2 {QWEN_IMAGE} w3 {QWEN_IMAGE} w4",
            "multi_modal_data": {"image": [first, second]},
        },
        {"prompt": f"{QWEN_IMAGE} w5", "multi_modal_data": {"image": third}},
    ]
