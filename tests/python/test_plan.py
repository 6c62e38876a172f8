"""What a plan reports, keeps and checks. The conformance suite covers graphs and streams."""

import gc
import re
import weakref

import pytest
import torch

import regard


def layer(dtype=torch.float32):
    return [torch.randn(12, heads, 16, dtype=dtype) for heads in (4, 2, 2)]


def offsets():
    return torch.tensor([0, 5, 12], dtype=torch.int32)


def test_a_plan_gives_what_attention_gives_for_each_layer():
    options = {"cu_seqlens_q": offsets(), "causal": True, "window": (3, 0), "return_lse": True}
    plan = regard.plan(*layer(), **options)
    layers = [layer() for _ in range(3)]
    results = [plan(*arrays) for arrays in layers]
    for arrays, result in zip(layers, results, strict=True):
        torch.testing.assert_close(result, regard.attention(*arrays, **options), rtol=0, atol=0)


def test_a_plan_reports_its_choice():
    plan = regard.plan(*layer(torch.bfloat16), attn_type="encoder_only", softcap=30)
    assert plan.config == regard.Config(
        head_size=16,
        num_heads=4,
        num_kv_heads=2,
        dtype="bfloat16",
        attn_type="encoder_only",
        has_softcap=True,
    )
    assert plan.selection == regard.select(plan.config, "cpu")
    assert plan.backend == plan.selection.backend == "cpu"
    assert plan.description


def test_a_plan_falls_back_and_says_why():
    plan = regard.plan(*layer(torch.float64))
    assert plan.backend == "reference"
    assert [reason.code for reason in plan.selection.rejected["cpu"]] == ["dtype"]


@pytest.mark.parametrize(
    ("options", "attn_type", "causal"),
    [
        ({}, "encoder", False),
        ({"causal": True}, "decoder", True),
        ({"attn_type": "decoder"}, "decoder", True),
        ({"attn_type": "decoder", "causal": False}, "decoder", False),
        ({"attn_type": "encoder_decoder"}, "encoder_decoder", False),
    ],
)
def test_attn_type_and_causal_default_from_each_other(options, attn_type, causal):
    config = regard.plan(*layer(), **options).config
    assert (config.attn_type, config.causal) == (attn_type, causal)


def test_planning_writes_nothing_and_its_out_is_the_default():
    arrays, first, second = layer(), torch.zeros(12, 4, 16), torch.zeros(12, 4, 16)
    plan = regard.plan(*arrays, out=first)
    assert plan(*arrays, out=second) is second
    assert not first.any()
    assert plan(*arrays) is first
    assert torch.equal(first, second)


def test_a_plan_keeps_its_option_arrays_but_not_the_layer():
    arrays, cu_seqlens = layer(), offsets()
    plan = regard.plan(*arrays, cu_seqlens_q=cu_seqlens)
    q, kept = weakref.ref(arrays[0]), weakref.ref(cu_seqlens)
    del arrays, cu_seqlens
    gc.collect()
    assert q() is None
    assert kept() is not None
    del plan
    gc.collect()
    assert kept() is None


def test_host_indices_are_checked_at_every_run():
    arrays, cu_seqlens, out = layer(), offsets(), torch.zeros(12, 4, 16)
    plan = regard.plan(*arrays, cu_seqlens_q=cu_seqlens)
    cu_seqlens[2] = 13
    with pytest.raises(ValueError, match=re.escape("cu_seqlens_q[2] is 13")):
        plan(*arrays, out=out)
    assert not out.any()


@pytest.mark.parametrize("name", ["q", "k", "v", "out"])
def test_a_run_must_have_the_planned_shapes_and_dtypes(name):
    call = dict(zip("qkv", layer(), strict=True))
    plan = regard.plan(**call)
    call["out"] = torch.zeros(12, 4, 16)
    with pytest.raises(ValueError, match=rf"{name} has shape \[11, "):
        plan(**call | {name: call[name][:11]})
    with pytest.raises(ValueError, match=rf"{name} has shape \[1, 12, "):
        plan(**call | {name: call[name][None]})
    with pytest.raises(TypeError, match=f"{name} has dtype float16"):
        plan(**call | {name: call[name].half()})
    assert not call["out"].any()


def test_a_run_takes_no_options():
    arrays = layer()
    with pytest.raises(TypeError, match="causal"):
        regard.plan(*arrays)(*arrays, causal=True)


def test_a_latent_plan_needs_values_that_lie_in_the_keys():
    q, k = torch.randn(1, 4, 24), torch.randn(2, 8, 1, 24)
    paging = {"block_table": torch.tensor([[1, 0]]), "seq_lens": torch.tensor([11])}
    plan = regard.plan(q, k, k[..., :16], **paging)
    assert plan.config.use_mla
    with pytest.raises(ValueError, match="v is not a view of k's leading channels"):
        plan(q, k, k[..., :16].clone())


@pytest.mark.parametrize("name", sorted(regard.backends()))
def test_a_run_on_unaligned_rows_is_right_or_refused(name, why_no_gpu):
    capabilities = regard.backends()[name]
    if capabilities.device == "cuda" and why_no_gpu:
        pytest.skip(why_no_gpu)
    q, k, v = (array.to(capabilities.device) for array in layer(torch.float16))
    try:
        plan = regard.plan(q, k, v, causal=True, backend=name)
    except regard.Unsupported as refusal:
        pytest.skip(refusal.selection.rejected[name][0])
    shifted = torch.cat([k[..., :1], k], -1)[..., 1:]
    if "unaligned" in capabilities.features:
        torch.testing.assert_close(plan(q, shifted, v), plan(q, k, v), atol=1e-3, rtol=1e-3)
    else:
        with pytest.raises(ValueError, match="k has rows that are not contiguous on a 16-byte"):
            plan(q, shifted, v)
