"""Small random models against eager attention, for each way that a model shapes its attention."""

import pytest
import torch
import transformers

import regard.transformers

from .support import (
    DECODER,
    SMALL,
    VOCABULARY,
    assert_close,
    batch,
    build,
    compare_forward,
    compare_generation,
    llama,
    masked,
    pair,
)

UNPADDED = ("xxxxxxxxx", "xxxxxxxxx")
LEFT = ("xxxxxxxxx", "...xxxxxx", "........x")
RIGHT = ("xxxxxxxxx", "xxxxxx...", "x........")
BOTH = (".xxxxxxx.", "...xxx...", ".........")
HOLES = ("xxxxxxxxx", "xx..xxx.x")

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
    "bert": lambda: build(transformers.BertModel, **SMALL),
    "modernbert": lambda: build(
        transformers.ModernBertModel, **SMALL, local_attention=4, cls_token_id=1, sep_token_id=1
    ),
}
DECODERS = ["llama", "mistral", "gemma2", "gpt-oss"]


@pytest.mark.parametrize("rows", [UNPADDED, LEFT, RIGHT, BOTH], ids=["no", "left", "right", "both"])
@pytest.mark.parametrize("name", MODELS)
def test_padding_arrives_as_lengths(name, rows):
    assert not masked(compare_forward(*pair(MODELS[name]()), batch(*rows)))


@pytest.mark.parametrize("name", MODELS)
def test_holes_arrive_as_a_mask(name):
    assert masked(compare_forward(*pair(MODELS[name]()), batch(*HOLES))) == 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
def test_generation_from_left_padding(name, cache):
    eager, ours = pair(MODELS[name]())
    assert not masked(compare_generation(eager, ours, batch(*LEFT), cache_implementation=cache))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_generation_past_holes(name, cache):
    eager, ours = pair(MODELS[name]())
    assert masked(compare_generation(eager, ours, batch(*HOLES), cache_implementation=cache))


@pytest.mark.parametrize(
    ("name", "flag"),
    [("mistral", "has_window"), ("gemma2", "has_softcap"), ("gpt-oss", "has_sink")],
)
def test_features_reach_regard(name, flag):
    calls = compare_forward(*pair(MODELS[name]()), batch(*UNPADDED))
    assert getattr(calls[0].config, flag)


