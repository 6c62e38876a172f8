"""Each kind of model and deployment: as close to transformers in float32 as the stock backend is.

On a GPU they run in bfloat16, with decoding steps in CUDA graphs.
"""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from engine import ON_GPU, graphs, run, run_both
from random_models import TEXT, rename, save, token_prompts, tokenizer

# Prompts in chunks beside decoding; then many that begin alike; then a batch that a graph pads.
FIRST = token_prompts(400, 7, 70, 290)
ALIKE = [{"prompt_token_ids": [*FIRST[0]["prompt_token_ids"][:390], 3 + n]} for n in range(7)]
ROUNDS = FIRST, ALIKE, token_prompts(3, 30, 12)


ENGINE = {
    "skip_tokenizer_init": True,
    "max_model_len": 512,
    "max_num_batched_tokens": 192,
    **graphs("FULL_DECODE_ONLY"),
}
# Milder than the other tests' weights, so that bfloat16 stays near float32.
MILD = TEXT | {"initializer_range": 0.08, "head_dim": 64, "tie_word_embeddings": False}
UNGROUPED = {name: MILD[name] for name in MILD.keys() - {"num_key_value_heads", "head_dim"}}


def error(result, model):
    """The mean error of each step's best log-probabilities, given the tokens that were chosen."""
    errors = []
    for output in result.outputs:
        prompt, [made] = output.prompt_token_ids, output.outputs
        with torch.no_grad():
            logits = model(torch.tensor([[*prompt, *made.token_ids]]), use_cache=False).logits[0]
        for exact, step in zip(
            logits[len(prompt) - 1 :].log_softmax(-1), made.logprobs, strict=False
        ):
            errors += [abs(found.logprob - float(exact[token])) for token, found in step.items()]
    return np.mean(errors)


def check(folder, model, *, most=0.06, **arguments):
    """vLLM's CPU platform lacks several of these, so there float32 alone is the judge."""
    arguments = ENGINE | arguments
    if not ON_GPU:
        ours = run(folder, *ROUNDS, **arguments)
        assert error(ours, model) < (most if "kv_cache_dtype" in arguments else 1e-4)
        return ours
    ours, stock = run_both(folder, *ROUNDS, **arguments)
    assert error(ours, model) < min(1.25 * error(stock, model), most)
    agreeing = [a[0] == b[0] for a, b in zip(ours.tokens, stock.tokens, strict=True)]
    assert np.mean(agreeing) > 0.7
    return ours


def llama(folder, **changes):
    return save(folder, transformers.LlamaForCausalLM, transformers.LlamaConfig(**MILD | changes))


def deepseek(folder):
    config = transformers.DeepseekV3Config(
        **UNGROUPED, num_key_value_heads=4, q_lora_rank=32, first_k_dense_replace=2
    )
    return save(folder, transformers.DeepseekV3ForCausalLM, config)


@pytest.mark.gpu
def test_vllms_defaults_put_decoding_in_full_graphs(tmp_path):
    ours = check(tmp_path, llama(tmp_path), compilation_config={})
    assert all(max(call.query_lengths) > 1 for call in ours.calls), "only prompts run eagerly"


@pytest.mark.gpu
def test_mixed_batches_in_full_graphs(tmp_path):
    ours = check(tmp_path, llama(tmp_path), **graphs("FULL"))
    assert all(sum(call.query_lengths) > 32 for call in ours.calls)
    layers = sum(
        n for name, n in ours.kernels.items() if "regard::hopper" in name or "regard::cuda" in name
    )
    assert layers == 2 * sum(n for name, n in ours.kernels.items() if "preparing_kernel" in name)


