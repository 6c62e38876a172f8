"""The registered functions, called as a model calls them."""

import math

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import masking_utils

import regard.transformers

from .support import assert_close

attention = transformers.AttentionInterface()["regard"]
create_mask = transformers.AttentionMaskInterface()["regard"]
LAYER = torch.nn.Module()


def ramp(queries, keys, mask=None, layer=LAYER, **keywords):
    """For each query, the mean of the key positions that it sees."""
    q, k = torch.zeros(1, 1, queries, 8), torch.zeros(1, 1, keys, 8)
    v = k + torch.arange(keys)[:, None]
    return attention(layer, q, k, v, mask, **keywords)[0][0, :, 0, 0].tolist()


def test_sliding_window_counts_the_query():
    assert ramp(8, 8, is_causal=True, sliding_window=4)[-1] == pytest.approx(5.5)
    assert ramp(8, 8, is_causal=False, sliding_window=2)[::7] == pytest.approx([0.5, 6.5])


def test_is_causal_comes_from_the_keyword_and_then_the_layer():
    layer = torch.nn.Module()
    layer.is_causal = True
    assert ramp(2, 5, layer=layer) == pytest.approx([1.5, 2])
    assert ramp(2, 5, layer=layer, is_causal=False) == pytest.approx([2, 2])


def test_softcap_and_scaling():
    q = torch.eye(8)[None, None, :1]
    k, v = torch.cat([0 * q, 8 * q], 2), torch.cat([0 * q, q], 2)
    out, _ = attention(LAYER, q, k, v, None, scaling=1.0, softcap=2.0)
    assert out[0, 0, 0, 0].item() == pytest.approx(0.8807, abs=1e-4)


def test_sinks():
    assert ramp(1, 3, s_aux=torch.nn.Parameter(torch.zeros(1))) == pytest.approx([3 / 4])


def test_bias_and_indices_count_from_the_start_of_the_padded_row():
    padding = torch.tensor([[False, False, True, True, True]])
    mask = create_mask(1, 1, 5, q_offset=4, attention_mask=padding)
    bias = torch.tensor([9, 9, 0, 0, math.log(2)]).view(1, 1, 1, 5)
    assert ramp(1, 5, mask, position_bias=bias) == pytest.approx([(2 + 3 + 2 * 4) / 4])
    assert ramp(1, 5, mask, indices=torch.tensor([[[0, 2, 3]]])) == pytest.approx([2.5])


OFFSETS = torch.tensor([0, 2, 4])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dropout": 0.1}, "dropout is 0.1"),
        ({"output_attentions": True}, "output_attentions is True"),
        ({"block_indices": torch.zeros(1)}, "block_indices"),
        ({"sliding_window": 0}, "sliding_window is 0"),
        ({"sliding_window": 2, "mask": create_mask(1, 4, 4)}, "sliding_window is 2"),
        ({"cu_seq_lens_k": OFFSETS}, "without cu_seq_lens_q"),
        ({"cu_seq_lens_q": OFFSETS, "mask": torch.ones(1, 1, 4, 4)}, "cu_seq_lens_q"),
        ({"cu_seq_lens_q": OFFSETS, "position_bias": torch.ones(1, 1, 4, 4)}, "position_bias"),
        ({"cu_seq_lens_q": OFFSETS, "indices": torch.zeros(1, 4, 1).int()}, "indices"),
    ],
)
def test_what_is_not_honoured_is_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        ramp(4, 4, **keywords)


def eager_attention_forward(module, query, key, value, attention_mask, sinks=None, **kwargs):
    """What this file's layers would run without Regard; only its signature is read."""


class Layer(torch.nn.Module):
    pass


def test_an_unknown_keyword_is_refused_if_eager_attention_takes_it():
    with pytest.raises(ValueError, match="sinks was given, which Layer's eager attention uses"):
        ramp(1, 3, layer=Layer(), sinks=torch.zeros(1, 1, 1, 1))
    assert ramp(1, 3, layer=Layer(), sinks=None, use_cache=True) == pytest.approx([1])


