"""Bad arguments get an error that names the argument and its value, before anything is written."""

import math
import re

import pytest
import torch

import regard


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def dense(**changes):
    return {"q": zeros(2, 5, 4, 16), "k": zeros(2, 7, 2, 16), "v": zeros(2, 7, 2, 16)} | changes


def ragged(**changes):
    arrays = {"q": zeros(9, 4, 16), "k": zeros(9, 2, 16), "v": zeros(9, 2, 16)}
    return arrays | {"cu_seqlens_q": ints([0, 4, 9])} | changes


def paged(**changes):
    arrays = {"k": zeros(6, 4, 2, 16), "v": zeros(6, 4, 2, 16), "seq_lens": ints([7, 8])}
    return ragged(**arrays, block_table=ints([[0, 1], [2, 3]])) | changes


def resized(size):
    return {"q": zeros(2, 5, 4, size), "k": zeros(2, 7, 2, size), "v": zeros(2, 7, 2, size)}


# Each is what the message must hold, and a call with that one fault.
BAD_SHAPES = [
    ("q has shape [5, 16]", dense(q=zeros(5, 16))),
    ("q has shape [2, 5, 0, 16]", dense(q=zeros(2, 5, 0, 16))),
    ("q has shape [2, 5, 4, 0]", resized(0)),
    ("q has shape [2, 5, 4, 1025]", resized(1025)),
    ("k has shape [2, 7, 2, 8]", dense(k=zeros(2, 7, 2, 8))),
    ("k has shape [3, 7, 2, 16]", dense(k=zeros(3, 7, 2, 16))),
    ("k has shape [7, 2, 16]", dense(k=zeros(7, 2, 16))),
    ("k has shape [2, 7, 3, 16]", dense(k=zeros(2, 7, 3, 16), v=zeros(2, 7, 3, 16))),
    ("k has shape [2, 7, 0, 16]", dense(k=zeros(2, 7, 0, 16), v=zeros(2, 7, 0, 16))),
    ("k has shape [6, 4, 2, 16]", paged(block_table=None, seq_lens=None)),
    ("k has shape [6, 0, 2, 16]", paged(k=zeros(6, 0, 2, 16), v=zeros(6, 0, 2, 16))),
    ("v has shape [2, 6, 2, 16]", dense(v=zeros(2, 6, 2, 16))),
    ("v has shape [2, 7, 1, 16]", dense(v=zeros(2, 7, 1, 16))),
    ("v has shape [2, 7, 2, 1032]", dense(v=zeros(2, 7, 2, 1032))),
    ("cu_seqlens_q has shape [0]", ragged(cu_seqlens_q=ints([]))),
    ("cu_seqlens_q has shape [1, 2]", ragged(cu_seqlens_q=ints([[0, 9]]))),
    ("cu_seqlens_k has shape [2]", ragged(cu_seqlens_k=ints([0, 9]))),
    ("seq_lens has shape [3]", dense(seq_lens=ints([1, 1, 1]))),
    ("seq_lens_q has shape [1]", dense(seq_lens_q=ints([1]))),
    ("seq_starts has shape [2, 1]", dense(seq_starts=ints([[0], [0]]))),
    ("block_table has shape [1, 2]", paged(block_table=ints([[0, 1]]))),
    ("block_mask was given without", dense(block_mask=[True])),
    ("block_mask_size was given without", dense(block_mask_size=(2, 2))),
    ("block_mask_size is (0, 2)", dense(block_mask=[True], block_mask_size=(0, 2))),
    ("block_mask has shape [9]", dense(block_mask=[True] * 9, block_mask_size=(2, 2))),
    ("alibi_slopes has shape [2]", dense(alibi_slopes=zeros(2))),
    ("sinks has shape [4, 1]", dense(sinks=zeros(4, 1))),
    ("mask has shape [7, 5]", dense(mask=zeros(7, 5))),
    ("mask has shape [2, 5, 7]", dense(mask=zeros(2, 5, 7))),
    ("mask covers 4 queries and 4 keys", ragged(mask=zeros(4, 4))),
    ("prefix_ranges has shape [2, 2]", dense(prefix_ranges=ints([[0, 1], [0, 1]]))),
    ("indices has shape [5, 1]", dense(indices=ints([[0]] * 5))),
    ("k_scale has shape [4]", dense(k_scale=torch.ones(4))),
]

