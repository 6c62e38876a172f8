"""The plugin acts only when asked, and leaves to vLLM what it cannot serve."""

import importlib.metadata

import pytest
from engine import run, start
from random_models import token_prompts

pytestmark = pytest.mark.cpu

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
        (
            {"attention_backend": "CUSTOM", "kv_cache_dtype": "int8_per_token_head"},
            "kv_cache_dtype",
        ),
        ({"environment": {"REGARD_BACKEND": "hopper"}}, "hopper"),
    ],
    ids=["switch", "int8_cache", "forced_backend"],
)
def test_refusals_at_start(llama, arguments, message):
    with pytest.raises(ValueError, match=message):
        run(llama, **ENGINE, **arguments)


def test_a_backend_that_is_named_stands(llama):
    result = start(llama, token_prompts(5), attention_backend="CPU_ATTN", **ENGINE)
    assert (result.calls, result.stock_calls) == ([], 2 * 12)
