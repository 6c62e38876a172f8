"""`regard check`, on the example plugin, on the adapters, and on backends that are wrong."""

import json

import pytest

QUICK = "known_answers or each_feature or replay or empty"


def check(python, backend, *arguments, **options):
    return json.loads(
        python("-m", "regard", "check", backend, "--json", *arguments, **options).stdout
    )


@pytest.mark.parametrize(
    ("backend", "cases"),
    [
        ("example_general", QUICK),
        ("TORCH_SDPA", QUICK),
        ("flex_attention", "replay or (each_feature and (softcap or alibi or window or sink))"),
        pytest.param("example_general", "", marks=pytest.mark.slow),
        pytest.param("example_vision", "", marks=pytest.mark.slow),
        pytest.param("example_cpu", "", marks=pytest.mark.slow),
    ],
    ids=lambda value: value[:15],
)
def test_a_sound_backend_conforms(python, example, backend, cases):
    outcome = check(python, backend, "-k", cases, REGARD_PLUGINS=example)
    assert (outcome["backend"], outcome["passed"], outcome["failed"]) == (backend.lower(), True, [])
    assert min(outcome["right"], outcome["refused"]) > 0


VENDOR = """
import regard
from regard._cli import main

class Mine(regard.Backend):
    name = "mine"
    arrays = "torch"
    capabilities = regard.backends()["cpu"]

    def plan(self, q, k, v, **options):
        {fault}
        return lambda *arrays: regard.attention(*arrays, backend="cpu", **options)

regard.register_backend(Mine())
raise SystemExit(main(["check", "mine", "-k", "each_feature and window", "--json"]))
"""


@pytest.mark.parametrize(
    ("fault", "wrong"), [("options.pop('window')", True), ("raise regard.Declined('never')", False)]
)
def test_a_wrong_backend_or_one_that_declines_everything_does_not(python, fault, wrong):
    """Not even if the user's pytest would send the cases to other processes."""
    script = VENDOR.format(fault=fault)
    outcome = json.loads(python("-c", script, status=1, PYTEST_ADDOPTS="-n 2").stdout)
    assert (outcome["passed"], bool(outcome["failed"])) == (False, wrong)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["tpu"], "backend is 'tpu'; known backends"),
        (["hopper", "--platform", "cpu"], "hopper cannot run on cpu"),
        (["hopper", "--platform", "cuda:sm90"], "only a description"),
    ],
)
def test_what_cannot_be_checked_is_an_error(python, arguments, words):
    assert words in python("-m", "regard", "check", *arguments, status=2).stderr


def test_adapters_import_pytorch_only_when_chosen_and_need_it(python):
    python("""
        import sys
        q = np.ones((4, 1, 8), np.float32)
        assert "torch_sdpa" in regard.plan(q, q, q).selection.alternatives
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        choice = regard.select(regard.Config(head_size=16), "cpu", without=["cpu"])
        assert choice.backend == "reference"
        assert choice.rejected["torch_sdpa"] == ["PyTorch is not installed"]
    """)
