"""Writing keys and values into paged caches."""

import math
import re

import pytest
import torch

import regard

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
UNWRITTEN = 7.0


def arguments(
    device, dtype=torch.float16, cache_dtype=None, *, slots=(5, -1, 0, 11), sizes=(16, 8)
):
    """A sound call, into four blocks of three slots."""
    torch.manual_seed(0)
    call = {"slots": torch.tensor(slots, dtype=torch.int64, device=device)}
    for name, size in zip("kv", sizes, strict=True):
        call[name] = torch.randn(len(slots), 2, size).to(device, dtype)
        call[f"{name}_cache"] = torch.full((4, 3, 2, size), UNWRITTEN).to(
            device, cache_dtype or dtype
        )
    return call


def assert_holds(cache, rows, slots):
    """The cache has `rows` at those `slots` that lie in it, and is otherwise as it was."""
    got = cache.cpu().double().flatten(0, 1)
    want = torch.full_like(got, UNWRITTEN)
    for slot, row in zip(slots.tolist(), rows.cpu().double(), strict=True):
        if 0 <= slot < len(want):
            want[slot] = row
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def assert_copied(call):
    for name in "kv":
        assert_holds(call[f"{name}_cache"], call[name], call["slots"])


def assert_untouched(call):
    assert all((call[name].float() == UNWRITTEN).all() for name in ("k_cache", "v_cache"))


@pytest.mark.parametrize("sizes", [(16, 8), (1, 3), (576, 72)], ids=str)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, *FP8], ids=str)
def test_rows_are_copied_to_their_slots(device, dtype, index_dtype, sizes):
    call = arguments(device, dtype, sizes=sizes)
    call["slots"] = call["slots"].to(index_dtype)
    regard.write_kv(**call)
    assert_copied(call)


def test_any_strides(device):
    call = arguments(device, sizes=(16, 16))
    call["k"], call["v"] = torch.stack([call["k"], call["v"]], -1).unbind(-1)
    both = torch.full((4, 2, 2, 3, 17), UNWRITTEN, dtype=torch.float16, device=device)
    call["k_cache"], call["v_cache"] = both[..., 1:].transpose(2, 3).unbind(1)
    regard.write_kv(**call)
    assert_copied(call)
    assert (both[..., 0] == UNWRITTEN).all()


@pytest.mark.parametrize(
    ("tokens", "heads", "sizes"),
    [(3000, 4, (32, 32)), (1, 17, (512, 64)), (300, 17, (64, 512)), (3, 300, (8, 4))],
    ids=str,
)
def test_more_than_one_thread_or_block_takes(device, tokens, heads, sizes):
    blocks = tokens // 48 + 2
    call = {"slots": torch.randperm(blocks * 48, device=device)[:tokens]}
    for name, size in zip("kv", sizes, strict=True):
        call[name] = torch.randn(tokens, heads, size, device=device)
        call[f"{name}_cache"] = torch.full((blocks, 48, heads, size), UNWRITTEN, device=device)
    regard.write_kv(**call)
    assert_copied(call)


@pytest.mark.parametrize("slots", [(), (-1, -1)], ids=["no_tokens", "all_skipped"])
def test_nothing_to_write(device, slots):
    call = arguments(device, slots=slots)
    regard.write_kv(**call)
    assert_untouched(call)


@pytest.mark.parametrize("cache_dtype", [*FP8, torch.bfloat16], ids=str)
def test_rows_are_divided_by_their_scale_and_rounded(device, cache_dtype):
    """Powers of two, so that the division is exact at any precision."""
    call = arguments(device, torch.bfloat16, cache_dtype)
    per_head = torch.tensor([0.125, 4.0], device=device)
    regard.write_kv(**call, k_scale=0.25, v_scale=per_head)
    assert_holds(call["k_cache"], (call["k"] / 0.25).to(cache_dtype), call["slots"])
    assert_holds(call["v_cache"], (call["v"] / per_head[:, None]).to(cache_dtype), call["slots"])


@pytest.mark.parametrize("cache_dtype", FP8, ids=str)
def test_fp8_saturates_and_keeps_nan(device, cache_dtype):
    call = arguments(device, torch.float32, cache_dtype, slots=[4], sizes=(6, 6))
    largest = torch.finfo(cache_dtype).max
    call["k"][:] = call["v"][:] = torch.tensor([1e9, -1e9, math.inf, -math.inf, math.nan, largest])
    regard.write_kv(**call, v_scale=0.5)
    stored = largest * torch.tensor([1, -1, 1, -1, math.nan, 1]).expand(1, 2, 6)
    assert_holds(call["k_cache"], stored, call["slots"])
    assert_holds(call["v_cache"], stored, call["slots"])


