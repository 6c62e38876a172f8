"""`regard tune`, and `explain` with its profile. No test depends on which backend is faster."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("no_hub")

QUICK = ["--platform", "cpu", "--max-seconds", "1e-4"]
LAYER = ["--head-size", "8", "--attn-type", "encoder", "--dtype", "float32"]
MODEL = {
    "model_type": "qwen2_5_vl",
    "dtype": "float32",
    "text_config": {"hidden_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1},
    "vision_config": {"hidden_size": 8, "num_heads": 1},
}


def command(*arguments, extra="none", status=0):
    """Only Regard's own backends are timed, since PyTorch's take long to start."""
    script = Path(__file__).with_name("command.py")
    done = subprocess.run(
        [sys.executable, script, extra, *arguments], capture_output=True, text=True
    )
    assert done.returncode == status, done.stderr
    return done


def test_a_model_is_tuned_and_explain_follows_the_profile(save, tmp_path):
    done = command("tune", save(MODEL), *QUICK, "--json")
    found = json.loads(done.stdout)
    assert (found["passed"], found["profile"]) == (True, "regard.profile")
    assert [(layer["name"], layer["config"]["block_size"]) for layer in found["layers"]] == [
        ("vision_windows", None),
        ("vision", None),
        ("text full", None),
        ("text full", 16),
    ]
    for layer in found["layers"]:
        assert sorted(layer["ranking"]) == ["cpu", "reference"]
        for trial in layer["trials"]:
            assert all(one["error"] < trial["tolerance"] for one in trial["measurements"])
    assert "12/12" in done.stderr  # Three configs, two batches each, two backends.
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "regard.profile"]

    profile = tmp_path / "regard.profile"
    profile.write_text(profile.read_text().replace("cpu reference", "reference cpu"))
    for flags in ([], ["--block-size", "48"]):
        arguments = ["explain", ".", "--platform=cpu", "--profile=regard.profile", "--json", *flags]
        for layer in json.loads(command(*arguments).stdout)["layers"]:
            assert (layer["backend"], layer["profile"]) == ("reference", "regard.profile")


def test_a_wrong_backend_is_shown_and_then_passed_over():
    text = command("tune", *LAYER, *QUICK, "-o", "own.profile", extra="zeros", status=1).stdout
    checks = {words[0]: words[-1] for words in map(str.split, text.splitlines()) if words}
    assert (checks["zeros"], checks["cpu"]) == ("FAILED", "passed")
    assert "Wrote own.profile" in text

    arguments = ["explain", *LAYER, "--platform", "cpu"]
    assert "zeros on cpu" in command(*arguments, extra="zeros").stdout
    assert "not zeros:" in command(*arguments, "--profile", "own.profile", extra="zeros").stdout


def test_an_interrupted_run_leaves_the_old_profile(tmp_path):
    (tmp_path / "regard.profile").write_text("old")
    command("tune", *LAYER, *QUICK, extra="interrupt", status=130)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_damaged_profile_is_set_aside(tmp_path, as_json):
    (tmp_path / "cut.profile").write_text("regard-prof")
    (layer,) = as_json("explain", *LAYER, "--platform=cpu", "--profile=cut.profile")["layers"]
    assert (layer["backend"], layer["profile"]) == ("cpu", None)
    assert "cut.profile is set aside" in layer["notes"][0]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-o .", "which is a folder"),
        ("-o no/such/file", "there is no folder no/such"),
        ("-o config.json", "which is the model's config"),
        ("--platform cuda:sm90", "only a description"),
        ("--max-seconds 0", "max_seconds is 0"),
        ("--batch-invariant", "unrecognized arguments: --batch-invariant"),
    ],
)
def test_bad_arguments_are_refused_before_any_timing(save, refused, flags, words):
    printed = refused("tune", save(MODEL), *flags.split())
    assert (words in printed.err, printed.out) == (True, "")


def test_a_forced_backend_leaves_nothing_to_tune(save, refused, monkeypatch):
    monkeypatch.setenv("REGARD_BACKEND", "cpu")
    assert "REGARD_BACKEND forces cpu" in refused("tune", save(MODEL), *QUICK).err
