"""Tuning, its file, and selection that follows one."""

import os
import re

import numpy as np
import pytest

import regard
from regard import _core

CONFIG = regard.Config(head_size=16, dtype="float32", attn_type="encoder")
OPEN = (-1, -1)
LAYER = (
    "head_size=16 value_size=16 num_heads=1 num_kv_heads=1 dtype=float32 kv_cache_dtype=float32 "
    "attn_type=encoder"
)


def format_1():
    """Profiles of this format are in users' hands, so it must go on being read."""
    return (
        f"regard-profile 1\nrelease {regard.__version__}\ndevice {_core.platforms()['cpu']}\n"
        f"backend cpu\nbackend reference\nlayer {LAYER}\nranking reference cpu\nend\n"
    )


@pytest.fixture
def profile(tmp_path):
    path = tmp_path / "model.profile"
    path.write_text(format_1())
    yield path
    regard.use_profile(None)


@pytest.fixture
def no_adapters():
    """They are slow to start, and test_adapters.py has them."""
    from regard._adapters import ADAPTERS

    for adapter in ADAPTERS:
        regard.unregister_backend(adapter.name)
    yield
    for adapter in ADAPTERS:
        regard.register_backend(adapter)


def test_selection_follows_a_profile_that_it_is_pointed_to(profile, monkeypatch):
    q = np.ones((4, 1, 16), np.float32)
    choice = regard.select(CONFIG, "cpu", profile=profile)
    assert (choice.backend, choice.profile) == ("reference", str(profile))
    assert str(profile) in str(choice)
    assert regard.plan(q, q, q).backend == "cpu"

    regard.use_profile(profile)
    assert regard.plan(q, q, q, return_lse=True).backend == "reference"
    assert regard.plan(q, q, q, backend="cpu").backend == "cpu"
    regard.use_profile(None)
    assert regard.plan(q, q, q).backend == "cpu"
    monkeypatch.setenv("REGARD_PROFILE", str(profile))
    assert regard.plan(q, q, q).backend == "reference"


def test_another_layer_keeps_the_default_order(profile):
    config = regard.Config(head_size=32, dtype="float32", attn_type="encoder")
    choice = regard.select(config, "cpu", profile=profile)
    assert (choice.backend, choice.profile) == ("cpu", None)
    assert "has no layer like this one" in choice.notes[0]


def test_a_profile_of_another_release_is_followed_with_one_notice(profile, caplog):
    profile.write_text(format_1().replace("release ", "release \x1b9"))
    for _ in range(2):
        choice = regard.select(CONFIG, "cpu", profile=profile)
        assert (choice.backend, choice.profile) == ("reference", str(profile))
    (notice,) = caplog.messages
    assert "made by Regard ?9" in notice
    assert notice.endswith("tuning again may help")


def test_an_editors_line_ends_and_byte_order_mark_are_read(profile):
    profile.write_text(format_1(), encoding="utf-8-sig", newline="\r\n")
    assert regard.select(CONFIG, "cpu", profile=profile).backend == "reference"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("device ", "device Other ", "made on Other"),
        ("device ", "device \x1b[2J", "made on ?[2J"),
        ("backend cpu", "backend cpu \x1b[2J", "made with cpu ?[2J"),
        ("backend cpu", "backend cpu\nbackend \x1b[2J", "made with ?[2J, which"),
        ("backend cpu", "backend cpu 2.0", "made with cpu 2.0"),
        ("backend cpu", "backend cpu\nbackend gone", "gone, which is not loaded"),
        ("profile 1", "profile 2", "its format is '2'"),
        ("regard-", "", "does not begin with"),
        ("end\n", "", "cut short"),
        ("end\n", "end\nmore", "text follows 'end'"),
        ("head_size=16", "head_size=x", "line 6: 'x' is not a number"),
        ("head_size=16", "head_size=0", "line 6: head_size is 0"),
        ("ranking reference", "ranking \xff", "line 7: no 'backend' line"),
        ("end\n", "\n" * 2**20 + "end\n", "the most is 1048576"),
    ],
    ids=lambda value: value[:20],
)
def test_a_foreign_or_damaged_profile_is_set_aside_with_one_notice(
    profile, caplog, old, new, cause
):
    profile.write_text(format_1().replace(old, new), encoding="latin-1")
    for _ in range(2):
        choice = regard.select(CONFIG, "cpu", profile=profile)
        assert (choice.backend, choice.profile) == ("cpu", None)
        assert cause in choice.notes[0]
    assert caplog.messages == choice.notes