TABLE = torch.tensor([[2, 0, 1, 1]])


@pytest.mark.parametrize(
    "overlay",
    [
        lambda b, h, q, k: k < q,
        lambda b, h, q, k: q <= k,
        lambda b, h, q, k: q == k,
        lambda b, h, q, k: q >= 2,
        lambda b, h, q, k: q - k <= 1,
        lambda b, h, q, k: k > q - 0,
        lambda b, h, q, k: k > q - 1 - 1,
        lambda b, h, q, k: ~(k <= q),
        lambda b, h, q, k: (k <= q) | (k > q - 2),
        lambda b, h, q, k: TABLE[b, k] <= TABLE[b, q],
        lambda b, h, q, k: TABLE[b, q] == TABLE[b, k],
        lambda b, h, q, k: (TABLE[b, k] <= TABLE[b, q]) & ((0 * TABLE)[b, q] == (0 * TABLE)[b, k]),
        lambda b, h, q, k: (k <= q) | (TABLE[b, q] == TABLE[b, k]),
    ],
)
def test_an_overlay_that_resembles_a_known_rule_is_not_taken_for_it(overlay):
    arguments = {"mask_function": overlay, "use_vmap": True, "allow_is_causal_skip": False}
    expected = ramp(4, 4, masking_utils.sdpa_mask(1, 4, 4, **arguments))
    assert ramp(4, 4, create_mask(1, 4, 4, **arguments)) == pytest.approx(expected)


