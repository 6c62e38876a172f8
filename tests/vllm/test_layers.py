"""What no engine asks for on the CPU, given straight to the plugin's layers."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.ops.vit_attn_wrappers import torch_sdpa_wrapper
from vllm.v1.attention.selector import AttentionSelectorConfig

from regard.vllm import _choice, _encoder, _install
from regard.vllm._builder import BatchBuilder
from regard.vllm._layer import FP8_DTYPES, RegardAttention

pytestmark = pytest.mark.cpu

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


def builder(images=False):
    config = SimpleNamespace(
        model_config=SimpleNamespace(is_mm_prefix_lm=images),
        scheduler_config=SimpleNamespace(max_num_seqs=4),
        compilation_config=SimpleNamespace(max_cudagraph_capture_size=0),
        num_speculative_tokens=0,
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
@pytest.mark.parametrize("heads", [1, HEADS], ids=["one_scale", "scales_for_heads"])
def test_padding_and_cache_scales(cache_dtype, causal, heads):
    torch.manual_seed(0)
    q, k, v, out = torch.randn(4, 10, HEADS, SIZE)
    fp8 = FP8_DTYPES.get(cache_dtype)
    scales = torch.tensor([0.25, 0.5])[:heads, None]
    layer = SimpleNamespace(
        _k_scale=scales[:, 0], _v_scale=1 / scales[:, 0], _k_scale_float=0.25, _v_scale_float=4.0
    )
    cache = torch.full((3, HEADS, BLOCK, 2 * SIZE), torch.nan)
    cache = cache.to(fp8).view(torch.uint8) if fp8 else cache
    impl, batch = attention(kv_cache_dtype=cache_dtype), padded_batch(causal)

    impl.do_kv_cache_update(layer, k, v, cache, batch.slot_mapping)
    impl.forward(layer, q, k, v, cache, batch, out)

    if fp8:
        assert torch.equal(cache[2, :, 0, :SIZE], (k[0] / scales).to(fp8).view(torch.uint8))
        k, v = (k / scales).to(fp8).float() * scales, (v * scales).to(fp8).float() / scales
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
    layer = SimpleNamespace(head_size=SIZE, scale=0.4, attn_backend=AttentionBackendEnum.TORCH_SDPA)
    torch.testing.assert_close(_encoder.attend(layer, q, k, v, offsets), expected)


def step(q_lens, k_lens, **fields):
    """Request n has blocks 8n to 8n + 7."""
    offsets = torch.tensor([0, *itertools.accumulate(q_lens)], dtype=torch.int32)
    lengths = torch.tensor(k_lens, dtype=torch.int32)
    return CommonAttentionMetadata(
        query_start_loc=offsets,
        query_start_loc_cpu=offsets,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=len(q_lens),
        num_actual_tokens=sum(q_lens),
        max_query_len=max(q_lens),
        max_seq_len=max(k_lens),
        block_table_tensor=torch.arange(8 * len(q_lens), dtype=torch.int32).view(-1, 8),
        slot_mapping=None,
        **fields,
    )


@pytest.mark.parametrize("clamps", [False, True])
@pytest.mark.parametrize("window", [4, 12])
def test_images_in_a_window(window, clamps):
    """The second request has cached 8 keys, and so part of an image."""
    torch.manual_seed(0)
    images = [(1, 2), (5, 14), (20, 23)]
    q, out = torch.randn(2, 3 + 22, HEADS, SIZE)
    cache = torch.randn(16, HEADS, BLOCK, 2 * SIZE)
    batch = builder(images=True).build(0, step([3, 22], [3, 30], mm_req_doc_ranges={1: images}))
    layer = SimpleNamespace(mm_prefix_clamp_sliding_window=clamps)
    attention(sliding_window=window).forward(layer, q, None, None, cache, batch, out)

    query, key = torch.arange(8, 30)[:, None], torch.arange(30)
    together = sum((a <= query) & (query <= b) & (a <= key) & (key <= b) for a, b in images) > 0
    near = query - key < window
    seen = (key <= query) & near | together & (near | (not clamps))
    k, v = cache[8:].transpose(0, 1).flatten(1, 2)[:, :30].split(SIZE, dim=-1)
    expected = scaled_dot_product_attention(q[3:].transpose(0, 1), k, v, seen)
    torch.testing.assert_close(out[3:], expected.transpose(0, 1))


def test_a_decoding_steps_image_ranges_keep_their_address():
    making = builder(images=True)
    first = making.build(0, step([1, 1], [9, 5], mm_req_doc_ranges={0: [(0, 1), (4, 8)]}))
    assert first.mm_prefix_range.whole.tolist() == [[[4, 9]], [[0, 0]]]
    second = making.build(0, step([1, 1], [10, 6], mm_req_doc_ranges={0: [(4, 8)]}))
    assert second.mm_prefix_range.whole.data_ptr() == first.mm_prefix_range.whole.data_ptr()
    assert not first.mm_prefix_range.whole.any()


def test_layers_share_a_preparation_and_repeat_it_in_each_pass(monkeypatch):
    events = []

    class Plan:
        def __init__(self, *arrays, **options):
            events.append("plan")

        def __getattr__(self, name):
            return lambda *_: events.append(name)

        def __call__(self, *arrays, out):
            events.append("run")

    monkeypatch.setattr("regard.plan", Plan)
    layers = [attention(), attention(), attention(logits_soft_cap=3), attention(logits_soft_cap=4)]
    q, batch = torch.zeros(8, HEADS, SIZE), padded_batch()
    for layer in 2 * layers:
        layer.forward(None, q, q, q, torch.zeros(3, HEADS, BLOCK, 2 * SIZE), batch, q)
    assert " ".join(events) == (
        "plan prepare run run plan prepare run plan follow run prepare run run prepare run run"
    )


@pytest.mark.parametrize("fp8", [False, True])
def test_sparse_latent_attention(fp8):
    torch.manual_seed(0)
    picks = torch.tensor([[0, 2, -1], [7, 1, 9], [10, 4, 3]], dtype=torch.int32)
    dtype = torch.float8_e4m3fn if fp8 else torch.float32
    cache, q = torch.randn(16, BLOCK, 40).to(dtype), torch.randn(3, HEADS, 40)
    sizes = {"kv_lora_rank": 32, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "qk_head_dim": 16}
    unused = "alibi_slopes sliding_window logits_soft_cap kv_sharing_target_layer_name q_lora_rank"
    with set_current_vllm_config(VllmConfig()):
        impl = _choice.SparseLatentBackend.get_impl_cls()(
            **{"num_heads": HEADS, "head_size": 40, "scale": 0.2, "num_kv_heads": 1, **sizes},
            kv_cache_dtype="fp8" if fp8 else "auto",
            attn_type="decoder",
            v_head_dim=8,
            **dict.fromkeys([*unused.split(), "kv_b_proj"]),
            topk_indices_buffer=torch.cat([picks, picks]),
        )
    making = _choice.SparseLatentBackend.get_builder_cls()(None, [], None, torch.device("cpu"))
    metadata, layer = making.build(0, step([1, 2], [3, 11])), SimpleNamespace(_k_scale_float=0.5)
    out, _ = impl.forward_mqa(q.split([32, 8], dim=-1), cache, metadata, layer)

    keys = cache.float().view(2, -1, 40) * (0.5 if fp8 else 1)
    for row, request in enumerate([0, 1, 1]):
        seen = keys[request, picks[row][picks[row] >= 0].long()]
        torch.testing.assert_close(out[row], (0.2 * q[row] @ seen.T).softmax(-1) @ seen[:, :32])


@pytest.fixture
def log(monkeypatch):
    lines = []
    for name in ("info_once", "warning_once"):
        monkeypatch.setattr(_choice.logger, name, lambda text, *parts: lines.append(text % parts))
    return lines


def stock_choice(*_, **__):
    return "stock"


@pytest.mark.parametrize(
    ("feature", "message"),
    [
        ("use_sparse", "sparse"),
        ("use_kv_connector", "KV connector"),
        ("use_pcp", "PCP"),
        ("use_dcp", "DCP"),
        ("use_rswa", "R-SWA"),
    ],
)
def test_a_missing_feature_goes_to_vllm_unless_regard_is_named(feature, message, log):
    config = AttentionSelectorConfig(64, torch.float32, "auto", None, **{feature: True})
    assert _choice.decoder(stock_choice, None, config) == "stock"
    assert log == [
        f"Regard leaves decoder attention (head size 64) to vLLM: {message} not supported."
    ]
    with pytest.raises(ValueError, match=f"{message} not supported"):
        _choice.decoder(stock_choice, AttentionBackendEnum.CUSTOM, config)


@pytest.mark.parametrize(("major", "left"), [(8, False), (9, False), (10, True), (12, False)])
def test_newer_tensor_cores_are_left_to_vllm(monkeypatch, log, major, left):
    card = SimpleNamespace(
        device_type=f"cuda:sm{major}0",
        is_cuda=lambda: True,
        get_device_capability=lambda: SimpleNamespace(major=major, minor=0),
    )
    monkeypatch.setattr(_choice, "current_platform", card)
    monkeypatch.setattr("regard.select", lambda *_: SimpleNamespace(backend="cuda"))
    config = AttentionSelectorConfig(128, torch.bfloat16, "auto", None)
    assert (_choice.decoder(stock_choice, None, config) == "stock") == left == bool(log)

    def nothing_fits(*_, **__):
        raise ValueError

    assert _choice.decoder(nothing_fits, None, config).startswith("regard")
    assert _choice.decoder(stock_choice, AttentionBackendEnum.CUSTOM, config).startswith("regard")


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: attention(dual_chunk_attention_config={"chunk_size": 8}), "dual_chunk"),
        (lambda: attention(attn_type="encoder_decoder", sliding_window=8), "sliding_window is 8"),
        (lambda: attention().forward(*[None] * 7, output_scale=torch.ones(1)), "output scale"),
        (lambda: padded_batch(causal=torch.tensor([True, False])), "one for each request"),
    ],
    ids=["unknown_argument", "cross_window", "output_scale", "mixed_causal"],
)
def test_a_layer_refuses(ask, message):
    with pytest.raises(ValueError, match=message):
        ask()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda patch: patch.setattr("vllm.__version_tuple__", (0, 32)),
            "needs vLLM 0.33 or later",
        ),
        (lambda patch: patch.setattr(_install.current_platform, "is_cpu", bool), "CPU or CUDA"),
        (lambda patch: patch.delattr("vllm.model_executor.models.config.Gemma4Config"), "Gemma4"),
    ],
    ids=["old", "platform", "moved"],
)
def test_a_vllm_that_does_not_fit_is_left_alone(monkeypatch, log, spoil, message):
    spoil(monkeypatch)
    _install.install.__wrapped__()
    [line] = log
    assert "keeps its own attention" in line
    assert message in line
    assert not AttentionBackendEnum.CUSTOM.is_overridden()
