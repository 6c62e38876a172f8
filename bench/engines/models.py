"""Each function saves a model's description, and returns its engine's arguments."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = 32_000  # Fewer than the models have, which would time the same product on both sides.
LONGEST = 8704
CACHED_TOKENS = 86_000
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
COMMON = {"vocab_size": WORDS, "max_position_embeddings": 32_768, "dtype": "bfloat16"}


def llama(folder: Path, cache_bytes: int = 2) -> dict[str, Any]:
    """Llama 3 8B's layers."""
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**COMMON, **shape, architectures=["LlamaForCausalLM"])
    config.save_pretrained(folder)
    return {"kv_cache_memory_bytes": CACHED_TOKENS * 32 * 2 * 8 * 128 * cache_bytes}


def llama_fp8(folder: Path) -> dict[str, Any]:
    return llama(folder, 1) | {"kv_cache_dtype": "fp8"}


def latent(folder: Path) -> dict[str, Any]:
    """DeepSeek-V2-Lite's attention, between dense layers."""
    transformers.DeepseekV3Config(
        **COMMON,
        hidden_size=2048,
        intermediate_size=10944,
        num_hidden_layers=27,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=None,
        first_k_dense_replace=27,
        architectures=["DeepseekV3ForCausalLM"],
    ).save_pretrained(folder)
    return {"kv_cache_memory_bytes": CACHED_TOKENS * 27 * 576 * 2}


def tower(folder: Path) -> dict[str, Any]:
    """Qwen3-VL-8B's tower, before four small layers."""
    special = {
        "vision_start_token": "<|vision_start|>",
        "image_token": "<|image_pad|>",
        "vision_end_token": "<|vision_end|>",
        "video_token": "<|video_pad|>",
    }
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20]}
    text = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 4}
    text |= {"num_attention_heads": 8, "num_key_value_heads": 2}
    transformers.Qwen3VLConfig(
        text_config={**COMMON, **text, "rope_parameters": rope | {"mrope_interleaved": True}},
        vision_config={"out_hidden_size": 1024},
        architectures=["Qwen3VLForConditionalGeneration"],
        **{f"{name}_id": 1 + n for n, name in enumerate(special)},
    ).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({w: n for n, w in enumerate(["a", *special.values()])}, "a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    pixels = {"patch_size": 16, "size": {"shortest_edge": 64**2, "longest_edge": 2048**2}}
    transformers.Qwen3VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**pixels),
        video_processor=transformers.Qwen3VLVideoProcessor(**pixels),
        tokenizer=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, extra_special_tokens=special
        ),
    ).save_pretrained(folder)
    return {
        "skip_tokenizer_init": False,
        "kv_cache_memory_bytes": 1 << 28,
        "limit_mm_per_prompt": {"image": 1, "video": 0},
        "mm_processor_cache_gb": 0,
    }


MODELS: dict[str, Callable[[Path], dict[str, Any]]] = {
    "llama": llama,
    "llama-fp8": llama_fp8,
    "latent": latent,
    "tower": tower,
}