BAD_INDICES = [
    ("cu_seqlens_q[0] is 1", ragged(cu_seqlens_q=ints([1, 4, 9]))),
    ("cu_seqlens_q[2] is 3", ragged(cu_seqlens_q=ints([0, 4, 3]))),
    ("cu_seqlens_q[2] is 10", ragged(cu_seqlens_q=ints([0, 4, 10]))),
    ("cu_seqlens_q[2] is 9, but k has only 8", ragged(k=zeros(8, 2, 16), v=zeros(8, 2, 16))),
    ("cu_seqlens_k[1] is -1", ragged(cu_seqlens_k=ints([0, -1, 9]))),
    ("seq_lens[1] is 8", dense(seq_lens=ints([7, 8]))),
    ("seq_lens[0] is -1", dense(seq_lens=ints([-1, 7]))),
    ("seq_lens[1] is 5", dense(seq_starts=ints([0, 3]), seq_lens=ints([7, 5]))),
    ("seq_lens[1] is 9", paged(seq_lens=ints([8, 9]))),
    ("seq_lens_q[0] is 6", dense(seq_lens_q=ints([6, 5]))),
    ("seq_starts[1] is 8", dense(seq_starts=ints([7, 8]))),
    ("seq_starts_q[0] is -2", dense(seq_starts_q=ints([-2, 0]))),
    ("block_table[1, 1] is 6", paged(block_table=ints([[0, 1], [2, 6]]))),
    ("block_table[0, 0] is -1", paged(block_table=ints([[-1, 1], [2, 3]]))),
    ("prefix_ranges[1, 0] is (3, 2)", dense(prefix_ranges=ints([[[0, 1]], [[3, 2]]]))),
    ("indices[3, 0] is 4", ragged(indices=ints([[0], [0], [0], [4], *[[4]] * 5]))),
    ("indices[9, 0] is -2", dense(indices=ints([[0]] * 9 + [[-2]]))),
]

BAD_OPTIONS = [
    ("attn_type is 'cross'", dense(attn_type="cross")),
    ("backend is 'fastest'; known backends: ", dense(backend="fastest")),
    ("scale is nan", dense(scale=math.nan)),
    ("scale is 1e+39", dense(scale=1e39)),
    ("softcap is 0", dense(softcap=0)),
    ("softcap is -30", dense(softcap=-30)),
    ("softcap is inf", dense(softcap=math.inf)),
    ("window is (-2, 0)", dense(window=(-2, 0))),
    ("k_scale is 0", dense(k_scale=0.0)),
    ("v_scale is -1", dense(v_scale=-1.0)),
    ("max_seqlen_q is -1", dense(max_seqlen_q=-1)),
    ("max_seqlen_q is 4", ragged(max_seqlen_q=4)),
    ("max_seqlen_k is 6", dense(max_seqlen_k=6)),
    ("seq_lens is required", paged(seq_lens=None)),
    ("cu_seqlens_q was given", dense(cu_seqlens_q=ints([0, 5, 10]))),
    ("cu_seqlens_k was given", dense(cu_seqlens_k=ints([0, 7, 14]))),
    ("cu_seqlens_k was given", paged(cu_seqlens_k=ints([0, 7, 15]))),
    ("seq_lens was given", ragged(seq_lens=ints([4, 5]))),
    ("seq_lens_q was given", ragged(seq_lens_q=ints([4, 5]))),
    ("seq_starts was given", ragged(seq_starts=ints([0, 0]))),
    ("seq_starts was given", paged(seq_starts=ints([0, 0]))),
    ("seq_starts_q was given", ragged(seq_starts_q=ints([0, 0]))),
]

