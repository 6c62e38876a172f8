"""The oracle, and the calls that it holds to account."""

import sys
import types
from unittest import mock

import pytest
import torch

import regard
from bench_tests.support import KINDS, STEP, small_row
from harness import masks, own, peers, timing
from harness.call import Call
from harness.case import FP8, Case
from harness.oracle import Oracle
from harness.peers import flashinfer, pytorch, vllm
from harness.trial import Trial


def trial_of(**fields):
    return Trial(small_row(**fields), timing.QUICK, "cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_the_oracle_agrees_with_the_reference_backend(kind):
    trial = trial_of(**KINDS[kind], dtype="float32")
    outcome = trial.measure(lambda case: own.regard_call(case, "reference"))
    assert (outcome.status, outcome.note.partition(":")[0]) == ("right", "reference")
    assert outcome.error < 1e-6
    assert outcome.microseconds > 0


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        *((kind, kind) for kind in ("window", "softcap", "sinks")),
        *((kind, "mask") for kind in ("bias", "key_gap", "segments", "tree")),
        ("alibi", "alibi_slopes"),
        ("sparse", "indices"),
    ],
)
def test_an_option_that_is_ignored_gives_no_time(monkeypatch, kind, option):
    plan = regard.plan
    monkeypatch.setattr(regard, "plan", lambda *x, **given: plan(*x, **given | {option: None}))
    outcome = trial_of(**KINDS[kind]).measure(own.regard_call)
    assert (outcome.status, outcome.microseconds) == ("wrong", None)


@pytest.mark.parametrize("token", [0, -1])
def test_nan_at_either_end_is_wrong(token):
    trial = trial_of(seqs=[[1, 300, 300]])
    out = own.regard_call(trial.cases[0]).run()
    out[token, 0, 0] = torch.nan
    assert trial.measure(lambda _: Call(lambda: out)).status == "wrong"


def test_a_block_mask_means_its_squares():
    case = Case(small_row(mask="blocks", seqs=[[1, 200, 1000]]), "cpu")
    assert Oracle(case).error(own.regard_call(case).run()) < 5e-3
    full = case.mask.repeat_interleave(masks.BLOCK, 2).repeat_interleave(masks.BLOCK, 3)
    out = regard.attention(*case.dense(), mask=full[..., :200, :1000])
    assert Oracle(case).error(out) < 5e-3


def test_a_refusal_is_told_from_a_failure():
    def broken(_):
        raise RuntimeError("an illegal address\nand advice")

    refused = trial_of().measure(lambda case: own.regard_call(case, "hopper"))
    assert (refused.status, refused.is_fault) == ("refused", False)
    assert refused.note.startswith("hopper: ")
    failed = trial_of().measure(broken)
    assert (failed.status, failed.note, failed.is_fault) == ("failed", "an illegal address", True)


@pytest.mark.parametrize("kind", KINDS)
def test_sdpa_is_right_or_refuses(kind):
    seqs = KINDS[kind].get("seqs", [[2, 20, 20]])[:1]
    (sdpa,) = peers.load(["sdpa"], "cpu")[0].values()
    runs = kind in ("fused", "cross", "bias", "key_gap", "segments", "tree")
    outcome, _ = trial_of(**KINDS[kind] | {"seqs": seqs}).check(sdpa)
    assert outcome.status == ("right" if runs else "refused")


def test_an_unpaged_peer_gets_the_keys_of_a_cache():
    trial = trial_of(**STEP | {"seqs": [[3, 1, 21]], "shared_prefix": [1, 8]})
    assert trial.check(pytorch.sdpa)[0].status == "right"


@pytest.mark.parametrize("peer", [pytorch.fa2, pytorch.cudnn])
def test_pytorch_accepts_the_arguments_for_its_gpu_kernels(peer):
    with pytest.raises(NotImplementedError, match="arguments from the 'CPU' backend"):
        peer(Case(small_row(kv_heads=4), "cpu")).run()


def test_fa3_gets_a_latent_cache_in_two_parts_and_a_schedule_to_match():
    module = mock.Mock()
    call = vllm.fa3(module, Case(small_row(**STEP, mla=True, value_size=24, fp8=True), "cpu"))
    call.run()
    arrays, options = module.flash_attn_varlen_func.call_args
    assert [array.shape[-1] for array in (*arrays, options["q_v"])] == [8, 8, 24, 24]
    assert (arrays[0].dtype, call.tolerance) == (FP8, 0.2)
    schedule = module.get_scheduler_metadata.call_args.kwargs
    assert (schedule["headdim"], schedule["headdim_v"], schedule["qkv_dtype"]) == (8, 24, FP8)
    assert schedule["num_splits"] == options["num_splits"] == 32


def test_flashinfer_gets_the_block_table_as_lists(monkeypatch):
    monkeypatch.setattr(flashinfer, "_workspace", lambda _: None)
    module, case = mock.Mock(), Case(small_row(**STEP | {"seqs": [[1, 1, 16], [1, 1, 17]]}), "cpu")
    flashinfer.flashinfer(module, case)
    plan = module.BatchDecodeWithPagedKVCacheWrapper.return_value.plan
    offsets, pages, last = plan.call_args.args[:3]
    assert (offsets.tolist(), last.tolist()) == ([0, 2, 5], [8, 1])
    assert torch.equal(case.k[pages].flatten(0, 1)[:33], case.packed[1])


def test_vllms_kernels_come_from_vllm_or_from_the_package_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setitem(sys.modules, "flashinfer", None)
    kernels = types.SimpleNamespace(FA3_AVAILABLE=True)
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn.flash_attn_interface", kernels)
    monkeypatch.setitem(sys.modules, "vllm.third_party.flashmla.flash_mla_interface", None)
    monkeypatch.setitem(sys.modules, "kernels.flash_mla_interface", kernels)

    found, absent = peers.load(None)
    assert ("fa3" in found, list(absent)) == (True, ["flashmla", "flashinfer"])
    assert list(peers.load(["flashmla"], vllm_kernels="kernels")[0]) == ["flashmla"]
    with pytest.raises(ValueError, match="fa3 cannot be timed: No module named 'no_such_package'"):
        peers.load(None, vllm_kernels="no_such_package")
