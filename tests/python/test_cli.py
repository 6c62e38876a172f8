"""The `regard` command. Times are checked for sense, never for speed."""

import dataclasses
import json
import subprocess
import sys

import pytest

import regard
from regard import _core
from regard._cli import bench, main, plot
from regard._workloads import Comparison, Measurement, Workload, named_workloads

QUICK = ["--max-seconds", "0.02"]


def run_json(capsys, *arguments):
    status = main([*arguments, "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_backends_shows_the_declarations(capsys):
    assert main(["backends"]) == 0
    text = capsys.readouterr().out
    lines = [line.split() for line in text.splitlines()]
    declared = [*regard.backends("cuda:sm90").values(), *regard.backends("cpu").values()]
    for feature in regard.backends()["reference"].features:
        cells = [cell for words in lines if words[:1] == [feature] for cell in words[1:]]
        assert cells == ["yes" if feature in one.features else "-" for one in declared]
    assert "Platform cpu" in text
    assert ("CPU-only" in text) != _core.built_with_cuda()


def test_backends_as_json(capsys):
    status, found = run_json(capsys, "backends")
    assert (status, list(found["platforms"])) == (0, regard.platforms())
    assert list(found["backends"]) == list(regard.backends())
    assert found["backends"]["reference"]["head_sizes"] == "1 to 1024"


def test_list(capsys):
    assert main(["bench", "--list"]) == 0
    assert set(named_workloads()) <= set(capsys.readouterr().out.split())
    _, rows = run_json(capsys, "bench", "--list")
    assert [row["name"] for row in rows] == list(named_workloads())


def test_the_demo_needs_no_torch():
    code = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('regard')"
    command = [sys.executable, "-c", code, "bench", "qwen3vl-small", *QUICK]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for words in ("16 heads of 72, fused QKV", "Choice: ", "vision=True", "FLOP/s", "Check passed"):
        assert words in text


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("float16", 1e-3)])
def test_bench_measures_each_backend_that_fits(capsys, dtype, bound):
    status, found = run_json(
        capsys, "bench", "bert-small", "--platform=cpu", "--dtype", dtype, *QUICK
    )
    assert (status, found["backend"], found["dtype"], found["tolerance"]) == (
        0,
        "cpu",
        dtype,
        bound,
    )
    first, *_, last = (one["backend"] for one in found["measurements"])
    assert (first, last) == ("cpu", "reference")
    assert found["operations"] == 4 * 12 * 64 * (128**2 + 2 * 37**2 + 90**2 + 4 * 19**2)
    for one in found["measurements"]:
        assert bound / 1000 < one["error"] < bound
        assert one["seconds"] > 0


def test_a_slow_backend_runs_a_stated_part(capsys, monkeypatch):
    monkeypatch.setenv("REGARD_VISION_BACKEND", "reference")
    arguments = ["bench", "qwen3vl-1-image", "--platform", "cpu", "--max-seconds", "1e-9"]
    _, found = run_json(capsys, *arguments)
    (only,) = found["measurements"]
    assert only["operations"] == 2 * (4 * 16 * 72 * 4096)  # Two queries.
    assert main(arguments) == 0
    text = capsys.readouterr().out
    assert "0.0488%" in text
    assert "forced by REGARD_VISION_BACKEND" in text


@pytest.mark.parametrize(
    ("traits", "visible_pairs"),
    [
        ({"type": "encoder", "seqs": [[2, 5, 5], [1, 3, 3]], "fused_qkv": True}, 59),
        ({"type": "encoder", "seqs": [[1, 5, 5]], "window": [1, 2]}, 3 + 4 + 4 + 3 + 2),
        ({"type": "encoder_decoder", "seqs": [[2, 1, 7], [1, 2, 3]], "block_size": 3}, 20),
        ({"type": "decoder", "seqs": [[1, 2, 5], [1, 4, 2]]}, 4 + 5 + 1 + 2),
        ({"type": "decoder", "seqs": [[1, 4, 4]], "window": [1, 0], "value_size": 8}, 7),
        (
            {"type": "decoder", "seqs": [[3, 1, 9]], "block_size": 4, "value_size": 8, "mla": True},
            27,
        ),
    ],
)
def test_every_kind_of_workload_is_counted_and_checked(traits, visible_pairs):
    workload = Workload(name="", group="", heads=4, kv_heads=2, head_size=16, **traits)
    found = _core.measure(workload, "float32", "cpu", 1)
    assert found.operations == 2 * 4 * (16 + traits.get("value_size", 16)) * visible_pairs
    assert found.selection.config.use_mla == workload.mla
    rows = 4 * sum(count * queries for count, queries, _ in workload.seqs)
    for one in found.measurements:
        assert (one.passed, one.operations, one.checked_rows) == (True, found.operations, rows)


