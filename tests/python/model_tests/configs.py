"""Configs with the attention sizes of published models, written in the form that those have."""


def _stack(model_type, layers, width, heads, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return {"model_type": model_type, **sizes, **more}


_BF16 = {"torch_dtype": "bfloat16"}
_LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}

BERT = _stack("bert", 12, 768, 12, architectures=["BertForMaskedLM"])
MODERNBERT = _stack("modernbert", 22, 768, 12, local_attention=128, global_attn_every_n_layers=3)
WHISPER = {
    "model_type": "whisper",
    "d_model": 1280,
    "encoder_layers": 32,
    "encoder_attention_heads": 20,
    "decoder_layers": 4,
    "decoder_attention_heads": 20,
    "num_hidden_layers": 32,
    "torch_dtype": "float16",
}
LLAMA = _stack("llama", 32, 4096, 32, num_key_value_heads=8, **_BF16)
GEMMA3 = {
    "model_type": "gemma3",
    "architectures": ["Gemma3ForConditionalGeneration"],
    # The heads and their size are the defaults, and so are not saved.
    "text_config": {"hidden_size": 2560, "num_hidden_layers": 34, "sliding_window": 1024},
    "vision_config": _stack("siglip_vision_model", 27, 1152, 16),
    **_BF16,
}
GPT_OSS = _stack("gpt_oss", 24, 2880, 64, num_key_value_heads=8, head_dim=64, **_BF16) | {
    "sliding_window": 128,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
}
DEEPSEEK_V3 = _stack("deepseek_v3", 61, 7168, 128, num_key_value_heads=128, **_LATENT, **_BF16)
DEEPSEEK_V32 = DEEPSEEK_V3 | {"model_type": "deepseek_v32", "index_topk": 2048}
BAMBA = _stack("bamba", 32, 4096, 32, num_key_value_heads=8, **_BF16) | {
    "attn_layer_indices": [9, 18, 27],
    "mamba_d_conv": 4,
    "mamba_d_state": 128,
    "mamba_expand": 2,
    "mamba_n_groups": 1,
}
QWEN2_5_VL = _stack("qwen2_5_vl", 28, 3584, 28, num_key_value_heads=4, **_BF16) | {
    "sliding_window": 32768,
    "use_sliding_window": False,
    "vision_config": {
        "depth": 32,
        "hidden_size": 1280,
        "num_heads": 16,
        "patch_size": 14,
        "spatial_merge_size": 2,
        "window_size": 112,
        "fullatt_block_indexes": [7, 15, 23, 31],
    },
}
QWEN3_VL = {
    "model_type": "qwen3_vl",
    "text_config": _stack("qwen3_vl_text", 36, 2560, 32, num_key_value_heads=8, head_dim=128)
    | {"dtype": "bfloat16"},
    "vision_config": {"model_type": "qwen3_vl", "depth": 27, "hidden_size": 1152, "num_heads": 16},
}
