"""The calls that go straight to a library's kernel, and what selection does with the others."""

import math
import random

import pytest
import torch
from conformance import test_plain_calls as plain
from conformance.problems import normal

import regard
from regard._adapters import ADAPTERS, _torch_version

from . import stand_ins

only_flashinfer = pytest.mark.parametrize("adapter", ["flashinfer"], indirect=True)
only_flash_attn = pytest.mark.parametrize("adapter", ["flash_attn"], indirect=True)


def decoding(**options):
    sequences = normal("cpu", [1, 1], [40, 7], heads=4, kv_heads=2)
    return sequences.arranged("paged", causal=True, max_seqlen_q=1, **options)


def operations(work):
    """The names of those of PyTorch's that are not views, outside the stand-ins."""
    with torch.profiler.profile() as profile:
        work()
    outermost = {event.name for event in profile.events() if event.cpu_parent is None}
    views = "view", "as_strided", "flatten", "slice", "empty", "new_empty", "set_"
    return {name.removeprefix("aten::") for name in outermost} - {*views}


def watched(function):
    def call(*arguments, **options):
        with torch.profiler.record_function("library"):
            return function(*arguments, **options)

    return call


@only_flashinfer
@pytest.mark.parametrize("layout", ["paged", "paged_dense"])
@pytest.mark.parametrize("name", plain.STEPS)
@pytest.mark.parametrize("layer", plain.LAYERS)
def test_flashinfers_steps(adapter, layer, name, layout):
    backend, _ = adapter
    plain.test_an_engines_step(backend, layer, name, layout)
    problem = plain.step(backend, layer, plain.STEPS[name], layout=layout, spare=1)
    direct = (name, layout) != ("prompts", "paged_dense")
    assert (regard.plan(*problem.arrays, **problem.options).backend == backend.name) == direct


@only_flashinfer
@pytest.mark.parametrize("prepared", [False, True])
def test_flashinfer_follows_changed_lengths(adapter, prepared):
    plain.test_a_replay_follows_the_lengths(adapter[0], prepared)


@only_flash_attn
@pytest.mark.parametrize("name", plain.STEPS)
@pytest.mark.parametrize("layer", plain.LAYERS)
def test_flash_attns_steps(adapter, layer, name):
    plain.test_an_engines_step(adapter[0], layer, name, "ragged")


@only_flashinfer
def test_flashinfer_writes_into_out_with_no_index_work(adapter, monkeypatch):
    name = "trtllm_batch_decode_with_kv_cache"
    monkeypatch.setattr(stand_ins, name, watched(getattr(stand_ins, name)))
    problem = decoding()
    plan, out = regard.plan(*problem.arrays, **problem.options), problem.new_out()
    assert operations(lambda: plan(*problem.arrays, out=out)) == {"library", "fill_"}


@only_flash_attn
def test_flash_attns_result_is_copied_only_into_a_callers_out(adapter):
    backend, module = adapter
    module._package = watched(module._package)
    problem = normal("cpu", [30, 9]).arranged()
    plan, out = regard.plan(*problem.arrays, **problem.options), problem.new_out()
    assert plan.backend == backend.name
    assert operations(lambda: plan(*problem.arrays)) == {"library"}
    assert operations(lambda: plan(*problem.arrays, out=out)) == {"library", "copy_"}


@only_flashinfer
@pytest.mark.parametrize(
    ("options", "words"),
    [({"block_size": 48}, "blocks of 16"), ({"return_lse": True}, "return_lse")],
)
def test_a_slow_call_is_declined_unless_it_is_forced(adapter, monkeypatch, options, words):
    backend, _ = adapter
    problem = decoding(**options)
    plan = regard.plan(*problem.arrays, **problem.options)
    [reason] = plan.selection.rejected[backend.name]
    assert (plan.backend, reason.code, words in reason) == ("cpu", "plan_failed", True)
    backend.check(problem)
    monkeypatch.setenv("REGARD_BACKEND", backend.name)
    assert regard.plan(*problem.arrays, **problem.options).backend == backend.name


@only_flashinfer
def test_a_failed_compile_is_told_once_and_not_tried_again(adapter, monkeypatch, caplog):
    attempts = []

    def fail(*arguments, **options):
        attempts.append(options)
        raise RuntimeError("nvcc was not found")

    monkeypatch.setattr(stand_ins, "trtllm_batch_decode_with_kv_cache", fail)
    problem = decoding()
    for _ in range(3):
        selection = regard.plan(*problem.arrays, **problem.options).selection
        assert selection.backend == "cpu"
        assert "nvcc was not found" in selection.rejected[adapter[0].name][0]
    assert (len(attempts), caplog.text.count("flashinfer is set aside")) == (1, 1)


def test_flashinfer_is_advised_only_for_its_blackwell_kernels(imported):
    """The order is in C++, and the adapter's own rule in Python."""
    module, dice, advised = imported("flashinfer"), random.Random(0), 0
    for _ in range(600):
        size, group = dice.choice([64, 72, 128, 256]), dice.choice([1, 5, 16, 17])
        block_size, causal = dice.choice([None, 1, 16, 32, 48, 64, 128]), dice.random() < 0.7
        window, lse, padding = (dice.random() < 0.2 for _ in range(3))
        config = regard.Config(
            head_size=size,
            num_heads=group,
            num_kv_heads=1,
            block_size=block_size,
            attn_type="decoder",
            causal=causal,
            has_window=window,
            return_lse=lse,
            has_padding=padding,
        )
        notes = regard.select(config, "cuda:sm100", without=["flashinfer"]).notes
        hinted = any("install flashinfer" in note for note in notes)
        assert hinted == (regard.select(config, "cuda:sm100").backend == "flashinfer")
        advised += hinted

        q, k = torch.empty(1, 5, group, size), torch.empty(1, block_size or 9, 1, size)
        options = {"causal": causal, "max_seqlen_q": 5, "max_seqlen_k": 9, "return_lse": lse}
        options |= {"block_table": torch.zeros(1, 9)} if block_size else {}
        options |= {"window": (3, -1)} if window else {}
        options |= {"seq_lens_q": torch.ones(1)} if padding else {}
        assert hinted == (math.log2(size).is_integer() and not module.detour(q, k, k, options))
    assert advised > 30


@pytest.mark.parametrize(("version", "missing"), [("2.6.0+cu124", True), ("2.11.0", False)])
def test_adapters_say_which_pytorch_they_need(monkeypatch, version, missing):
    monkeypatch.setattr("importlib.metadata.version", lambda package: version)
    _torch_version.cache_clear()
    declined = set()
    for each in ADAPTERS[1:]:
        try:
            each.probe(None)
        except regard.Declined as reason:
            declined.add((each.name, "needs 2.8 or later" in str(reason)))
    _torch_version.cache_clear()
    assert declined == ({("flash_attn", True), ("flex_attention", True)} if missing else set())