def latent(device, cache_dtype=None):
    call = arguments(device, cache_dtype=cache_dtype)
    return call | {"v": call["k"][..., :8], "v_cache": call["k_cache"][..., :8]}


@pytest.mark.parametrize("cache_dtype", [torch.float16, torch.float8_e4m3fn], ids=str)
def test_a_latent_cache_is_written_through_its_keys(device, cache_dtype):
    call = latent(device, cache_dtype)
    regard.write_kv(**call, k_scale=0.5, v_scale=0.5)
    assert_holds(call["k_cache"], (2 * call["k"]).to(cache_dtype), call["slots"])


def test_a_latent_cache_cannot_hold_other_values_or_another_scale(device):
    call = latent(device)
    with pytest.raises(ValueError, match="v_cache shares memory with k_cache"):
        regard.write_kv(**call | {"v": call["v"] + 1})
    with pytest.raises(ValueError, match="v_scale differs from k_scale"):
        regard.write_kv(**call, k_scale=2.0)
    assert_untouched(call)


def test_attention_reads_back_what_was_written():
    call = arguments("cpu", torch.float32, torch.float8_e4m3fn, slots=[9, 10, 11, 3, 4])
    scales = {"k_scale": 0.013, "v_scale": torch.tensor([0.02, 0.3])}
    regard.write_kv(**call, **scales)
    q = torch.randn(4, 2, 16)
    paging = {"block_table": torch.tensor([[3, 1]]), "seq_lens": torch.tensor([5])}
    got = regard.attention(q, call["k_cache"], call["v_cache"], **paging, **scales)
    want = regard.attention(q, call["k"], call["v"])
    assert torch.dist(got, want) / want.norm() < torch.finfo(torch.float8_e4m3fn).eps / 2


@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ([0, 12], "slots[1] is 12"),
        ([0, -2], "slots[1] is -2"),
        ([0, 2**32 + 1], f"slots[1] is {2**32 + 1}"),
        ([4, 1, 4], "slots[0] and slots[2] are both 4"),
    ],
)
def test_a_bad_slot_is_named_before_any_is_written(device, slots, message):
    call = arguments(device, slots=slots)
    with pytest.raises(ValueError, match=re.escape(message)):
        regard.write_kv(**call, validate=device != "cpu")
    assert_untouched(call)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_an_unchecked_bad_slot_is_skipped(device):
    call = arguments(device, slots=[3, 12, -2, 2**32 + 1, 2**63 - 1, -(2**63), 8])
    regard.write_kv(**call)
    assert_copied(call)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_a_replay_reads_the_slots_afresh(device):
    call = arguments(device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        regard.write_kv(**call)
    call["slots"].copy_(torch.tensor([1, 2, -1, 7]))
    graph.replay()
    assert_copied(call)


@pytest.mark.parametrize(
    ("error", "message", "name", "spoil"),
    [
        (ValueError, "k has shape [1, 4, 2, 16]", "k", lambda k: k[None]),
        (ValueError, "v has shape [3, 2, 8]", "v", lambda v: v[:3]),
        (ValueError, "slots has shape [3]", "slots", lambda slots: slots[:3]),
        (ValueError, "k_cache has shape [4, 3, 1, 16]", "k_cache", lambda cache: cache[:, :, :1]),
        (ValueError, "v_cache has shape [4, 2, 2, 8]", "v_cache", lambda cache: cache[:, :2]),
        (ValueError, "elements overlap", "k_cache", lambda cache: cache[:1].expand(4, 3, 2, 16)),
        (ValueError, "k_scale is 0", "k_scale", lambda _: 0.0),
        (ValueError, "v_scale is nan", "v_scale", lambda _: math.nan),
        (TypeError, "v has dtype float32", "v", torch.Tensor.float),
        (TypeError, "slots has dtype float32", "slots", torch.Tensor.float),
        (TypeError, "k_cache has dtype bfloat16", "k_cache", torch.Tensor.bfloat16),
        (TypeError, "v_cache has dtype bfloat16", "v_cache", torch.Tensor.bfloat16),
    ],
)
def test_a_bad_argument_is_named(device, error, message, name, spoil):
    call = arguments(device)
    with pytest.raises(error, match=re.escape(message)):
        regard.write_kv(**call | {name: spoil(call.get(name))})
    assert_untouched(call)


def test_rows_that_are_fp8_already_take_no_scale(device):
    call = arguments(device, torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="k has dtype float8_e4m3"):
        regard.write_kv(**call, k_scale=2.0)
    assert_untouched(call)


def test_rows_may_not_lie_in_the_cache(device):
    call = arguments(device)
    with pytest.raises(ValueError, match="k_cache shares memory with k"):
        regard.write_kv(**call | {"k": call["k_cache"][:, 0]})