@pytest.mark.parametrize("rows", [UNPADDED, LEFT, RIGHT, BOTH], ids=["no", "left", "right", "both"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
@torch.no_grad()
def test_a_prompt_fed_in_parts_keeps_its_alignment(name, static, rows):
    eager, ours = pair(MODELS[name]())
    inputs = batch(*rows)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    cache_class = transformers.StaticCache if static else transformers.DynamicCache
    cache = cache_class(config=ours.config, **({"max_cache_len": 16} if static else {}))
    with regard.transformers.record() as calls:
        parts = [
            ours(ids[:, start:stop], attention_mask=mask[:, :stop], past_key_values=cache).logits
            for start, stop in [(0, 2), (2, 5), (5, 8), (8, 9)]
        ]
    assert_close(torch.cat(parts, 1)[mask.bool()], eager(**inputs).logits[mask.bool()])
    assert not masked(calls)


@torch.no_grad()
def test_unused_slots_of_a_static_cache_are_never_read():
    eager, ours = pair(llama())
    ids = batch(*UNPADDED)["input_ids"]
    cache = transformers.StaticCache(config=ours.config, max_cache_len=16)
    ours(ids[:, :5], past_key_values=cache)
    for layer in cache.layers:
        layer.keys[:, :, 5:] = layer.values[:, :, 5:] = torch.nan
    assert_close(ours(ids[:, 5:], past_key_values=cache).logits, eager(ids).logits[:, 5:])


def test_generation_with_a_compiled_step():
    eager, ours = pair(llama())
    # generate compiles a static cache's steps by itself on a GPU; this asks for that on the CPU.
    compiling = transformers.CompileConfig(backend="eager", mode=None)
    compiling._compile_all_devices = True
    ours.generation_config.compile_config = compiling
    calls = compare_generation(eager, ours, batch(*LEFT), cache_implementation="static")
    assert len(calls) == 2 * 6
    assert not masked(calls)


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


@pytest.mark.parametrize("rows", [LEFT, RIGHT], ids=["left", "right"])
def test_cross_attention_keeps_queries_where_the_source_has_padding(rows):
    # Source and target are equally long, so only the layer's role tells this from self attention.
    inputs = batch(*rows) | {"decoder_input_ids": batch(*["x" * 9] * 3)["input_ids"]}
    calls = compare_forward(*pair(bart()), inputs, real=...)
    assert [call.config.attn_type for call in calls] == ["encoder", "decoder", "encoder_decoder"]
    assert not masked(calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_beam_search_with_cross_attention(cache):
    settings = {"num_beams": 2, "cache_implementation": cache}
    assert not masked(compare_generation(*pair(bart()), batch(*RIGHT), **settings))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("rows", [UNPADDED, LEFT], ids=["no", "left"])
def test_position_bias(rows, cache):
    eager, ours = t5(), regard.transformers.enable(t5())
    assert masked(compare_generation(eager, ours, batch(*rows), cache_implementation=cache))


def test_chunked_attention_arrives_as_a_mask():
    model = build(
        transformers.Llama4ForCausalLM,
        **DECODER,
        intermediate_size_mlp=64,
        attention_chunk_size=4,
        moe_layers=[],
    )
    assert masked(compare_forward(*pair(model), batch(*LEFT))) == 2


def test_an_overlay_arrives_as_a_mask():
    settings = DECODER | {"sliding_window": 4, "use_bidirectional_attention": True}
    model = build(transformers.Gemma3TextModel, **settings)
    assert masked(compare_forward(*pair(model), batch(*RIGHT))) == 2


def test_a_decoder_made_bidirectional():
    calls = compare_forward(*pair(llama()), batch(*UNPADDED) | {"is_causal": False})
    assert not any(call.config.causal for call in calls)


@pytest.mark.parametrize("boolean", [False, True])
@torch.no_grad()
def test_a_users_own_mask_is_the_whole_rule(boolean):
    eager, ours = pair(MODELS["mistral"]())
    ids = batch(*UNPADDED)["input_ids"]
    visible = (torch.rand(2, 1, 9, 9) < 0.5) | torch.eye(9, dtype=torch.bool)
    additive = torch.where(visible, 0, torch.finfo(torch.float32).min)
    actual = ours(ids, attention_mask=visible if boolean else additive).logits
    assert_close(actual, eager(ids, attention_mask=additive).logits)


@pytest.mark.parametrize("by_offsets", [False, True], ids=["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
@torch.no_grad()
def test_packed_sequences_do_not_see_each_other(name, by_offsets):
    eager, ours = pair(MODELS[name]())
    ids = batch("x" * 9)["input_ids"]
    packing = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]]), "use_cache": by_offsets}
    if by_offsets:
        offsets = torch.tensor([0, 3, 9])
        packing |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        packing |= {"max_length_q": 6, "max_length_k": 6}
    with regard.transformers.record() as calls:
        actual = ours(ids, **packing).logits
    assert_close(actual, torch.cat([eager(part).logits for part in ids.split([3, 6], 1)], 1))
    assert not masked(calls)


def test_each_row_may_be_packed_in_its_own_way():
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5, 6, 7, 8]])
    inputs = {"input_ids": batch(*UNPADDED)["input_ids"], "position_ids": positions}
    assert not masked(compare_forward(*pair(llama()), inputs | {"use_cache": False}, real=...))


@pytest.mark.parametrize("rows", [UNPADDED, LEFT], ids=["no", "left"])
def test_sparse_indices_from_a_model_that_reads_its_mask(rows):
    model = build(
        transformers.DeepseekV32ForCausalLM,
        **SMALL,
        num_key_value_heads=4,
        first_k_dense_replace=2,
        kv_lora_rank=16,
        q_lora_rank=16,
        qk_rope_head_dim=8,
        qk_nope_head_dim=8,
        v_head_dim=8,
        index_head_dim=16,
        index_n_heads=8,
        index_topk=3,
    )
    assert all(call.config.use_sparse for call in compare_forward(*pair(model), batch(*rows)))
