"""The plugin acts only when asked, and refuses an engine that it cannot serve."""

import importlib.metadata

import pytest
import transformers
from engine import run
from random_models import TEXT, save, token_prompts

ENGINE = {"skip_tokenizer_init": True, "max_model_len": 64}


def test_vllm_finds_the_entry_point():
    [plugin] = importlib.metadata.entry_points(group="vllm.general_plugins", name="regard")
    assert callable(plugin.load())


def test_zero_leaves_vllm_alone(llama):
    stock = run(llama, token_prompts(5), regard=False, environment={"REGARD_VLLM": "0"}, **ENGINE)
    assert stock.stock_calls == 2 * 12


def test_the_backend_may_be_named_too(llama):
    ours = run(llama, token_prompts(5), attention_backend="CUSTOM", **ENGINE)
    assert ours.kinds == {"decoder": 2 * 12}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"environment": {"REGARD_VLLM": "yes"}}, "REGARD_VLLM is 'yes'"),
        ({"attention_backend": "CPU_ATTN"}, "backend is set to CPU_ATTN"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
        ({"environment": {"REGARD_BACKEND": "hopper"}}, "hopper"),
    ],
    ids=["switch", "backend", "int8_cache", "forced_backend"],
)
def test_refusals_at_start(llama, arguments, message):
    with pytest.raises(ValueError, match=message):
        run(llama, **ENGINE, **arguments)


def test_latent_attention_is_refused(tmp_path):
    shape = {name: TEXT[name] for name in TEXT.keys() - {"num_key_value_heads", "head_dim"}}
    config = transformers.DeepseekV3Config(
        **shape, num_key_value_heads=4, q_lora_rank=32, first_k_dense_replace=2
    )
    save(tmp_path, transformers.DeepseekV3ForCausalLM, config)
    with pytest.raises(ValueError, match="MLA not supported"):
        run(tmp_path, **ENGINE)
