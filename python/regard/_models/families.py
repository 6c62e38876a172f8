"""The known model types that are one stack of layers, with transformers' defaults for each.

A saved config may leave out any value that equals its default.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from regard._models import decoders, encoders, hybrid, layouts
from regard._models.decoders import Decoder, always
from regard._models.layers import Layer
from regard._models.layouts import CHUNKED, CROSS, FULL, RECURRENT, SLIDING, every, full_every
from regard._models.section import Section

Rule = Callable[[Section], list[Layer]]

# Rules are shared, so each of these is hidden from the rule unless the family's defaults name it.
OPTIONAL_KEYS = (
    "add_cross_attention",
    "alibi",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "head_dim",
    "index_topk",
    "is_decoder",
    "kv_lora_rank",
    "layer_types",
    "new_decoder_architecture",
    "num_key_value_heads",
    "per_layer_config",
    "relative_attention",
    "sliding_window",
    "use_bidirectional_attention",
)


@dataclass(frozen=True)
class Family:
    """How to read a section, and the values that it may leave out."""

    rule: Rule
    defaults: Mapping[str, Any]


def _plain(rule: Rule, layers: int, width: int, heads: int, **more: Any) -> Family:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    return Family(rule, {**sizes, **more})


def _grouped(
    rule: Rule, layers: int, width: int, heads: int, kv_heads: int | None = None, **more: Any
) -> Family:
    """A family that, like Llama, may give the number of key heads and the head size."""
    own = {"num_key_value_heads": kv_heads, "head_dim": None, **more}
    return _plain(rule, layers, width, heads, **own)


def _bart(rule: Rule, layers: int, width: int, heads: int) -> Family:
    sizes = {"layers": layers, "attention_heads": heads}
    halves = {f"{half}_{key}": sizes[key] for half in ("encoder", "decoder") for key in sizes}
    return Family(rule, {"hidden_size": width, "is_encoder_decoder": True, **_CROSS, **halves})


def _window(width: int | None) -> dict[str, Any]:
    """The keys of a family whose `layer_types` may say which layers slide."""
    return {"sliding_window": width, "layer_types": None}


_FULL = Decoder()
_SLIDING = Decoder(every(SLIDING))
_QWEN = Decoder(layouts.qwen)
_MULTI_QUERY = Decoder(traits=decoders.multi_query)
_PATTERNED = Decoder(full_every("sliding_window_pattern"))
_QWEN_NEXT = Decoder(full_every("full_attention_interval", RECURRENT), state=hybrid.gated_delta)

_CROSS: dict[str, Any] = {"is_decoder": False, "add_cross_attention": False}
_EMBEDS: dict[str, Any] = {"use_bidirectional_attention": False}
_QWEN_WINDOW = _window(4096) | {"use_sliding_window": False, "max_window_layers": 28}
_QWEN_VL_WINDOW = _QWEN_WINDOW | {"max_window_layers": 80}
_LATENT: dict[str, Any] = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
_SPARSE = _LATENT | {"index_topk": 2048, "layer_types": None}
_MAMBA: dict[str, Any] = {"mamba_expand": 2, "mamba_d_conv": 4, "mamba_d_state": 16}
_MAMBA2 = _MAMBA | {"mamba_d_state": 256, "mamba_n_groups": 1}
_GATED_DELTA: dict[str, Any] = {
    "head_dim": 256,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}

# Each row: the rule, then the default layers, width, heads and key heads.
# fmt: off
_DECODERS = {
    "bloom": _plain(Decoder(traits=always(has_alibi=True)), 2, 64, 8),
    "cohere": _grouped(_FULL, 40, 8192, 64),
    "cohere2": _grouped(_PATTERNED, 40, 8192, 64, **_window(4096), sliding_window_pattern=4),
    "deepseek_v2": _grouped(_FULL, 32, 4096, 32, **_LATENT),
    "deepseek_v3": _grouped(_FULL, 61, 7168, 128, **_LATENT),
    "deepseek_v32": _grouped(_FULL, 61, 7168, 128, **_SPARSE),
    "falcon": _plain(_MULTI_QUERY, 32, 4544, 71, num_key_value_heads=None, multi_query=True,
                     new_decoder_architecture=False, alibi=False),
    "gemma": _grouped(_FULL, 28, 3072, 16, 16, head_dim=256),
    "gemma2": _grouped(Decoder(full_every(2)), 26, 2304, 8, 4, head_dim=256, **_window(4096),
                       attn_logit_softcapping=50.0),
    "gemma3_text": _grouped(_PATTERNED, 26, 2304, 8, 4, head_dim=256, **_window(4096), **_EMBEDS,
                            sliding_window_pattern=6),
    "gemma4_text": _grouped(Decoder(layouts.gemma4, decoders.gemma4), 30, 2304, 8, 4, head_dim=256,
                            **_window(512), **_EMBEDS, global_head_dim=512, per_layer_config=None),
    "glm4": _grouped(_FULL, 40, 4096, 32, 2, head_dim=128),
    "glm4_moe": _grouped(_FULL, 46, 4096, 96, 8),
    "glm_moe_dsa": _grouped(_FULL, 78, 6144, 64,
                            **_SPARSE | {"qk_nope_head_dim": 192, "v_head_dim": 256}),
    "gpt2": _plain(_FULL, 12, 768, 12, **_CROSS),
    "gpt_bigcode": _plain(_MULTI_QUERY, 12, 768, 12, multi_query=True, **_CROSS),
    "gpt_neox": _plain(_FULL, 44, 6144, 64),
    "gpt_oss": _grouped(Decoder(full_every(2), always(has_sink=True)), 36, 2880, 64, 8,
                        head_dim=64, **_window(128)),
    "gptj": _plain(_FULL, 28, 4096, 16),
    "granite": _grouped(_FULL, 32, 4096, 32),
    "granitemoe": _grouped(_FULL, 32, 4096, 32),
    "llama": _grouped(_FULL, 32, 4096, 32),
    "llama4_text": _grouped(Decoder(layouts.by_rotary(CHUNKED, FULL)), 48, 5120, 40, 8,
                            head_dim=128, layer_types=None, attention_chunk_size=8192,
                            no_rope_layer_interval=4),
    "ministral": _grouped(_SLIDING, 32, 4096, 32, 8, **_window(4096)),
    "ministral3": _grouped(_SLIDING, 34, 4096, 32, 8, head_dim=128, sliding_window=None),
    "mistral": _grouped(_SLIDING, 32, 4096, 32, 8, sliding_window=4096),
    "mixtral": _grouped(_SLIDING, 32, 4096, 32, 8, sliding_window=None),
    "mllama_text_model": _plain(Decoder(layouts.listed_in("cross_attention_layers", CROSS, FULL)),
                                40, 4096, 32, num_key_value_heads=8,
                                cross_attention_layers=[*range(3, 40, 5)]),
    "olmo": _grouped(_FULL, 32, 4096, 32),
    "olmo2": _grouped(_FULL, 32, 4096, 32),
    "olmo3": _grouped(Decoder(full_every(4)), 32, 4096, 32, **_window(4096)),
    "opt": _plain(_FULL, 12, 768, 12),
    "phi": _grouped(_FULL, 24, 2048, 32),
    "phi3": _grouped(_SLIDING, 32, 3072, 32, sliding_window=None),
    "phimoe": _grouped(_SLIDING, 32, 4096, 32, 8, sliding_window=None),
    "qwen2": _grouped(_QWEN, 32, 4096, 32, 32, **_QWEN_WINDOW),
    "qwen2_5_vl_text": _plain(_QWEN, 80, 8192, 64, num_key_value_heads=8, **_QWEN_VL_WINDOW),
    "qwen2_moe": _grouped(Decoder(layouts.qwen2_moe), 24, 2048, 16, 16, **_QWEN_WINDOW),
    "qwen2_vl_text": _plain(_QWEN, 80, 8192, 64, num_key_value_heads=8, **_QWEN_VL_WINDOW),
    "qwen3": _grouped(_QWEN, 32, 4096, 32, 32, head_dim=128, **_QWEN_WINDOW),
    "qwen3_moe": _grouped(_SLIDING, 24, 2048, 32, 4, sliding_window=4096, use_sliding_window=False),
    "qwen3_vl_moe_text": _grouped(_FULL, 24, 2048, 16, 16),
    "qwen3_vl_text": _grouped(_FULL, 32, 4096, 32, 32, head_dim=128),
    "smollm3": _grouped(Decoder(layouts.by_rotary(FULL, SLIDING)), 36, 2048, 16, 4, **_window(None),
                        use_sliding_window=False, no_rope_layer_interval=4),
    "stablelm": _plain(_FULL, 32, 2560, 32, num_key_value_heads=32),
    "starcoder2": _grouped(_SLIDING, 30, 3072, 24, 2, sliding_window=None),
}

_HYBRIDS = {
    "bamba": _grouped(Decoder(layouts.listed_in("attn_layer_indices", FULL, RECURRENT),
                              state=hybrid.mamba2), 32, 4096, 32, 8, **_MAMBA2),
    "falcon_h1": _grouped(Decoder(every(layouts.FULL_AND_RECURRENT), state=hybrid.mamba2),
                          32, 4096, 32, 8, **_MAMBA2, mamba_d_ssm=1024),
    "granitemoehybrid": _grouped(Decoder(every(RECURRENT), state=hybrid.mamba2),
                                 32, 4096, 32, **_MAMBA2, layer_types=None),
    "jamba": _grouped(Decoder(layouts.jamba, state=hybrid.mamba), 32, 4096, 32, 8, **_MAMBA,
                      attn_layer_period=8, attn_layer_offset=4),
    "lfm2": _grouped(Decoder(layouts.lfm2, state=hybrid.short_convolution), 32, 2560, 32, 8,
                     layer_types=None, conv_L_cache=3),
    "nemotron_h": _grouped(Decoder(layouts.nemotron_h, state=hybrid.nemotron_h), 4, 4096, 32, 8,
                           head_dim=128, layer_types=None, hybrid_override_pattern="ME*-",
                           mamba_num_heads=128, mamba_head_dim=64, n_groups=8, ssm_state_size=128,
                           conv_kernel=4, mamba_ssm_cache_dtype="float32"),
    "qwen3_5_moe_text": _grouped(_QWEN_NEXT, 40, 2048, 16, 2, **_GATED_DELTA),
    "qwen3_5_text": _grouped(_QWEN_NEXT, 32, 4096, 16, 4, **_GATED_DELTA),
    "qwen3_next": _grouped(_QWEN_NEXT, 48, 2048, 16, 2, **_GATED_DELTA),
}

_ENCODERS = {
    **dict.fromkeys(("bert", "camembert", "roberta", "xlm-roberta"),
                    _plain(encoders.encoder_only, 12, 768, 12, **_CROSS)),
    **dict.fromkeys(("hubert", "siglip_text_model", "siglip2_text_model", "wav2vec2"),
                    _plain(encoders.encoder_only, 12, 768, 12)),
    "clip_text_model": _plain(encoders.causal_encoder, 12, 512, 8),
    "deberta-v2": _plain(encoders.encoder_only, 24, 1536, 24, relative_attention=False),
    "distilbert": _plain(encoders.encoder_only, 6, 768, 12),
    "electra": _plain(encoders.encoder_only, 12, 256, 4, **_CROSS),
    "modernbert": _plain(encoders.modernbert, 22, 768, 12, **_window(None),
                         local_attention=128, global_attn_every_n_layers=3),
    "mpnet": _plain(encoders.encoder_only, 12, 768, 12, relative_attention=True),
}

_ENCODER_DECODERS = {
    **dict.fromkeys(("bart", "m2m_100", "marian", "mbart", "pegasus"),
                    _bart(encoders.bart, 12, 1024, 16)),
    "mt5": _plain(encoders.t5, 8, 512, 6, head_dim=64),
    "t5": _plain(encoders.t5, 6, 512, 8, head_dim=64),
    "trocr": _bart(encoders.bart_decoder, 12, 1024, 16),
    "whisper": _bart(encoders.bart, 4, 384, 6),
}

_TOWERS = {
    **dict.fromkeys(("clip_vision_model", "dinov2", "siglip_vision_model", "siglip2_vision_model"),
                    _plain(encoders.vision, 12, 768, 12)),
    **dict.fromkeys(("deit", "vit"), _plain(encoders.vision, 12, 768, 12, head_dim=None)),
    **dict.fromkeys(("qwen3_5_moe_vision", "qwen3_5_vision", "qwen3_vl_moe_vision",
                     "qwen3_vl_vision"), _plain(encoders.vision, 27, 1152, 16)),
    "gemma4_vision": _grouped(encoders.vision, 16, 768, 12, 12, head_dim=64),
    "llama4_vision_model": _plain(encoders.vision, 34, 768, 16),
    "mllama_vision_model": _plain(encoders.mllama_vision, 32, 1280, 16, num_global_layers=8),
    "pixtral": _plain(encoders.vision, 24, 1024, 16),
    "qwen2_5_vl_vision": _plain(encoders.windowed_vision, 32, 3584, 16, patch_size=14,
                                spatial_merge_size=2, window_size=112,
                                fullatt_block_indexes=[7, 15, 23, 31]),
    "qwen2_vl_vision": _plain(encoders.qwen2_vision, 32, 3584, 16, embed_dim=1280),
}
# fmt: on

FAMILIES = _DECODERS | _HYBRIDS | _ENCODERS | _ENCODER_DECODERS | _TOWERS