def measured_rows(monkeypatch, capsys, *arguments):
    """The workloads that the command hands to the extension, and what it prints."""
    rows, measure = [], _core.measure
    monkeypatch.setattr(_core, "measure", lambda *given: rows.append(given[0]) or measure(*given))
    status, found = run_json(capsys, "bench", "--platform=cpu", "--max-seconds=1e-9", *arguments)
    assert status == 0
    return rows, found


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("--q-len 5", {"type": "decoder", "heads": 1, "kv_heads": 1, "seqs": [(1, 5, 5)]}),
        ("--q-len 5 --vision --fused-qkv", {"type": "encoder", "vision": True, "fused_qkv": True}),
        ("--batch 3 --q-len 2 --kv-len 9 --num-heads 4", {"kv_heads": 4, "seqs": [(3, 2, 9)]}),
        ("--seqs 2x7 3x1x9 --seqs 1x4", {"seqs": [(2, 7, 7), (3, 1, 9), (1, 4, 4)]}),
        ("--q-len 9 --window 3 -1 --softcap 2", {"window": [3, -1], "softcap": 2}),
        ("--q-len 9 --has-sink --has-alibi --top-k 4", {"sinks": True, "alibi": True, "top_k": 4}),
        ("--q-len 9 --mask tree --dtype float16", {"mask": "tree", "dtype": "float16"}),
        ("--q-len 9 --block_size 4 --value-size 8 --use-mla --fp8", {"mla": True, "fp8": True}),
        (
            "--seqs 3x1x9 --block-size 4 --shared-prefix 1 8 --context 0 --batch-invariant",
            {"shared_prefix": [1, 8], "context": 0, "batch_invariant": True},
        ),
    ],
)
def test_a_shape_of_ones_own(monkeypatch, capsys, flags, fields):
    (row,), found = measured_rows(monkeypatch, capsys, "--head-size=16", *flags.split())
    assert {name: getattr(row, name) for name in fields} == fields
    assert (found["workload"], found["dtype"], found["passed"]) == ("custom", row.dtype, True)


@pytest.mark.parametrize(
    "name", ["swin-bias", "image-key-gap", "four-images", "draft-tree", "minilm-float32"]
)
def test_a_part_of_a_wider_row_is_still_that_kind_of_row(monkeypatch, capsys, name):
    monkeypatch.setenv("REGARD_BACKEND", "cpu")
    (row,), found = measured_rows(monkeypatch, capsys, name)
    assert (found["dtype"], found["passed"]) == (row.dtype, True)
    assert ("has_mask=True" in found["report"]) == (row.mask is not None)
    assert 0 < found["measurements"][0]["operations"] < found["operations"]


def test_the_sweep(monkeypatch, capsys):
    _, listed = run_json(capsys, "bench", "--list", "--sweep", "1")
    monkeypatch.setenv("REGARD_BACKEND", "cpu")
    (row,), _ = measured_rows(monkeypatch, capsys, "--sweep", "1", "cross-3")
    assert (len(listed), listed[3]["name"], listed[3]["seqs"]) == (150, "cross-3", row.seqs)


def test_a_block_mask_counts_its_visible_squares(capsys):
    shape = ["--head-size=8", "--num-heads=3", "--vision", "--q-len=200", "--kv-len=1024"]
    status, found = run_json(capsys, "bench", "--platform=cpu", "--mask=blocks", *shape)
    assert (status, found["passed"], found["operations"]) == (0, True, 4 * 8 * 3 * 200 * 256)


def test_a_group_goes_on_past_a_row_that_is_refused(monkeypatch, capsys):
    first = Workload("video", "masks", "encoder", 2, 2, 16, [[1, 9, 9]], vision=True)
    rows = {"video": first, "t5": dataclasses.replace(first, name="t5", vision=False)}
    monkeypatch.setattr(bench, "named_workloads", lambda: rows)
    monkeypatch.setenv("REGARD_BACKEND", "cpu")
    monkeypatch.setenv("REGARD_VISION_BACKEND", "cuda")
    with pytest.raises(SystemExit) as stop:
        main(["bench", "masks", "--platform=cpu", "--json"])
    printed = capsys.readouterr()
    refused, measured = json.loads(printed.out)
    assert "cuda" in refused["refused"]
    assert (measured["workload"], measured["passed"]) == ("t5", True)
    assert (stop.value.code, printed.err) == (2, "regard: no backend fits video\n")


def test_bench_on_a_gpu(capsys):
    if len(regard.platforms()) == 1:
        pytest.skip("no GPU is present, or Regard was built without CUDA")
    status, found = run_json(capsys, "bench", "qwen3vl-small")
    assert (status, found["passed"]) == (0, True)
    assert (found["platform"] == "cuda:0") != ("cuda:0" in found["passed_over"])


@pytest.fixture(scope="module")
def comparison():
    """A real choice with set measurements: the slow one ran a quarter, and one is wrong."""
    selection = regard.select(regard.Config(head_size=64), "cpu")
    measurements = [
        Measurement("cpu", "", 0.002, 4e7, 1e-4, 16, True),
        Measurement("wrong", "", 0.001, 4e7, float("nan"), 16, False),
        Measurement("reference", "", 0.01, 1e7, 1e-4, 16, True),
    ]
    return Comparison(selection, 4e7, 1e-3, measurements)


