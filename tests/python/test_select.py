"""`select`, its report, and what backends declare. No test here needs a GPU."""

import pickle

import numpy as np
import pytest

import regard
from regard import Config

VISION = Config(head_size=72, num_heads=16, dtype="bfloat16", vision=True)
DECODER = Config(head_size=64, dtype="float32")


def outcome(*arguments, **keywords):
    """The selection, whether or not a backend fits."""
    try:
        return regard.select(*arguments, **keywords)
    except regard.Unsupported as refusal:
        return refusal.selection


def codes(selection, backend):
    return {reason.code for reason in selection.rejected[backend]}


def test_the_cpu_order():
    choice = regard.select(DECODER, "cpu")
    assert (choice.backend, choice.rejected) == ("cpu", {})
    assert choice.alternatives == ["torch_sdpa", "flex_attention", "reference"]
    assert (choice.config, choice.platform, choice.forced_by) == (DECODER, "cpu", None)


def test_moves_on_and_says_why():
    choice = regard.select(Config(head_size=64, dtype="float64"), "cpu")
    assert choice.backend == "reference"
    (reason,) = choice.rejected["cpu"]
    assert (reason.code, reason.message) == ("dtype", reason)
    assert "float64" in reason
    assert reason in str(choice)


def test_the_default_platform_is_the_first_gpu_or_the_cpu():
    cpu, *gpus = regard.platforms()
    assert cpu == "cpu"
    assert outcome(VISION).platform == (gpus[0] if gpus else "cpu")


def test_a_described_hopper_serves_vision():
    choice = regard.select(VISION, platform="cuda:sm90", without=["flashinfer", "cudnn"])
    assert (choice.backend, choice.platform) == ("hopper", "cuda:sm90")


@pytest.mark.parametrize("platform", ["cuda:sm75", "cuda:sm80", "cuda:sm100"])
def test_other_gpus_are_not_given_hopper(platform):
    assert codes(outcome(VISION, platform), "hopper") == {"compute_capability"}


def test_every_reason_is_listed():
    config = Config(head_size=7, dtype="float64", vision=True)
    with pytest.raises(regard.Unsupported) as refusal:
        regard.select(config, "cuda:sm80", backend="hopper")
    selection = refusal.value.selection
    assert {"compute_capability", "dtype", "head_size"} <= codes(selection, "hopper")
    assert isinstance(refusal.value, ValueError)
    assert str(refusal.value) == str(selection)
    assert all(reason in str(selection) for reason in selection.rejected["hopper"])


def test_a_forced_backend_never_falls_back():
    choice = regard.select(DECODER, "cpu", backend="reference")
    assert (choice.backend, choice.forced_by) == ("reference", "backend")
    selection = outcome(VISION, "cpu", backend="hopper")
    assert selection.backend == ""
    assert "device" in codes(selection, "hopper")


def test_without():
    choice = regard.select(DECODER, "cpu", without={"cpu"})
    assert (choice.backend, codes(choice, "cpu")) == ("torch_sdpa", {"unavailable"})


@pytest.mark.parametrize(
    ("variable", "steered", "free"),
    [("REGARD_BACKEND", DECODER, VISION), ("REGARD_VISION_BACKEND", VISION, DECODER)],
)
def test_the_environment_forces(monkeypatch, variable, steered, free):
    monkeypatch.setenv(variable, "reference")
    choice = regard.select(steered, "cpu")
    assert (choice.backend, choice.forced_by) == ("reference", variable)
    assert variable in str(choice)
    assert regard.select(free, "cpu").backend == "cpu"
    assert regard.select(steered, "cpu", backend="cpu").backend == "cpu"
    q = np.zeros((2, 1, 8), np.float32)
    assert regard.plan(q, q, q, vision=steered.vision).backend == "reference"

    monkeypatch.setenv(variable, "")
    assert regard.select(steered, "cpu").backend == "cpu"
    monkeypatch.setenv(variable, "fastest")
    with pytest.raises(ValueError, match=f"{variable} is 'fastest'; known backends"):
        regard.select(steered, "cpu")


def test_reports_cross_processes():
    with pytest.raises(regard.Unsupported) as refusal:
        regard.select(VISION, "cuda:sm80", backend="hopper")
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert (copy.selection, str(copy)) == (refusal.value.selection, str(refusal.value))
    assert codes(copy.selection, "hopper") == {"compute_capability"}
    assert pickle.loads(pickle.dumps(regard.backends())) == regard.backends()


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"config": {"head_size": 64}}, TypeError, "config is {'head_size': 64}"),
        ({"platform": 0}, TypeError, "platform is 0"),
        ({"platform": "tpu"}, ValueError, "platform is 'tpu'; known platforms"),
        ({"platform": "cuda:99"}, ValueError, "cuda:99 is not available"),
        ({"backend": "flash"}, ValueError, "backend is 'flash'; known backends: .*reference"),
        ({"backend": ""}, ValueError, "backend is ''"),
        ({"backend": 1}, TypeError, "backend is 1"),
        ({"without": "cudnn"}, TypeError, "without is 'cudnn'"),
        ({"without": [3]}, TypeError, "without is 3"),
        ({"without": ["cudn"]}, ValueError, "without is 'cudn'"),
    ],
)
def test_bad_arguments_are_named(given, error, words):
    with pytest.raises(error, match=words):
        regard.select(**{"config": DECODER, "platform": "cpu", **given})


def test_declarations():
    declared = regard.backends()
    reference, hopper = declared["reference"], declared["hopper"]
    assert (reference.device, hopper.device) == ("cpu", "cuda")
    assert reference.attn_types == {"decoder", "encoder", "encoder_only", "encoder_decoder"}
    assert reference.kv_cache_dtypes == {"float8_e4m3", "float8_e5m2"}
    assert all(backend.features <= reference.features for backend in declared.values())
    sizes = [0, 1, np.int64(1024), 1025, 2**40, None]
    assert [size for size in sizes if size in reference.head_sizes] == [1, 1024]
    assert str(reference.head_sizes) == "1 to 1024"
    assert [sm for sm in (80, 90, 100) if sm in hopper.compute_capabilities] == [90]
