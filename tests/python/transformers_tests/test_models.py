"""Small random models against eager attention, for each way that a model shapes its attention."""

import pytest
import torch
import transformers

import regard.transformers

from .models import (
    DECODERS,
    GPT2,
    HOLES,
    LATENT,
    LEFT,
    MODELS,
    PADDINGS,
    RIGHT,
    UNPADDED,
    bart,
    siglip_tower,
    t5,
    whisper,
)
from .support import (
    DECODER,
    SMALL,
    assert_close,
    batch,
    build,
    compare_forward,
    compare_generation,
    llama,
    masked,
    pair,
    spy_on,
)


@pytest.mark.parametrize("rows", PADDINGS.values(), ids=PADDINGS)
@pytest.mark.parametrize("name", MODELS)
def test_padding_arrives_as_lengths(name, rows):
    calls = compare_forward(*pair(MODELS[name]()), batch(*rows))
    assert [call.backend for call in calls] == ["cpu"] * 2
    assert not masked(calls)


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_common_masks_would_reach_an_h100s_tuned_kernel(name):
    model = regard.transformers.enable(MODELS[name]().bfloat16())
    offsets = torch.tensor([0, 3, 9])
    with regard.transformers.record() as calls:
        for rows in PADDINGS.values():
            model(**batch(*rows))
        model(batch("x" * 9)["input_ids"], cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
        if name in DECODERS:
            for cache in ("dynamic", "static"):
                model.generate(**batch(*LEFT), max_new_tokens=2, cache_implementation=cache)
    assert {regard.select(call.config, "cuda:sm90").backend for call in calls} == {"hopper"}


@pytest.mark.parametrize(("name", "kinds"), [("llama", 1), ("bert", 1), ("gemma2", 2)])
def test_a_pass_plans_once_for_each_kind_of_layer(name, kinds, monkeypatch):
    model = MODELS[name]()
    settings = model.config.to_dict() | {"num_hidden_layers": 4, "layer_types": None}
    eager, ours = pair(build(type(model), **settings))
    plans = spy_on("plan", monkeypatch)
    for rows in (LEFT, RIGHT):  # The same shapes, so a stale plan would still run.
        assert len(compare_forward(eager, ours, batch(*rows))) == 4
    assert len(plans) == 2 * kinds


def test_layers_that_differ_in_scale_do_not_share_a_plan():
    model = build(transformers.GPT2LMHeadModel, **GPT2, scale_attn_by_inverse_layer_idx=True)
    compare_forward(*pair(model), batch(*LEFT))


@pytest.mark.parametrize("name", MODELS)
def test_holes_arrive_as_a_mask(name):
    assert masked(compare_forward(*pair(MODELS[name]()), batch(*HOLES))) == 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
def test_generation_from_left_padding(name, cache):
    eager, ours = pair(MODELS[name]())
    assert not masked(compare_generation(eager, ours, batch(*LEFT), cache_implementation=cache))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", DECODERS)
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


@pytest.mark.parametrize("rows", PADDINGS.values(), ids=PADDINGS)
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
@pytest.mark.parametrize(
    "rows", [UNPADDED, LEFT, RIGHT, HOLES], ids=["no", "left", "right", "holes"]
)
def test_position_bias(rows, cache):
    assert masked(compare_generation(*pair(t5()), batch(*rows), cache_implementation=cache))


@pytest.mark.parametrize("rows", [LEFT, RIGHT, HOLES], ids=["left", "right", "holes"])
def test_position_bias_with_a_padded_target(rows):
    inputs = batch(*rows)
    inputs |= {f"decoder_{name}": value for name, value in inputs.items()}
    compare_forward(*pair(t5()), inputs)


def test_right_padding_does_not_copy_the_bias_for_each_row(monkeypatch):
    plans = spy_on("plan", monkeypatch)
    regard.transformers.enable(t5()).encoder(**batch(*RIGHT))
    assert [(len(x["mask"]), x["seq_lens"].tolist()) for x in plans] == [(1, [9, 6, 1])] * 2


def speech(count):
    return {"input_features": torch.randn(count, 8, 20, generator=torch.Generator().manual_seed(3))}


@pytest.mark.parametrize("rows", [LEFT, RIGHT, HOLES], ids=["left", "right", "holes"])
def test_whisper_with_a_padded_prompt(rows):
    prompt = batch(*rows)
    inputs = speech(len(rows)) | {f"decoder_{name}": value for name, value in prompt.items()}
    calls = compare_forward(*pair(whisper()), inputs, real=prompt["attention_mask"].bool())
    assert masked(calls) == (rows is HOLES)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_whisper_generates(cache):
    assert not masked(compare_generation(*pair(whisper()), speech(2), cache_implementation=cache))


@pytest.mark.parametrize("rows", [LEFT, RIGHT, HOLES], ids=["left", "right", "holes"])
@pytest.mark.filterwarnings("ignore:.*without Regard. MultiheadAttention")
@torch.no_grad()
def test_siglip(rows):
    eager, ours = pair(
        build(
            transformers.SiglipModel,
            text_config=SMALL,
            vision_config=siglip_tower() | {"hidden_size": 64},
        )
    )
    inputs = batch(*rows) | {"pixel_values": torch.randn(2, 3, 8, 8)}
    with regard.transformers.record() as calls:
        actual = ours(**inputs)
    expected = eager(**inputs)
    for part in ("text_model_output", "vision_model_output"):
        assert_close(actual[part].last_hidden_state, expected[part].last_hidden_state)
    assert_close(actual.logits_per_image, expected.logits_per_image)
    assert [call.config.vision for call in calls] == [True, True, False, False]
    assert masked(calls) == (2 if rows is HOLES else 0)


def test_chunked_attention_arrives_as_a_mask():
    model = build(
        transformers.Llama4ForCausalLM,
        **DECODER,
        intermediate_size_mlp=64,
        attention_chunk_size=4,
        moe_layers=[],
    )
    assert masked(compare_forward(*pair(model), batch(*LEFT))) == 2


def test_a_bidirectional_gemma():
    settings = DECODER | {"sliding_window": 4, "use_bidirectional_attention": True}
    calls = compare_forward(*pair(build(transformers.Gemma3TextModel, **settings)), batch(*RIGHT))
    assert not any(call.config.causal for call in calls)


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
@pytest.mark.parametrize("name", MODELS)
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
        actual = ours(ids, **packing)[0]
    if by_offsets or name not in ("gpt-oss", "bert", "modernbert"):
        assert_close(actual, torch.cat([eager(part)[0] for part in ids.split([3, 6], 1)], 1))
    else:  # Whether these look for packing in position ids depends on the release.
        assert_close(actual, eager(ids, **packing)[0])
    assert not masked(calls)


def test_each_row_may_be_packed_in_its_own_way():
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5, 6, 7, 8]])
    inputs = {"input_ids": batch(*UNPADDED)["input_ids"], "position_ids": positions}
    assert not masked(compare_forward(*pair(llama()), inputs | {"use_cache": False}, real=...))