def test_a_profile_cut_anywhere_is_set_aside(profile):
    for length in range(len(format_1()) - 1):
        profile.write_text(format_1()[:length])
        assert regard.select(CONFIG, "cpu", profile=profile).backend == "cpu"


@pytest.mark.parametrize("make", [lambda path: None, os.mkdir, os.mkfifo])
def test_what_is_no_file_is_set_aside(tmp_path, make):
    make(path := tmp_path / os.fsdecode(b"caf\xe9"))
    assert "cannot be read" in regard.select(CONFIG, "cpu", profile=path).notes[0]


class Careless(regard.Backend):
    name = "careless"
    capabilities = regard.Capabilities(attn_types={"encoder"})

    def attend(self, q, k, v, **options):
        return q


def test_a_backend_that_is_fast_but_wrong_is_passed_over(profile, no_adapters):
    regard.register_backend(Careless())
    try:
        tuner, steps = _core.Tuner("cpu", 0.01), []
        tuning = tuner.tune(CONFIG, OPEN, steps.append)
        tuner.save(profile)
        assert len(steps) == tuner.steps(CONFIG, OPEN) == 6
        assert (set(tuning.ranking), tuning.failed) == ({"cpu", "reference"}, ["careless"])
        choice = regard.select(CONFIG, "cpu", profile=profile)
        assert choice.backend == tuning.ranking[0]
        assert [reason.code for reason in choice.rejected["careless"]] == ["profile"]
        regard.use_profile(profile)
        assert tuner.steps(CONFIG, OPEN) == 6
    finally:
        regard.unregister_backend("careless")


@pytest.mark.parametrize(
    "fields",
    [
        {"has_sink": True, "has_softcap": True, "has_alibi": True, "has_window": True},
        {"use_mla": True, "use_sparse": True, "value_size": 8, "kv_cache_dtype": "float8_e4m3"},
    ],
    ids=["scores", "latent"],
)
def test_tuning_runs_a_layers_options_and_checks_them(profile, no_adapters, fields):
    config = regard.Config(head_size=16, num_heads=2, num_kv_heads=1, dtype="float16", **fields)
    tuner = _core.Tuner("cpu", 0.01)
    tuning = tuner.tune(config, (99, 0) if config.has_window else OPEN, lambda step: None)
    assert (set(tuning.ranking), tuning.failed) == ({"cpu", "reference"}, [])
    for trial in tuning.trials:
        ran = trial.comparison.selection.config
        assert {name: getattr(ran, name) for name in fields} == fields
    tuner.save(profile)
    assert regard.select(config, "cpu", profile=profile).profile == str(profile)


def test_tuning_refuses_what_it_cannot_compare(monkeypatch):
    with pytest.raises(ValueError, match="only a description"):
        _core.Tuner("cuda:sm90", 1)
    with pytest.raises(ValueError, match=re.escape("window is (3, 0), but has_window is not set")):
        _core.Tuner("cpu", 1).steps(CONFIG, (3, 0))
    monkeypatch.setenv("REGARD_BACKEND", "cpu")
    with pytest.raises(ValueError, match="REGARD_BACKEND forces cpu"):
        _core.Tuner("cpu", 1).tune(CONFIG, OPEN, print)


def test_saving_replaces_the_file_whole_and_keeps_a_link(profile):
    (link := profile.with_name("link")).symlink_to(profile)
    with profile.open() as reader:
        _core.Tuner("cpu", 1).save(link)
        assert reader.read() == format_1()
    assert link.is_symlink()
    assert "layer" not in profile.read_text()
    with pytest.raises(IsADirectoryError):
        _core.Tuner("cpu", 1).save(profile.parent)
    with pytest.raises(FileNotFoundError):
        _core.Tuner("cpu", 1).save(profile.parent / "no" / "such")
    assert set(profile.parent.iterdir()) == {profile, link}