BAD_DTYPES = [
    ("q has dtype int32", dense(q=zeros(2, 5, 4, 16, dtype=torch.int32))),
    ("q has dtype float8_e4m3", dense(q=zeros(2, 5, 4, 16, dtype=torch.float8_e4m3fn))),
    ("k has dtype bfloat16", dense(k=zeros(2, 7, 2, 16, dtype=torch.bfloat16))),
    ("v has dtype float16", dense(k=zeros(2, 7, 2, 16, dtype=torch.float8_e5m2))),
    ("cu_seqlens_q has dtype float32", ragged(cu_seqlens_q=torch.tensor([0.0, 4.0, 9.0]))),
    ("seq_lens has dtype bool", dense(seq_lens=torch.tensor([True, True]))),
    ("block_table has dtype float16", paged(block_table=zeros(2, 2))),
    ("mask has dtype int32", dense(mask=zeros(5, 7, dtype=torch.int32))),
    ("sinks has dtype int32", dense(sinks=ints([0, 0, 0, 0]))),
    ("indices has dtype float16", dense(indices=zeros(10, 1))),
]


def each(cases):
    return pytest.mark.parametrize(("message", "call"), cases, ids=[case[0] for case in cases])


def assert_refused(error, message, call):
    out = torch.full((*call["q"].shape[:-1], call["v"].shape[-1]), 3.0, dtype=torch.float16)
    for function in (regard.attention, regard.plan):
        with pytest.raises(error, match=re.escape(message)):
            function(**call, out=out)
    assert (out == 3).all()


@pytest.mark.parametrize("call", [dense(), ragged(), paged()], ids=["dense", "ragged", "paged"])
def test_the_calls_that_get_spoilt_are_sound(call):
    assert regard.attention(**call).shape == call["q"].shape


@each(BAD_SHAPES + BAD_INDICES + BAD_OPTIONS)
def test_a_bad_value_is_named(message, call):
    assert_refused(ValueError, message, call)


@each(BAD_DTYPES)
def test_a_bad_dtype_is_named(message, call):
    assert_refused(TypeError, message, call)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dropout", 0.1),
        ("causal", "yes"),
        ("scale", "1"),
        ("window", 4),
        ("window", (1, 2, 3)),
        ("window", (1.5, 0)),
        ("max_seqlen_q", 5.5),
        ("backend", 0),
        ("mask", "causal"),
    ],
)
def test_an_option_that_is_unknown_or_of_the_wrong_type_is_named(name, value):
    assert_refused((TypeError, ValueError), name, dense(**{name: value}))


@pytest.mark.parametrize(
    ("error", "message", "out"),
    [
        (ValueError, "out has shape [2, 4, 5, 16]", zeros(2, 4, 5, 16)),
        (TypeError, "out has dtype float32", zeros(2, 5, 4, 16, dtype=torch.float32)),
        (ValueError, "its elements overlap", zeros(2, 5, 1, 16).expand(2, 5, 4, 16)),
    ],
)
def test_a_bad_out_is_named(error, message, out):
    with pytest.raises(error, match=re.escape(message)):
        regard.attention(**dense(), out=out)


@pytest.mark.parametrize("name", ["q", "k", "v", "mask"])
def test_out_may_not_overwrite_an_input(name):
    call = {array: torch.randn(2, 8, 8, 8) for array in ("q", "k", "v", "mask")}
    before = call[name].clone()
    with pytest.raises(ValueError, match=f"out shares memory with {name}"):
        regard.attention(**call, out=call[name])
    assert torch.equal(call[name], before)


def test_out_may_be_another_slice_of_the_inputs_buffer():
    q, k, v, out = torch.randn(9, 4, 2, 16).unbind(1)
    assert torch.equal(regard.attention(q, k, v), regard.attention(q, k, v, out=out))


def test_a_backend_for_another_device_is_unsupported():
    with pytest.raises(regard.Unsupported, match="device cpu is not supported; offered: cuda"):
        regard.attention(**dense(backend="hopper"))


@pytest.mark.parametrize("name", ["k", "v", "cu_seqlens_q"])
def test_an_array_on_another_device_is_named(name, why_no_gpu):
    if why_no_gpu:
        pytest.skip(why_no_gpu)
    call = {key: array if key == name else array.cuda() for key, array in ragged().items()}
    with pytest.raises(ValueError, match=f"{name} is on cpu; expected cuda:0"):
        regard.attention(**call)