def test_cached_keys_need_offsets_of_their_own():
    with pytest.raises(ValueError, match="cu_seq_lens_k is required"):
        ramp(4, 6, cu_seq_lens_q=OFFSETS)
    assert ramp(4, 6, cu_seq_lens_q=OFFSETS, cu_seq_lens_k=OFFSETS * 3 // 2) == [1, 1, 4, 4]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_follows_its_model_to_another_device(mode):
    with mode():
        mask = create_mask(1, 3, 3, attention_mask=torch.tensor([[False, True, True]])).to("meta")
    assert mask.is_meta
    assert mask.contents.lengths["seq_starts"].is_meta


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_that_uses_the_mask_gets_eager_attentions(mode):
    with mode():
        arguments = {"attention_mask": torch.tensor([[False, True, True]])}
        mask, expected = (
            make(1, 3, 3, **arguments) for make in (create_mask, masking_utils.eager_mask)
        )
        assert torch.equal(mask[:, 0] + 1, expected[:, 0] + 1)
        assert torch.equal(torch.cat([mask, mask], -1), torch.cat([expected, expected], -1))
        mask[..., 1] = -torch.inf
        assert ramp(3, 3, mask)[-1] == pytest.approx(2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_only_passed_on_stays_lengths(mode):
    with mode(), regard.transformers.record() as calls:
        mask = create_mask(1, 3, 3, attention_mask=torch.tensor([[False, True, True]]))
        assert ramp(3, 3, mask.to("cpu").contiguous()) == pytest.approx([0, 1, 1.5])
    assert not calls[0].config.has_mask


def test_a_model_that_negates_the_mask_gets_the_hidden_keys():
    assert create_mask(1, 2, 2).logical_not().tolist() == [[[[False, True], [False, False]]]]


@st.composite
def masks(draw):
    """The mask function's arguments, for any cache and padding."""
    queries, past = draw(st.integers(1, 5)), draw(st.integers(0, 5))
    kv_offset = draw(st.integers(0, past))
    unfilled, size = draw(st.sampled_from([0, 0, 3])), draw(st.integers(1, 4))
    tokens = past + queries
    ends = st.tuples(st.integers(0, tokens), st.integers(0, tokens)).map(sorted)
    run = ends.map(lambda end: [end[0] <= token < end[1] for token in range(tokens)])
    row = run | st.lists(st.booleans(), min_size=tokens, max_size=tokens)
    functions = [
        masking_utils.causal_mask_function,
        masking_utils.bidirectional_mask_function,
        masking_utils.sliding_window_causal_mask_function(size),
        masking_utils.sliding_window_bidirectional_mask_function(size),
        masking_utils.chunked_causal_mask_function(size, torch.zeros(2, dtype=torch.int64)),
    ]
    ids = st.lists(st.integers(-1, 2), min_size=tokens + unfilled, max_size=tokens + unfilled)
    ids = torch.tensor(draw(st.tuples(ids | ids.map(sorted), ids.map(sorted))))
    blocks, window = (
        masking_utils.blockwise_overlay(ids),
        masking_utils.sliding_window_overlay(size),
    )
    with_blocks = [masking_utils.or_masks(function, blocks) for function in functions[:4]]
    if draw(st.booleans()):
        outer = [window, masking_utils.causal_mask_function, functions[3]]
        functions = with_blocks + [masking_utils.and_masks(with_blocks[0], x) for x in outer]
    return {
        "batch_size": 2,
        "q_length": queries,
        "kv_length": tokens - kv_offset + unfilled,
        "q_offset": past,
        "kv_offset": kv_offset,
        "mask_function": draw(st.sampled_from(functions)),
        "attention_mask": draw(st.none() | st.tuples(row, row).map(torch.tensor)),
    }


@given(masks())
@settings(max_examples=800, deadline=None, derandomize=True, database=None)
def test_real_queries_see_what_sdpas_mask_shows_them(arguments):
    queries, keys = arguments["q_length"], arguments["kv_length"]
    # Each key's value is its own channel, so a result names the keys that were seen.
    q, v = torch.zeros(2, 1, queries, keys), torch.eye(keys).expand(2, 1, -1, -1)
    out, _ = attention(LAYER, q, v, v, create_mask(**arguments))
    visible = masking_utils.sdpa_mask(**arguments, allow_is_causal_skip=False)[:, 0]
    padding = arguments["attention_mask"]
    real = ... if padding is None else padding[:, -queries:]
    assert_close(out[:, :, 0][real], (visible / visible.sum(-1, keepdim=True).clamp(min=1))[real])


def test_layers_that_share_a_mask_share_nothing_in_which_they_differ():
    padding = torch.tensor([[0, 1, 1, 1, 1], [1, 1, 1, 1, 1]], dtype=torch.bool)
    q, k, v = torch.randn(3, 2, 4, 5, 8)
    forced = torch.nn.Module()
    vars(forced)["_regard_backend"] = "reference"
    calls = [
        ((LAYER, q, k, v), {}),
        ((LAYER, v, q, k), {}),
        ((LAYER, q, k, v), {"scaling": 2.0}),
        ((LAYER, q, k, v), {"softcap": 0.5}),
        ((LAYER, q, k, v), {"s_aux": torch.zeros(4)}),
        ((LAYER, q, k[:, :2], v[:, :2]), {}),
        ((LAYER, q, k.mT.contiguous().mT, v), {}),
        ((LAYER, q.half(), k.half(), v.half()), {}),
        ((forced, q, k, v), {}),
    ]

    def results(mask_for_each_call):
        with regard.transformers.record() as selections:
            outs = [
                attention(*arguments, mask_for_each_call(), **keywords)[0]
                for arguments, keywords in calls
                for _ in range(2)
            ]
            with torch.autocast("cpu"):
                outs.append(attention(forced, q, k, v, mask_for_each_call())[0])
        return outs, [selection.backend for selection in selections]

    shared = create_mask(2, 5, 5, attention_mask=padding)
    outs, backends = results(lambda: shared)
    wanted_outs, wanted_backends = results(lambda: create_mask(2, 5, 5, attention_mask=padding))
    torch.testing.assert_close(outs, wanted_outs, rtol=0, atol=0)
    assert backends == wanted_backends

    shared[:, :, :, 1] = -math.inf
    torch.testing.assert_close(
        attention(forced, q, k, v, shared)[0], attention(forced, q, k, v, shared.clone())[0]
    )
