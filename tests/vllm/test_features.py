"""Each attention feature, in a random model that has it."""

import pytest
import transformers
from engine import assert_same_embeddings, assert_same_text, run, run_both
from random_models import SPREAD, TEXT, VOCABULARY, save, token_prompts, tokenizer

pytestmark = pytest.mark.cpu

PROMPTS = token_prompts(150, 7, 70)
ENGINE = {"skip_tokenizer_init": True, "max_model_len": 256, "block_size": 32}
CHUNKED = {**ENGINE, "max_num_batched_tokens": 64}
SCORING = {"max_tokens": 1, "prompt_logprobs": 0}


@pytest.fixture(scope="module")
def stock_llama(llama):
    return run(llama, PROMPTS, regard=False, sampling=SCORING, **CHUNKED)


def test_window_and_softcap(tmp_path):
    config = transformers.Gemma2Config(
        **TEXT, sliding_window=20, attn_logit_softcapping=2.0, query_pre_attn_scalar=16
    )
    save(tmp_path, transformers.Gemma2ForCausalLM, config)
    ours, stock = run_both(tmp_path, PROMPTS, **CHUNKED)
    assert_same_text(ours, stock)
    assert all("softcap" in call.options for call in ours.calls)
    assert {"window" in call.options for call in ours.calls} == {True, False}


def test_alibi(tmp_path):
    config = transformers.BloomConfig(
        vocab_size=VOCABULARY, hidden_size=128, n_layer=2, n_head=4, initializer_range=SPREAD
    )
    save(tmp_path, transformers.BloomForCausalLM, config)
    ours, stock = run_both(tmp_path, PROMPTS, **CHUNKED)
    assert_same_text(ours, stock)
    assert all("alibi_slopes" in call.options for call in ours.calls)


def test_sinks(tmp_path):
    config = transformers.GptOssConfig(
        **TEXT, sliding_window=20, num_local_experts=2, num_experts_per_tok=2
    )
    save(tmp_path, transformers.GptOssForCausalLM, config)
    ours, stock = run_both(tmp_path, PROMPTS, **CHUNKED)
    assert_same_text(ours, stock)
    assert all("sinks" in call.options for call in ours.calls)


def test_chunked_local_attention(tmp_path):
    config = transformers.Llama4TextConfig(
        **TEXT, attention_chunk_size=32, moe_layers=[], intermediate_size_mlp=128
    )
    config.interleave_moe_layer_step = 0
    save(tmp_path, transformers.Llama4ForCausalLM, config)
    ours, stock = run_both(tmp_path, PROMPTS, **CHUNKED)
    assert_same_text(ours, stock)
    assert max(length for call in ours.calls for length in call.key_lengths) == 32


def test_window_in_an_encoder(tmp_path):
    shape = {name: TEXT[name] for name in TEXT.keys() - {"num_key_value_heads", "head_dim"}}
    config = transformers.ModernBertConfig(
        **shape, local_attention=16, cls_token_id=1, sep_token_id=2
    )
    save(tmp_path, transformers.ModernBertModel, config)
    tokenizer().save_pretrained(tmp_path)
    ours, stock = run_both(tmp_path, PROMPTS, runner="pooling")
    assert_same_embeddings(ours, stock)
    assert ["window" in call.options for call in ours.calls] == [False, True]


@pytest.mark.parametrize(
    ("arguments", "key_dtype", "tolerance"),
    [
        ({"block_size": 5}, "float32", 1e-4),
        ({"dtype": "float16"}, "float16", 0.01),
        ({"dtype": "bfloat16"}, "bfloat16", 0.07),
        ({"kv_cache_dtype": "fp8"}, "float8_e4m3fn", 0.25),
        ({"kv_cache_dtype": "fp8_e5m2"}, "float8_e5m2", 0.5),
    ],
    ids=["odd_blocks", "float16", "bfloat16", "e4m3", "e5m2"],
)
def test_cache_formats_stay_near_float32(llama, stock_llama, arguments, key_dtype, tolerance):
    ours = run(llama, PROMPTS, sampling=SCORING, **{**CHUNKED, **arguments})
    assert {call.key_dtype for call in ours.calls} == {f"torch.{key_dtype}"}
    # The log-probabilities themselves have a deviation of about 1.6.
    assert abs(ours.prompt_logprobs - stock_llama.prompt_logprobs).mean() < tolerance