def test_the_plot_has_a_bar_for_each_speed(comparison):
    figure = plot.draw(comparison, "title", "subtitle")
    (axes,) = figure.axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["reference", "cpu", "wrong"]
    assert [bar.get_width() for bar in axes.patches] == pytest.approx([1, 20, 40])
    assert axes.get_xlabel().startswith("GFLOP/s")
    assert "10.00 ms for 25% of the work" in axes.texts[0].get_text()
    (legend,) = figure.legends
    roles = {key.get_facecolor(): key.get_label() for key in legend.legend_handles}
    assert [roles[bar.get_facecolor()] for bar in axes.patches] == [
        "also fits",
        "chosen",
        "failed the check",
    ]


@pytest.mark.parametrize(
    ("name", "start"), [("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_plot_writes_the_format_named(capsys, monkeypatch, tmp_path, comparison, name, start):
    monkeypatch.setattr(_core, "measure", lambda *_: comparison)
    status, found = run_json(capsys, "bench", "bert-small", "--plot", str(tmp_path / name))
    assert (status, found["passed"]) == (1, False)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_plot_without_matplotlib_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(SystemExit):
        main(["bench", "bert-small", "--plot", "a.png"])
    assert capsys.readouterr() == (
        "",
        "regard: --plot needs matplotlib: pip install 'regard[plot]'\n",
    )


def test_a_failed_check_is_the_exit_status(capsys, monkeypatch):
    measure = _core.measure

    def spoilt(*arguments):
        found = measure(*arguments)
        wrong = dataclasses.replace(found.measurements[0], error=float("nan"), passed=False)
        return dataclasses.replace(found, measurements=[wrong])

    monkeypatch.setattr(_core, "measure", spoilt)
    arguments = ["bench", "bert-small", "--platform", "cpu", *QUICK]
    assert main(arguments) == 1
    assert "FAILED for cpu" in capsys.readouterr().out
    status, found = run_json(capsys, *arguments)
    assert (status, found["passed"], found["measurements"][0]["error"]) == (1, False, None)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "COMMAND"),
        (["bench"], "WORKLOAD"),
        (["bench", "bert"], "workload is 'bert'; known workloads: qwen3vl-1-image"),
        (["bench", "bert-small", "--dtype", "int8"], "'int8'"),
        (["bench", "bert-small", "--platform", "tpu"], "platform is 'tpu'"),
        (["bench", "bert-small", "--platform", "cuda:sm90"], "only a description"),
        (["bench", "bert-small", "--max-seconds", "0"], "max_seconds is 0"),
        (["bench", "bert-small", "--plot", "a.gif"], "it must end in one of .png, .svg, .pdf"),
        (["bench", "bert-small", "--plot", "no/such/a.png"], "there is no folder no/such"),
        (["bench", "--list", "--plot", "a.png"], "--list measures nothing"),
        (["bench", "small", "--plot", "a.png"], "--plot draws one workload, but 4"),
        (["bench", "--sweep", "1", "bert-small"], "known workloads: encoder-0"),
        (["bench", "bert-small", "--fp8"], "--fp8 describes a shape"),
        (["bench", "--q-len", "4"], "a shape with --head-size"),
        *(
            (["bench", "--head-size", "16", *flags.split()], words)
            for flags, words in [
                ("--batch 2", "give --q-len or --seqs"),
                ("--seqs 2x4 --batch 2", "give only one"),
                ("--seqs 2,4", "'2,4' is not COUNTxTOKENS"),
                ("--q-len 0", "each must be at least 1"),
                ("--q-len 4 --batch 20000000", "the batch is 20000000"),
                (f"--q-len {10**30}", "does not fit in 64 bits"),
                ("--q-len 4 --num-heads 4 --num-kv-heads 3", "num_kv_heads is 3"),
                ("--q-len 4 --attn-type causal", "attn_type is 'causal'"),
                ("--q-len 4 --window -2 0", "window is (-2, 0)"),
                ("--q-len 4 --softcap 0", "softcap is 0"),
                ("--q-len 4 --mask causal", "known kinds: bias, key_gap"),
                ("--seqs 1x4 1x5 --mask bias", "equal lengths"),
                ("--seqs 1x5x4 --mask tree", "whose queries are its last keys"),
                ("--q-len 4 --mask bias --top-k 2", "mask and top_k"),
                ("--q-len 4 --context 64", "context is set, which needs a block_size"),
                ("--q-len 4 --block-size 2 --context -1", "context is -1"),
                ("--seqs 2x4 --shared-prefix 1 2", "which needs a block_size"),
                ("--seqs 2x4 --block-size 2 --shared-prefix 2 2", "fewer than the 2 sequences"),
                ("--seqs 2x4 --block-size 2 --shared-prefix 1 5", "the shortest sequence, of 4"),
            ]
        ),
    ],
)
def test_bad_arguments(capsys, arguments, words):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    assert stop.value.code == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        ["explain", "--head-size", "64", "--platform"],
        ["bench", "bert-small", "--platform"],
        ["check"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_byte_that_is_not_utf8_gets_a_message(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*arguments, "a\udcff"])
    assert "is 'a\\udcff', which is not valid text" in capsys.readouterr().err
