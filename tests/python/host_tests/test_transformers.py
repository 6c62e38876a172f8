"""What `regard.enable` adds for transformers, and its own ways of serving."""

import inspect

import pytest
import torch
import transformers
from transformers.generation import continuous_batching
from transformers.models.llama import modeling_llama
from transformers.models.pixtral import modeling_pixtral
from transformers_tests import qwen
from transformers_tests.support import DECODER, SMALL, batch, build, llama, spy_on

import regard
import regard.transformers
from regard.transformers import _private

from .support import assert_close, compare, masked


def test_the_private_names_are_still_there():
    cache = inspect.getsource(continuous_batching.PagedAttentionCache)
    of_cache = ("layer_index_to_group_indices", "sliding_windows", "key_cache", "value_cache")
    model = llama()
    present = {
        **{name: hasattr(modeling_llama, name) for name in (_private.INTERFACE, _private.EAGER)},
        _private.FLASH_TEST: hasattr(modeling_pixtral, _private.FLASH_TEST),
        "_attn_implementation": hasattr(model.config, "_attn_implementation"),
        "_attn_implementation_internal": "_attn_implementation_internal" in vars(model.config),
        "_supports_sdpa": hasattr(model, "_supports_sdpa"),
        "_ATTENTION_CLASSES": _private.picks_layers_by_name(transformers.GPTNeoModel),
        **{name: f"self.{name}" in cache for name in (*of_cache, "block_size")},
    }
    gone = [name for name, found in present.items() if not found]
    assert not gone, (
        f"transformers {transformers.__version__} lacks {gone}; see {_private.__file__}"
    )


@pytest.mark.parametrize("before", ["eager", "sdpa"])
def test_each_part_gets_back_what_it_had(before):
    model = qwen.whole_model("qwen3-vl")
    model.set_attn_implementation({"": before, "text_config": before, "vision_config": "eager"})
    inputs = qwen.prompts(model)
    real = inputs["attention_mask"].bool()
    assert len(compare(model, lambda: model(**inputs).logits[real])) == qwen.DEPTH + qwen.TEXT_DEPTH
    configs = model.config, model.config.text_config, model.config.vision_config
    assert [config._attn_implementation for config in configs] == [before, before, "eager"]


def test_a_model_that_was_loaded_with_regard_goes_to_the_default():
    model = regard.disable(llama(attn_implementation="regard"))
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("rows", [("xxxxx", "xx..."), ("xxxxx", "..xxx"), ("xxxxx", "x..xx")])
def test_mpnet(rows):
    model, inputs = build(transformers.MPNetForMaskedLM, **SMALL), batch(*rows)
    assert len(compare(model, lambda: model(**inputs).logits)) == 2
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert len(compare(model, lambda: compiled(**inputs).logits)) == 2
    assert len(compare(model, lambda: model.mpnet(**inputs, return_dict=False))) == 2
    with pytest.raises(ValueError, match="output_attentions"):
        regard.enable(model)(**inputs, output_attentions=True)


def test_a_model_that_calls_pytorch_by_itself():
    settings = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings |= {"image_size": 64, "window_size": 2, "global_attn_indexes": [1]}
    model, images = build(transformers.SamVisionModel, **settings), torch.randn(1, 3, 64, 64)
    assert len(compare(model, lambda: model(images)[0])) == 2


def test_a_model_that_cannot_be_served_is_told_at_once():
    with pytest.raises(ValueError, match="BloomModel cannot use Regard"):
        regard.enable(build(transformers.BloomModel, **SMALL))


@pytest.mark.parametrize("batches", [(1, 3), (3, 1)])
def test_a_batch_of_one_broadcasts(batches):
    q, k = torch.randn(batches[0], 2, 4, 8), torch.randn(batches[1], 2, 6, 8)
    out, _ = transformers.AttentionInterface()["regard"](torch.nn.Identity(), q, k, k, None)
    assert_close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, k))


@pytest.mark.parametrize("switch", ["enable", "name"])
def test_whisper_comes_back_after_word_timestamps(switch):
    name = "regard" if switch == "name" else None
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(
        "openai/whisper-tiny", attn_implementation=name
    )
    model, sound = model if name else regard.enable(model), torch.randn(1, 80, 3000)
    timed = model.generate(sound, max_new_tokens=3, return_token_timestamps=True)
    assert "token_timestamps" in timed
    with regard.record() as calls:
        model.generate(sound, max_new_tokens=3)
    assert {call.config.attn_type for call in calls} == {"encoder", "decoder", "encoder_decoder"}


SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
SERVED = {
    "LlamaForCausalLM": DECODER,
    "Gemma2ForCausalLM": DECODER | SLIDING | {"attn_logit_softcapping": 2.0},
    "GptOssForCausalLM": DECODER | SLIDING | {"num_local_experts": 2, "num_experts_per_tok": 1},
}


@pytest.mark.parametrize("family", SERVED)
def test_generate_batch(family, device, monkeypatch):
    model = build(
        getattr(transformers, family), device, **SERVED[family], attn_implementation="eager"
    )
    shared = list(range(2, 22))
    prompts = [[5, 9, 3], shared, [*shared, 70, 71], list(range(99, 50, -1))]
    settings = {"max_new_tokens": 7, "do_sample": False}
    expected = [
        model.generate(torch.tensor([ids], device=device), **settings)[0, len(ids) :].tolist()
        for ids in prompts
    ]
    engine = transformers.ContinuousBatchingConfig(block_size=8, num_blocks=64, max_batch_tokens=32)
    plans = spy_on("plan", monkeypatch)
    with regard.record() as calls:
        results = regard.enable(model).generate_batch(
            prompts,
            transformers.GenerationConfig(**settings, eos_token_id=-1),
            continuous_batching_config=engine,
            progress_bar=False,
        )
    assert [result.generated_tokens for result in results.values()] == expected
    assert {call.config.block_size for call in calls} == {None, 8}
    assert not masked(calls)
    assert len(plans) * (2 if family == "LlamaForCausalLM" else 1) == len(calls)
    assert model.config._attn_implementation == "regard"
