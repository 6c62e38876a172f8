"""`regard.flash_attn` against FlashAttention's documented meaning, written out in plain PyTorch."""

import inspect
import itertools

import pytest
import torch
from torch.testing import assert_close

import regard
from regard.flash_attn import (
    _kvcache,
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)

SLOPES = torch.tensor([0.5, 0.25, 0.1, 0.0])
SCORE_OPTIONS = [
    {},
    {"causal": True, "softmax_scale": 0.4},
    {"window_size": (2, 1), "softcap": 1.5},
    {"causal": True, "window_size": (3, 3), "alibi_slopes": SLOPES},
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def attend(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0, alibi_slopes=None
):
    """One sequence's `[tokens, heads, size]` result and `[heads, tokens]` log-sum-exp."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * (softmax_scale or q.shape[-1] ** -0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    left, right = (torch.inf if x < 0 else x for x in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -torch.inf)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1).nan_to_num(), v), scores.logsumexp(-1)


def stacked(results):
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True))


def test_arguments_are_in_the_original_order():
    scores = "softmax_scale causal window_size softcap"
    tail = f"dropout_p {scores} alibi_slopes deterministic return_attn_probs"
    for function, names in {
        flash_attn_func: f"q k v {tail}",
        flash_attn_varlen_func: "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k "
        f"{tail} block_table",
        flash_attn_with_kvcache: "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens "
        f"cache_batch_idx cache_leftpad block_table {scores} rotary_interleaved alibi_slopes "
        "num_splits return_softmax_lse",
    }.items():
        assert list(inspect.signature(function).parameters) == names.split()


@pytest.mark.parametrize("options", SCORE_OPTIONS)
@pytest.mark.parametrize(("q_len", "kv_len"), [(2, 9), (9, 2)])
def test_dense(q_len, kv_len, options):
    q, (k, v) = torch.randn(3, q_len, 4, 16), torch.randn(2, 3, kv_len, 2, 16)
    wanted = stacked(attend(*row, **options) for row in zip(q, k, v, strict=True))
    assert_close(flash_attn_func(q, k, v, **options), wanted[0])
    found = flash_attn_func(q, k, v, **options, deterministic=True, return_attn_probs=True)
    assert_close(found, (*wanted, torch.empty(0)))


def test_slopes_for_each_sequence(device):
    x, slopes = torch.randn(3, 5, 4, 8), torch.rand(3, 4)
    wanted = torch.cat(
        [flash_attn_func(y, y, y, alibi_slopes=s) for y, s in zip(x[:, None], slopes, strict=True)]
    )
    x, slopes = x.to(device), slopes.to(device)
    assert_close(flash_attn_func(x, x, x, alibi_slopes=slopes).cpu(), wanted)
    with pytest.raises(ValueError, match=r"alibi_slopes has shape \[2, 4\]"):
        flash_attn_func(x, x, x, alibi_slopes=slopes[:2])


@pytest.mark.parametrize("options", SCORE_OPTIONS)
@pytest.mark.parametrize("paged", [False, True])
def test_varlen(paged, options):
    q_lens, k_lens, table = [3, 0, 6], [8, 2, 5], int32([[4, 1], [0, 0], [5, 2]])
    q, caches = torch.randn(9, 4, 16), torch.randn(2, 6, 4, 2, 16)
    k, v = (
        [x[row].flatten(0, 1)[:n] for row, n in zip(table, k_lens, strict=True)] for x in caches
    )
    outs, lses = zip(
        *(attend(*row, **options) for row in zip(q.split(q_lens), k, v, strict=True)), strict=True
    )
    offsets = (int32([0, *itertools.accumulate(x)]) for x in (q_lens, k_lens))
    found = flash_attn_varlen_func(
        q,
        *(caches if paged else map(torch.cat, (k, v))),
        *offsets,
        6,
        8,
        **options,
        return_attn_probs=True,
        block_table=table if paged else None,
    )
    assert_close(found, (torch.cat(outs), torch.cat(lses, 1), torch.empty(0)))


@pytest.mark.parametrize(
    "window", [(2, 1), [2, 1], torch.tensor([2, 1]), tuple(torch.tensor([2, 1]))]
)
def test_stacked_operands_and_every_form_of_a_window(window):
    qkv, offsets = torch.randn(2, 5, 3, 4, 8), int32([0, 5, 10])
    wanted = flash_attn_func(*qkv.unbind(2), 0.0, 0.3, False, (2, 1), 2.0, SLOPES, False, True)
    tail, rows = (0.0, 0.3, False, window, 2.0, SLOPES, False, True), qkv.flatten(0, 1)
    package = regard.flash_attn
    assert_close(package.flash_attn_qkvpacked_func(qkv, *tail), wanted)
    assert_close(package.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *tail), wanted)
    for out, lse, _ in (
        package.flash_attn_varlen_qkvpacked_func(rows, offsets, 5, *tail),
        package.flash_attn_varlen_kvpacked_func(
            rows[:, 0], rows[:, 1:], offsets, offsets, 5, 5, *tail
        ),
    ):
        assert_close((out, lse), (wanted[0].flatten(0, 1), wanted[1].transpose(0, 1).flatten(1)))
    with pytest.raises(ValueError, match=r"qkv has shape .*expected \[batch, tokens, 3, heads"):
        package.flash_attn_qkvpacked_func(qkv[:, :, 1:])


def test_dropout_is_refused():
    x, offsets = torch.ones(1, 2, 1, 8), int32([0, 2])
    with pytest.raises(ValueError, match=r"dropout_p is 0\.1"):
        flash_attn_func(x, x, x, 0.1)
    with pytest.raises(ValueError, match=r"dropout_p is 0\.1"):
        flash_attn_varlen_func(x[0], x[0], x[0], offsets, offsets, 2, 2, 0.1)


def turned(x, cos, sin, interleaved):
    pairs = cos.shape[-1]
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    result, cos, sin = x.clone(), cos[:, None], sin[:, None]
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., second] * cos + x[..., first] * sin
    return result


CACHE_LAYOUTS = {
    "rows": {},
    "chosen rows": {"cache_batch_idx": int32([4, 0])},
    "left padding": {"cache_leftpad": int32([2, 1])},
    "chosen and padded": {"cache_batch_idx": int32([4, 0]), "cache_leftpad": int32([2, 1])},
    "paged": {"block_table": int32([[5, 0, 2], [1, 4, 3]])},
}


def cache_call(layout):
    """The arguments of a step in which two sequences, with room for 12 keys, gain 3 each."""
    angles = torch.randn(12, 4)
    caches = torch.randn(2, 6, 4 if layout == "paged" else 12, 2, 16)
    return {
        "q": torch.randn(2, 3, 4, 16),
        "k_cache": caches[0].clone(),
        "v_cache": caches[1].clone(),
        "k": torch.randn(2, 3, 2, 16),
        "v": torch.randn(2, 3, 2, 16),
        "rotary_cos": angles.cos(),
        "rotary_sin": angles.sin(),
        "cache_seqlens": int32([9, 3]),
    } | CACHE_LAYOUTS[layout]


def expected_step(call, interleaved, options):
    """The result and both caches after `call`, which is left as it is."""
    k_cache, v_cache, results = call["k_cache"].clone(), call["v_cache"].clone(), []
    for b, end in enumerate(call["cache_seqlens"].tolist()):
        if "block_table" in call:
            blocks, offsets = call["block_table"][b].repeat_interleave(4), torch.arange(12) % 4
        else:
            blocks, offsets = call.get("cache_batch_idx", int32([0, 1]))[[b] * 12], torch.arange(12)
        new = list(range(end, end + 3))
        at = new if options.get("causal") or "window_size" in options else [end] * 3
        q = turned(call["q"][b], call["rotary_cos"][at], call["rotary_sin"][at], interleaved)
        k = turned(call["k"][b], call["rotary_cos"][new], call["rotary_sin"][new], interleaved)
        k_cache[blocks[new], offsets[new]], v_cache[blocks[new], offsets[new]] = k, call["v"][b]
        seen = slice(call.get("cache_leftpad", [0, 0])[b], end + 3)
        keys, values = (x[blocks[seen], offsets[seen]] for x in (k_cache, v_cache))
        results.append(attend(q, keys, values, **options))
    return stacked(results), k_cache, v_cache


@pytest.mark.parametrize("options", SCORE_OPTIONS)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("layout", CACHE_LAYOUTS)
def test_appending_to_a_cache(layout, interleaved, options):
    call = cache_call(layout)
    wanted = expected_step(call, interleaved, options)
    found = flash_attn_with_kvcache(
        **call, **options, rotary_interleaved=interleaved, return_softmax_lse=True
    )
    assert_close((found, call["k_cache"], call["v_cache"]), wanted)
    assert call["cache_seqlens"].tolist() == [9, 3]


@pytest.mark.parametrize("layout", CACHE_LAYOUTS)
def test_appending_in_half_precision_on_each_device(layout, device):
    call, options = cache_call(layout), {"causal": True, "window_size": (5, 0)}
    (out, lse), *caches = expected_step(call, True, options)
    placed = {
        name: x.to(device, torch.half if x.is_floating_point() else None)
        for name, x in call.items()
    }
    found = flash_attn_with_kvcache(**placed, **options, return_softmax_lse=True)
    results = [x.float().cpu() for x in (*found, placed["k_cache"], placed["v_cache"])]
    assert_close(results, [out, lse, *caches], rtol=0, atol=0.01)


@pytest.mark.parametrize("layout", ["rows", "chosen rows", "paged"])
def test_a_decoding_step_needs_no_separate_operations(layout, device, monkeypatch):
    call = cache_call(layout)
    (out, _), *caches = expected_step(call, True, {"causal": True})
    for name in ("rotary", "write_kv", "attention"):
        monkeypatch.delattr(_kvcache, name)
    placed = {name: x.to(device) for name, x in call.items()}
    found = flash_attn_with_kvcache(**placed, causal=True), placed["k_cache"], placed["v_cache"]
    assert_close([x.cpu() for x in found], [out, *caches])


@pytest.fixture
def unchecked(device, monkeypatch):
    """A device that checks no index. The CPU is made to skip slots and clamp lengths as a GPU."""

    def write_kv(k, v, k_cache, v_cache, slots):
        regard.write_kv(k, v, k_cache, v_cache, slots.where(slots < k_cache[..., 0, 0].numel(), -1))

    def attention(*arrays, seq_lens, **options):
        room = 12 - options.get("seq_starts", torch.tensor(0))
        return regard.attention(*arrays, seq_lens=seq_lens.minimum(room), **options)

    if device == "cpu":
        monkeypatch.setattr(_kvcache, "_check_range", lambda *_: None)
        monkeypatch.setattr(_kvcache, "_is_a_step", lambda *_, **__: False)
        monkeypatch.setattr(_kvcache, "write_kv", write_kv)
        monkeypatch.setattr(_kvcache, "attention", attention)
    return device


@pytest.mark.parametrize("end", [10, 12, 40])
@pytest.mark.parametrize("layout", CACHE_LAYOUTS)
def test_tokens_that_do_not_fit_are_not_stored(layout, end, unchecked):
    """The rotary tables are as long as the cache, so they have no rows for those tokens either."""
    call = cache_call(layout) | {"cache_seqlens": int32([end, 3])}
    placed = {name: x.to(unchecked, copy=True) for name, x in call.items()}
    out = flash_attn_with_kvcache(**placed, causal=True)

    for token in range(3):
        fitting = [b for b, start in enumerate([end, 3]) if start + token < 12]
        step = call | {name: call[name][:, token : token + 1] for name in "qkv"}
        step["cache_seqlens"] = call["cache_seqlens"] + token
        if "block_table" not in step:
            step.setdefault("cache_batch_idx", int32([0, 1]))
        shared = "k_cache", "v_cache", "rotary_cos", "rotary_sin"
        step = {name: x if name in shared else x[fitting] for name, x in step.items()}
        wanted = flash_attn_with_kvcache(**step, causal=True)
        assert_close(out[1, token].cpu(), wanted[-1, 0], rtol=0, atol=1e-4)
    assert_close([placed[name].cpu() for name in shared], [call[name] for name in shared])


@pytest.mark.parametrize("cache_seqlens", [None, 7])
@pytest.mark.parametrize("num_splits", [0, 1])
def test_reading_a_cache(cache_seqlens, num_splits):
    q, (k, v) = torch.randn(2, 3, 4, 16), torch.randn(2, 2, 12, 2, 16)
    wanted = flash_attn_func(q, k[:, :cache_seqlens], v[:, :cache_seqlens], causal=True)
    options = {"cache_seqlens": cache_seqlens, "num_splits": num_splits, "causal": True}
    assert_close(flash_attn_with_kvcache(q, k, v, **options), wanted)
    pages = (x.view(6, 4, 2, 16) for x in (k, v))
    table = torch.arange(6).view(2, 3)
    assert_close(flash_attn_with_kvcache(q, *pages, block_table=table, **options), wanted)


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"cache_seqlens": int32([10, 3])}, ValueError, r"cache_seqlens\[0\] is 10; .* 0 to 9"),
        ({"cache_seqlens": -1}, ValueError, r"cache_seqlens\[0\] is -1"),
        ({"cache_seqlens": torch.ones(2)}, TypeError, "cache_seqlens has dtype torch.float32"),
        ({"cache_seqlens": int32([1])}, ValueError, r"cache_seqlens has shape \[1\]"),
        ({"cache_seqlens": None}, ValueError, "k was given without cache_seqlens"),
        ({"v": None}, ValueError, "k was given without v"),
        ({"k": None, "v": None}, ValueError, "rotary_cos was given without k"),
        ({"rotary_sin": None}, ValueError, "rotary_cos was given without rotary_sin"),
        (dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(11, 4)), ValueError, "rotary_cos"),
        ({"k": torch.ones(1, 6, 2, 16)}, ValueError, r"k has shape \[1, 6, 2, 16\]"),
        ({"cache_batch_idx": int32([0, -1])}, ValueError, r"cache_batch_idx\[1\] is -1"),
        ({"cache_leftpad": int32([0, 4])}, ValueError, r"cache_leftpad\[1\] is 4; .* 0 to 3"),
        (CACHE_LAYOUTS["paged"] | CACHE_LAYOUTS["left padding"], ValueError, "cache_leftpad was"),
        ({"num_splits": 4}, ValueError, "num_splits is 4"),
    ],
)
def test_a_refused_step_writes_nothing(changes, error, words):
    call = cache_call("rows")
    before = call["k_cache"].clone(), call["v_cache"].clone()
    with pytest.raises(error, match=words):
        flash_attn_with_kvcache(**call | changes)
    assert_close((call["k_cache"], call["v_cache"]), before)


def test_compiled():
    def step(call, x, offsets):
        packed = flash_attn_varlen_func(x, x, x, offsets, offsets, len(x), len(x), causal=True)
        dense = flash_attn_func(x[None], x[None], x[None], softcap=2.0)
        return flash_attn_with_kvcache(**call, causal=True), packed, dense

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    call, others = cache_call("rows"), (torch.randn(7, 2, 8), int32([0, 2, 7]))
    call |= {"rotary_cos": torch.randn(20, 4), "rotary_sin": torch.randn(20, 4)}
    eager_call = {name: x.clone() for name, x in call.items()}
    assert_close(compiled(call, *others), step(eager_call, *others))
    # A sequence that outgrows its row must not spill into the next.
    with pytest.raises(ValueError, match="slots"):
        compiled(call | {"cache_seqlens": int32([10, 3])}, *others)
    assert_close(call, eager_call)
