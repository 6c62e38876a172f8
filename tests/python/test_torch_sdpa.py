"""`regard.torch.scaled_dot_product_attention` against PyTorch's own."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as original
from torch.testing import assert_close

import regard
from regard.torch import scaled_dot_product_attention as sdpa


def qkv(q_axes=(2, 4), k_axes=None, v_axes=None, q_len=5, kv_len=7):
    torch.manual_seed(0)
    k_axes = q_axes if k_axes is None else k_axes
    v_axes = k_axes if v_axes is None else v_axes
    return (
        torch.randn(*q_axes, q_len, 16),
        torch.randn(*k_axes, kv_len, 16),
        torch.randn(*v_axes, kv_len, 8),
    )


def assert_matches(*arguments, **keywords):
    with sdpa_kernel(SDPBackend.MATH):
        wanted = original(*arguments, **keywords)
    assert_close(sdpa(*arguments, **keywords), wanted)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("q_len", "kv_len"), [(6, 6), (1, 9), (40, 150), (150, 40), (0, 3), (3, 0)]
)
def test_causal_lines_up_the_first_query_and_key(q_len, kv_len, is_causal):
    assert_matches(*qkv(q_len=q_len, kv_len=kv_len), None, 0.0, is_causal, scale=0.4)


@pytest.mark.parametrize(
    "axes",
    [
        [()],
        [(3,)],
        [(0, 4)],
        [(2, 3, 4)],
        [(2, 4), (1, 4)],
        [(2, 4), (2, 1)],
        [(1, 1), (2, 4)],
        [(2, 4), (), (4,)],
        [(), (2, 4)],
        [(3, 1, 4), (2, 4), (3, 2, 1)],
    ],
    ids=str,
)
def test_leading_axes_broadcast(axes):
    assert_matches(*qkv(*axes))
    assert_matches(*qkv(*axes), torch.randn(5, 7))


@pytest.mark.parametrize(("k_heads", "v_heads"), [(2, 2), (1, 1), (6, 2), (2, 3)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_grouped_heads(batch, k_heads, v_heads):
    assert_matches(*qkv((*batch, 6), (*batch, k_heads), (*batch, v_heads)), enable_gqa=True)


@pytest.mark.parametrize("shape", [(7,), (5, 1), (4, 5, 7), (2, 1, 1, 7), (3, 1, 4, 5, 7)])
@pytest.mark.parametrize("boolean", [False, True])
def test_masks(shape, boolean):
    inputs, mask = qkv((3, 2, 4)), torch.randn(shape)
    assert_matches(*inputs, mask > 0 if boolean else mask.where(mask > -0.5, -torch.inf))


@pytest.mark.parametrize(("q_len", "kv_len"), [(5, 7), (7, 5)])
def test_a_mask_and_is_causal_both_apply(q_len, kv_len):
    inputs, mask = qkv(q_len=q_len, kv_len=kv_len), torch.randn(q_len, kv_len) > -0.5
    assert_close(sdpa(*inputs, mask, is_causal=True), original(*inputs, mask.tril()))


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_causal_bias_objects(bias, diagonal):
    mask = torch.ones(5, 7, dtype=torch.bool).tril(diagonal)
    assert_close(sdpa(*qkv(), bias(5, 7)), original(*qkv(), mask))
    with pytest.raises(ValueError, match="attn_mask is for 5 queries and 8 keys"):
        sdpa(*qkv(), bias(5, 8))


@pytest.mark.parametrize("tokens_first", [False, True])
def test_the_result_is_laid_out_as_the_original_s(tokens_first):
    x = torch.randn(2, 5, 4, 16).transpose(1, 2) if tokens_first else torch.randn(2, 4, 5, 16)
    assert_close(sdpa(x, x, x), original(x, x, x), check_stride=True)


@pytest.mark.parametrize(("q_len", "kv_len"), [(1, 900), (40, 150), (150, 40)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_half_precision_on_each_device(q_len, kv_len, is_causal, device):
    inputs = qkv((2, 4), (2, 2), q_len=q_len, kv_len=kv_len)
    options = {"is_causal": is_causal, "enable_gqa": True}
    found = sdpa(*(x.to(device, torch.half) for x in inputs), **options)
    assert_close(found.float().cpu(), original(*inputs, **options), rtol=0, atol=0.01)


def test_dtypes_and_autocast():
    q, k, v = qkv()
    assert_matches(q.double(), k.double(), v.double())
    mask = torch.randn(5, 7)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(sdpa(q, k, v.half(), mask), original(q, k, v.half(), mask), rtol=0, atol=0.03)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"dropout_p": 0.1}, ValueError, "dropout_p is 0.1"),
        ({"is_causal": "no"}, TypeError, "is_causal is 'no'"),
        ({"key": torch.ones(2, 2, 7, 16)}, ValueError, r"\[2, 2, 7, 16\].*enable_gqa is False"),
        ({"key": torch.ones(2, 3, 7, 16), "enable_gqa": True}, ValueError, r"\[2, 3, 7, 16\]"),
        ({"value": torch.ones(2, 4, 6, 8), "is_causal": True}, ValueError, r"\[2, 4, 6, 8\]"),
        ({"query": torch.ones(16)}, ValueError, r"query has shape \[16\]"),
        ({"value": None}, TypeError, "value is a NoneType"),
        ({"attn_mask": torch.ones(5, 7).long()}, TypeError, "attn_mask has dtype torch.int64"),
        ({"attn_mask": torch.ones(5, 6), "is_causal": True}, ValueError, "attn_mask has shape"),
        ({"attn_mask": torch.ones(1, 2, 4, 5, 7)}, ValueError, "attn_mask has shape"),
    ],
)
def test_refusals(changes, error, words):
    with pytest.raises(error, match=words):
        sdpa(**dict(zip(("query", "key", "value"), qkv(), strict=True)) | changes)


def test_nested_tensors_are_refused():
    nested = torch.nested.nested_tensor([torch.ones(3, 4, 16)], layout=torch.jagged)
    with pytest.raises(TypeError, match="query is a nested tensor"):
        sdpa(*[nested.transpose(1, 2)] * 3)


def test_backward_raises():
    q, k, v = qkv()
    out = sdpa(q, k, v, torch.zeros(5, 7, requires_grad=True))
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (1, None, None, None), (None, 2, 0, 1)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_vmap(axes, is_causal, device):
    def stacked(x, axis):
        return x if axis is None else torch.stack([x, -x, x * 2], axis)

    operands = [
        stacked(x, axis).to(device)
        for x, axis in zip((*qkv(), torch.randn(5, 7)), axes, strict=True)
    ]

    def mapped(function):
        def call(q, k, v, mask):
            return function(q, k, v, None if is_causal else mask, is_causal=is_causal)

        return torch.vmap(call, axes)(*operands)

    with sdpa_kernel(SDPBackend.MATH), regard.record() as calls:
        assert_close(mapped(sdpa), mapped(original))
    assert len(calls) == 1


def test_vmap_within_vmap_and_under_compile():
    operands = qkv((3, 2, 4))
    assert_close(torch.vmap(torch.vmap(sdpa))(*operands), original(*operands))
    compiled = torch.compile(torch.vmap(sdpa), fullgraph=True, backend="aot_eager")
    assert_close(compiled(*operands), original(*operands))


def test_vmap_over_calls_with_lengths():
    x, lengths = torch.randn(3, 2, 6, 1, 8), torch.tensor([[6, 2], [1, 3], [4, 4]])

    def call(x, lengths):
        return regard.attention(x, x, x, seq_lens=lengths, return_lse=True)

    expected = map(torch.stack, zip(*map(call, x, lengths), strict=True))
    assert_close(torch.vmap(call)(x, lengths), tuple(expected))


def test_compiled():
    torch.compiler.reset()
    compiled = torch.compile(sdpa, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*qkv(), is_causal=True), original(*qkv(), is_causal=True))


@pytest.mark.slow
def test_one_compiled_graph_serves_every_length():
    torch.compiler.reset()
    compiled = torch.compile(sdpa, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, q_len, kv_len in (("default", 5, 7), ("fail_on_recompile", 9, 20)):
        inputs = qkv((3, 4), (3, 2), q_len=q_len, kv_len=kv_len)
        mask = torch.randn(q_len, kv_len)
        with torch.compiler.set_stance(stance):
            found = compiled(*inputs, mask, is_causal=True, enable_gqa=True)
        assert_close(found, sdpa(*inputs, mask, is_causal=True, enable_gqa=True))
