"""A small config.json for any model type, which leaves the layer layout to the defaults."""

from transformers import CONFIG_MAPPING

from .observe import SIDE, SOURCE_TOKENS

PATCH = 2
# Sizes differ from each other and from any default, so that reading the wrong key shows.
SMALL = {
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers"], 7),
    **dict.fromkeys(["hidden_size", "n_embd", "d_model", "dim", "embed_dim"], 96),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads", "num_heads"], 4),
    **dict.fromkeys(["attention_heads", "encoder_attention_heads"], 4),
    **dict.fromkeys(["num_key_value_heads"], 2),
    **dict.fromkeys(["depth", "encoder_layers", "num_decoder_layers", "num_global_layers"], 3),
    "decoder_layers": 2,
    "decoder_attention_heads": 6,
    "d_kv": 16,
    "sliding_window": 5,
    "local_attention": 6,
    "attention_chunk_size": 8,
    "max_window_layers": 3,
    "cross_attention_layers": [1, 4],
    "attn_layer_indices": [1, 4],
    "full_attn_idxs": [1, 4],
    # Latent attention.
    "kv_lora_rank": 40,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
    "index_topk": 6,
    "index_n_heads": 2,
    "index_head_dim": 16,
    # Images and sound.
    "patch_size": PATCH,
    "image_size": SIDE * PATCH,
    "window_size": 4 * PATCH,
    "fullatt_block_indexes": [1],
    "deepstack_visual_indexes": [0],
    "intermediate_layers_indices": [0],
    "max_source_positions": SOURCE_TOKENS,
    "conv_dim": [8] * 7,
    # The rest only keeps the model small.
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input", "max_position_embeddings"], 64),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "intermediate_size_mlp"], 16),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size", "d_ff"], 16),
    **dict.fromkeys(["moe_shared_expert_intermediate_size", "ffn_dim", "hidden_dim"], 16),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "out_hidden_size"], 16),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 2),
    **dict.fromkeys(["num_experts_per_tok", "n_group", "topk_group", "n_groups"], 1),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "linear_num_value_heads"], 4),
    **dict.fromkeys(["mamba_d_state", "ssm_state_size", "mamba_chunk_size", "chunk_size"], 8),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_head_dim"], 8),
    "linear_num_key_heads": 2,
    "mamba_d_ssm": 32,
    "rotary_dim": 8,
}

_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 4, 4]}}
_LATENT = {"num_key_value_heads": 4}
PARTICULAR = {
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"], _LATENT),
    **dict.fromkeys(["qwen2_vl_text", "qwen2_5_vl_text"], _MROPE),
    "ministral": {"head_dim": 16},
    "qwen2_vl_vision": {"hidden_size": 16},
    "granitemoehybrid": {"layer_types": ["mamba", "attention", *["mamba"] * 5]},
    "llama4_vision_model": {
        "intermediate_size": 384,
        "projector_input_dim": 16,
        "projector_output_dim": 16,
    },
    "trocr": {"architectures": ["TrOCRForCausalLM"], "add_cross_attention": True},
    "vision-encoder-decoder": {"architectures": ["VisionEncoderDecoderModel"]},
    "speech-encoder-decoder": {"architectures": ["SpeechEncoderDecoderModel"]},
    "encoder-decoder": {"architectures": ["EncoderDecoderModel"]},
}
_HALVES = {
    "encoder-decoder": ("bert", "bert"),
    "speech-encoder-decoder": ("wav2vec2", "gpt2"),
    "vision-encoder-decoder": ("vit", "trocr"),
}


def small_config(model_type):
    config = {"model_type": model_type, **PARTICULAR.get(model_type, {})}
    if model_type in _HALVES:
        encoder, decoder = map(small_config, _HALVES[model_type])
        decoder |= {"is_decoder": True, "add_cross_attention": True}
        return config | {"encoder": encoder, "decoder": decoder}
    config_class = CONFIG_MAPPING[model_type]
    default = config_class()
    for key in ("text_config", "vision_config"):
        if key in config_class.sub_configs:
            part = getattr(default, key) or config_class.sub_configs[key]
            config[key] = small_config(part.model_type)
    return {key: SMALL[key] for key in default.to_dict() if key in SMALL} | config