def test_an_fp8_cache_with_scales_for_each_head(tmp_path):
    model = llama(tmp_path)
    scheme = {"num_bits": 8, "type": "float", "strategy": "attn_head", "symmetric": True}
    quantised = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = quantised | {"kv_cache_scheme": scheme | {"dynamic": False}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    for layer in range(2):
        for side, scales in (("q", [0.1] * 4), ("k", [0.02, 0.3]), ("v", [0.5, 0.03])):
            name = f"model.layers.{layer}.self_attn.{side}_scale"
            weights[name] = torch.tensor(scales)[:, None] * (1 + layer)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    ours = check(tmp_path, model, kv_cache_dtype="fp8", most=0.15)
    assert all("k_scale" in call.options for call in ours.calls)


def test_latent_attention(tmp_path):
    ours = check(tmp_path, deepseek(tmp_path))
    assert any("cu_seqlens_k" in call.options for call in ours.calls) == ON_GPU, "cached chunks"


def test_latent_attention_on_an_fp8_cache(tmp_path):
    ours = check(tmp_path, deepseek(tmp_path), kv_cache_dtype="fp8", most=0.2)
    assert "torch.float8_e4m3fn" in {call.key_dtype for call in ours.calls}


@pytest.mark.gpu
def test_latent_attention_on_the_portable_backend(tmp_path):
    model = deepseek(tmp_path)
    ours = run(tmp_path, *ROUNDS, environment={"REGARD_BACKEND": "cuda"}, **ENGINE)
    assert error(ours, model) < 0.06
    assert not any("hopper" in name for name in ours.kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_sparse_latent_attention(tmp_path, cache):
    """vLLM's indexer scores in fp8, so on both sides it picks a few keys that float32 would not."""
    config = transformers.DeepseekV32Config(
        **UNGROUPED | {"num_attention_heads": 16},
        num_key_value_heads=16,
        q_lora_rank=128,
        index_topk=128,
    )
    model = save(tmp_path, transformers.DeepseekV32ForCausalLM, config)
    ours = check(tmp_path, model, kv_cache_dtype=cache, most=0.2)
    assert all("indices" in call.options for call in ours.calls)
    sparse = error(ours, model)
    for layer in model.model.layers:
        layer.self_attn.indexer.index_topk = ENGINE["max_model_len"]
    assert sparse < 0.6 * error(ours, model), "it is far from attention over all keys"


@pytest.mark.gpu
def test_a_hybrid_with_state_space_layers(tmp_path):
    mamba = {"mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 128}
    config = transformers.FalconH1Config(**MILD, **mamba, mamba_chunk_size=64)
    model = save(tmp_path, transformers.FalconH1ForCausalLM, config)
    check(tmp_path, model, enable_prefix_caching=False, max_num_batched_tokens=1024)


def test_layers_that_share_a_cache_and_heads_of_512(tmp_path):
    config = transformers.Gemma4TextConfig(
        **MILD | {"num_hidden_layers": 4, "head_dim": 256},
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=40,
        num_kv_shared_layers=2,
        hidden_size_per_layer_input=0,
    )
    check(tmp_path, save(tmp_path, transformers.Gemma4ForCausalLM, config), most=0.5)


@pytest.mark.gpu
def test_a_value_size_of_its_own(tmp_path):
    config = transformers.MiMoV2FlashConfig(
        **MILD | {"head_dim": 192}, v_head_dim=128, sliding_window=40, mlp_layer_types=["dense"] * 2
    )
    model = save(tmp_path, transformers.MiMoV2FlashForCausalLM, config)
    # vLLM reads the names that the published checkpoint has.
    rename(tmp_path, "self_attn.sinks", "self_attn.attention_sink_bias")
    published = {
        "hybrid_layer_pattern": [0, 1],
        "moe_layer_freq": [0, 0],
        "layernorm_epsilon": 1e-5,
        "sliding_window_size": 40,
        "add_swa_attention_sink_bias": True,
        "partial_rotary_factor": 0.334,
        "rope_theta": 5e6,
        "swa_rope_theta": 1e4,
        "swa_head_dim": 192,
        "swa_v_head_dim": 128,
        "swa_num_attention_heads": 4,
        "swa_num_key_value_heads": 4,
    }
    ours = run(tmp_path, *ROUNDS, attention_backend="CUSTOM", hf_overrides=published, **ENGINE)
    assert error(ours, model) < 0.06


def test_ngram_speculation(tmp_path):
    guessing = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    check(tmp_path, llama(tmp_path), speculative_config=guessing | {"prompt_lookup_max": 3})


@pytest.mark.gpu
def test_a_draft_model(tmp_path):
    """It is the model itself, so nearly all of its guesses are right."""
    model = llama(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    guessing = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 3}
    ours = check(tmp_path, model, speculative_config=guessing, disable_log_stats=False)
    assert ours.metrics["num_accepted_tokens"] > 0.7 * ours.metrics["num_draft_tokens"] > 0


@pytest.mark.gpu
def test_batch_invariance(tmp_path):
    model = llama(tmp_path)
    rounds = FIRST[2:3], FIRST[1:3] + ROUNDS[2]
    arguments = ENGINE | {"enable_prefix_caching": False}
    ours = run(tmp_path, *rounds, environment={"VLLM_BATCH_INVARIANT": "1"}, **arguments)
    assert all("batch_invariant" in call.options for call in ours.calls)
    assert error(ours, model) < 0.06
    np.testing.assert_array_equal(ours.logprobs[:12], ours.logprobs[24:36])


@pytest.mark.gpu
def test_a_connector_loads_what_the_stock_backend_stored(tmp_path):
    model = llama(tmp_path / "model")
    storing = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path / "stored")},
    }
    arguments = ENGINE | {"kv_transfer_config": storing, "max_num_batched_tokens": 512}
    arguments["enforce_eager"] = True
    run(tmp_path / "model", FIRST[:1], regard=False, **arguments)
    ours = run(tmp_path / "model", FIRST[:1], FIRST[3:], **arguments)
    assert ours.calls[0].query_lengths[0] <= 16 < ours.calls[0].key_lengths[0]
    assert error(ours, model) < 0.06
    assert len(list((tmp_path / "stored").iterdir())) == 2


@pytest.mark.cpu
def test_tensor_parallelism(tmp_path):
    check(tmp_path, llama(tmp_path), tensor_parallel_size=2)


def test_pooling(tmp_path):
    model = save(tmp_path, transformers.BertModel, transformers.BertConfig(**UNGROUPED))
    tokenizer().save_pretrained(tmp_path)
    with torch.no_grad():
        states = [model(torch.tensor([p["prompt_token_ids"]])).last_hidden_state for p in FIRST]
    exact = torch.nn.functional.normalize(torch.cat([each[:, 0] for each in states]))
    ours, stock = (
        (torch.tensor([each.outputs.embedding for each in result.outputs]) - exact).abs().mean()
        for result in run_both(tmp_path, FIRST, runner="pooling")
    )
    assert ours < 1.25 * stock + 1e-6
