"""What no engine asks for on the CPU, given straight to the plugin's layers."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.ops.vit_attn_wrappers import torch_sdpa_wrapper
from vllm.v1.attention.selector import AttentionSelectorConfig

from regard.vllm import _backend, _encoder, _install
from regard.vllm._batch import BatchBuilder
from regard.vllm._layer import FP8_DTYPES, RegardAttention

HEADS, SIZE, BLOCK = 2, 16, 4


def attention(**changes):
    arguments = {
        "alibi_slopes": None,
        "sliding_window": None,
        "kv_cache_dtype": "auto",
        "logits_soft_cap": None,
        "attn_type": "decoder",
        "kv_sharing_target_layer_name": None,
    }
    return RegardAttention(HEADS, SIZE, SIZE**-0.5, HEADS, **{**arguments, **changes})


def builder(images=False, clamp=False):
    layers = {"first": SimpleNamespace(mm_prefix_clamp_sliding_window=clamp)}
    config = SimpleNamespace(
        model_config=SimpleNamespace(is_mm_prefix_lm=images),
        scheduler_config=SimpleNamespace(enable_chunked_prefill=False),
        compilation_config=SimpleNamespace(static_forward_context=layers),
    )
    return BatchBuilder(None, ["first"], config, torch.device("cpu"))


def padded_batch(causal=True):
    """Six tokens in blocks 2 and 1, then the padding that a CUDA graph would have."""
    offsets = torch.tensor([0, 6, 6], dtype=torch.int32)
    step = CommonAttentionMetadata(
        query_start_loc=offsets,
        query_start_loc_cpu=offsets,
        seq_lens=torch.tensor([6, 0], dtype=torch.int32),
        num_reqs=2,
        num_actual_tokens=8,
        max_query_len=6,
        max_seq_len=6,
        block_table_tensor=torch.tensor([[2, 1], [0, 0]], dtype=torch.int32),
        slot_mapping=torch.tensor([8, 9, 10, 11, 4, 5, -1, -1]),
        causal=causal,
    )
    return builder().build(0, step)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("cache_dtype", ["auto", *FP8_DTYPES])
def test_padding_and_cache_scales(cache_dtype, causal):
    torch.manual_seed(0)
    q, k, v, out = torch.randn(4, 10, HEADS, SIZE)
    fp8 = FP8_DTYPES.get(cache_dtype)
    layer = SimpleNamespace(_k_scale_float=0.25, _v_scale_float=4.0)
    cache = torch.full((3, HEADS, BLOCK, 2 * SIZE), torch.nan)
    cache = cache.to(fp8).view(torch.uint8) if fp8 else cache
    impl, batch = attention(kv_cache_dtype=cache_dtype), padded_batch(causal)

    impl.do_kv_cache_update(layer, k, v, cache, batch.slot_mapping)
    impl.forward(layer, q, k, v, cache, batch, out)

    if fp8:
        assert torch.equal(cache[2, :, 0, :SIZE], (k[0] * 4).to(fp8).view(torch.uint8))
        k, v = (k * 4).to(fp8).float() / 4, (v / 4).to(fp8).float() * 4
    heads_first = (x[:6].transpose(0, 1) for x in (q, k, v))
    expected = scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(0, 1)
    torch.testing.assert_close(out[:6], expected)
    assert not out[6:8].any()


@pytest.mark.parametrize("offsets", [None, torch.tensor([0, 3, 10], dtype=torch.int32)])
@pytest.mark.parametrize("joined", [True, False])
def test_an_encoder_batch_with_grouped_heads(offsets, joined):
    torch.manual_seed(0)
    q, (k, v) = torch.randn(3, 10, 4, SIZE), torch.randn(2, 3, 10, 2, SIZE)
    expected = torch_sdpa_wrapper(q, k, v, 0.4, offsets, enable_gqa=True)
    if joined:
        q, k, v, expected = (x.flatten(2) for x in (q, k, v, expected))
    layer = SimpleNamespace(head_size=SIZE, scale=0.4)
    torch.testing.assert_close(_encoder.forward(layer, q, k, v, offsets), expected)


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ("use_sparse", "sparse"),
        ("use_kv_connector", "KV connector"),
        ("use_per_head_quant_scales", "per-head quant scales"),
        ("use_pcp", "PCP"),
        ("use_dcp", "DCP"),
        ("use_rswa", "R-SWA"),
    ],
)
def test_a_missing_feature_is_refused(feature, message):
    config = AttentionSelectorConfig(64, torch.float32, "auto", None, **{feature: True})
    with pytest.raises(ValueError, match=f"{message} not supported"):
        _backend.choose(None, config)


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: attention(dual_chunk_attention_config={"chunk_size": 8}), "dual_chunk"),
        (lambda: attention(attn_type="encoder_decoder", sliding_window=8), "sliding_window is 8"),
        (lambda: attention().forward(*[None] * 7, output_scale=torch.ones(1)), "output scale"),
        (lambda: padded_batch(causal=torch.tensor([True, False])), "one for each request"),
        (lambda: builder(images=True, clamp=True), "first sets mm_prefix_clamp_sliding_window"),
    ],
    ids=["unknown_argument", "cross_window", "output_scale", "mixed_causal", "clamped_images"],
)
def test_a_layer_refuses(ask, message):
    with pytest.raises(ValueError, match=message):
        ask()


def test_an_older_vllm_is_refused(monkeypatch):
    monkeypatch.setattr("vllm.__version_tuple__", (0, 32, 0))
    with pytest.raises(RuntimeError, match=r"needs vLLM 0\.33 or later"):
        _install.install()


def test_another_platform_is_refused(monkeypatch):
    monkeypatch.setattr(_install.current_platform, "is_cpu", lambda: False)
    with pytest.raises(RuntimeError, match="needs vLLM's CPU or CUDA platform"):
        _install.install()