@pytest.mark.parametrize("rows", [UNPADDED, LEFT, RIGHT], ids=["no", "left", "right"])
def test_a_decoder_that_looks_both_ways_needs_no_dense_mask(rows):
    settings = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
    model = build(
        transformers.Gemma3TextModel, **DECODER, **settings, use_bidirectional_attention=True
    )
    assert not masked(compare_forward(*pair(model), batch(*rows)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("rows", [UNPADDED, LEFT, RIGHT], ids=["no", "left", "right"])
def test_sparse_indices_from_a_model_that_reads_its_mask(rows, mode):
    model = build(
        transformers.DeepseekV32ForCausalLM,
        **LATENT,
        index_head_dim=16,
        index_n_heads=8,
        index_topk=3,
    )
    eager, ours = pair(model)
    with mode():
        calls = compare_forward(eager, ours, batch(*rows))
    assert all(call.config.use_sparse for call in calls)
    assert not masked(calls)

    def hide_a_key(indexer, args):
        args[3][..., 1].fill_(torch.finfo(torch.float32).min)  # A view of the mask.

    if rows is UNPADDED:
        for each in (eager, ours):
            each.model.layers[0].self_attn.indexer.register_forward_pre_hook(hide_a_key)
        with mode():
            assert masked(compare_forward(eager, ours, batch(*rows))) == len(calls)


@pytest.mark.parametrize("rows", [UNPADDED, RIGHT, LEFT], ids=["no", "right", "left"])
def test_a_decoder_that_chooses_blocks_of_keys(rows):
    # Its indexer scores left padding too, whose states after a layer are arbitrary.
    layers = 1 if rows is LEFT else 2
    sparse = {"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 2}
    sparse |= {"index_topk_blocks": 2, "layer_types": ["minimax_m3_sparse"] * layers}
    sparse |= {"num_hidden_layers": layers}
    dense = {"mlp_layer_types": ["dense"] * layers, "dense_intermediate_size": 64, "rotary_dim": 8}
    eager, ours = pair(build(transformers.MiniMaxM3VLForCausalLM, **DECODER | sparse | dense))
    calls = compare_forward(eager, ours, batch(*rows))
    assert all(call.config.has_block_mask for call in calls)
    assert masked(calls) == (len(calls) if rows is LEFT else 0)  # Its blocks count the padding.
    compare_generation(eager, ours, batch(*UNPADDED))
