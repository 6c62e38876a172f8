"""Small random models, and the padding that they are tested with."""

import transformers

from .support import DECODER, SMALL, VOCABULARY, build, llama

UNPADDED = ("xxxxxxxxx", "xxxxxxxxx")
LEFT = ("xxxxxxxxx", "...xxxxxx", "........x")
RIGHT = ("xxxxxxxxx", "xxxxxx...", "x........")
BOTH = (".xxxxxxx.", "...xxx...", ".........")
HOLES = ("xxxxxxxxx", "xx..xxx.x")

PADDINGS = {"no": UNPADDED, "left": LEFT, "right": RIGHT, "both": BOTH}

GPT2 = {name: value for name, value in SMALL.items() if name != "intermediate_size"}
# Keys are wider than values, as in the full model.
LATENT = SMALL | {"num_key_value_heads": 4, "first_k_dense_replace": 2}
LATENT |= {"kv_lora_rank": 16, "q_lora_rank": 16}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}

MODELS = {
    "llama": llama,
    "mistral": lambda: build(transformers.MistralForCausalLM, **DECODER, sliding_window=4),
    "gemma2": lambda: build(
        transformers.Gemma2ForCausalLM,
        **DECODER,
        sliding_window=4,
        attn_logit_softcapping=1.0,
        query_pre_attn_scalar=9,
    ),
    "gpt-oss": lambda: build(
        transformers.GptOssForCausalLM,
        **DECODER,
        sliding_window=4,
        num_local_experts=2,
        num_experts_per_tok=2,
    ),
    "gpt2": lambda: build(transformers.GPT2LMHeadModel, **GPT2),
    "deepseek-v3": lambda: build(transformers.DeepseekV3ForCausalLM, **LATENT),
    "bert": lambda: build(transformers.BertModel, **SMALL),
    "modernbert": lambda: build(
        transformers.ModernBertModel, **SMALL, local_attention=4, cls_token_id=1, sep_token_id=1
    ),
}
DECODERS = ["llama", "mistral", "gemma2", "gpt-oss", "gpt2", "deepseek-v3"]


def bart():
    return build(
        transformers.BartForConditionalGeneration,
        vocab_size=VOCABULARY,
        d_model=32,
        encoder_layers=1,
        decoder_layers=1,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        init_std=0.3,
    )


def t5():
    settings = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    settings |= {"vocab_size": VOCABULARY, "decoder_start_token_id": 0}
    return build(transformers.T5ForConditionalGeneration, **settings)


def whisper():
    settings = {"vocab_size": VOCABULARY, "d_model": 32, "init_std": 0.3, "num_mel_bins": 8}
    for side in ("encoder", "decoder"):
        settings |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    settings |= {"max_source_positions": 10, "max_target_positions": 32}
    settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    settings |= {"decoder_start_token_id": 1, "begin_suppress_tokens": None}
    return build(transformers.WhisperForConditionalGeneration, **settings)


def siglip_tower(image_size=8):
    """The settings of a tower that cuts an image into patches of 2 × 2."""
    settings = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    return settings | {"num_attention_heads": 2, "image_size": image_size, "patch_size": 2}
