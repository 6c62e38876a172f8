"""bench/run.py, cpu.py and step.py from their command lines."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest

import cpu
import regard
import run
import step
from bench_tests.support import KINDS, STEP, small_row
from harness import builds
from harness.results import Duel, Outcome

ON_CPU = ["--device", "cpu"]


def row_file(tmp_path, **rows):
    listed = [dataclasses.asdict(small_row(name=name, **fields)) for name, fields in rows.items()]
    (tmp_path / "rows.json").write_text(json.dumps(listed))
    return ["--workloads", str(tmp_path / "rows.json")]


def test_a_run_beside_the_peers(tmp_path, capsys):
    rows = row_file(tmp_path, bias=KINDS["bias"], video={"mask": "blocks", "seqs": [[1, 9, 9]]})
    output = ["--json", str(tmp_path / "run.json"), "--backends", "auto", "reference"]
    assert run.main([*ON_CPU, "--quick", *rows, *output]) == 0
    bias, video = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert (bias["best_peer"], list(bias["ratios"])) == ("sdpa", ["auto", "reference"])
    assert bias["backends"]["reference"]["note"].startswith("reference")
    assert video["backends"]["auto"]["note"].startswith("cpu")
    text = capsys.readouterr().out
    assert "fa3 is not timed: it needs a GPU" in text


def test_a_wrong_result_is_the_exit_status(tmp_path, monkeypatch, capsys):
    plan = regard.plan
    monkeypatch.setattr(regard, "plan", lambda *x, **given: plan(*x, **given | {"scale": 1}))
    assert run.main([*ON_CPU, *row_file(tmp_path, plain={}), "--peers"]) == 1
    assert "plain, Regard, wrong: its relative error is" in capsys.readouterr().out


def test_two_builds_take_turns(tmp_path):
    """The other build prints, has no rows of its own, and drops soft caps."""
    other = shutil.copytree(Path(regard.__file__).parent, tmp_path / "other" / "regard")
    for name in ("_workloads.py", "_sweep.py", "workloads.json"):
        (other / name).unlink()
    with (other / "__init__.py").open("a") as file:
        file.write("print('hello')\n_plan = plan\n")
        file.write("plan = lambda *x, **given: _plan(*x, **given | {'softcap': None})\n")
    rows = row_file(tmp_path, step=STEP, capped=KINDS["softcap"])
    against = ["--against", str(other.parent), "--seconds", "1e-6", "--backends", "cpu"]
    status = run.main([*ON_CPU, *rows, *against, "--json", str(tmp_path / "run.json")])

    step, capped = json.loads((tmp_path / "run.json").read_text())["duels"]
    assert step["this"]["error"] == step["other"]["error"] > 0  # So the inputs are the same.
    assert len(step["ratios"]) == builds.FEWEST_ROUNDS
    assert (capped["this"]["status"], capped["other"]["status"]) == ("right", "wrong")
    assert status == step["slower"]


def test_turns_cancel_a_drifting_clock():
    order = []

    class Drifting:
        def __init__(self, name, cost):
            self.name, self.cost = name, cost

        def ask(self, _):
            order.append(self.name)
            return self.cost * (100 + len(order))

    right = Outcome("right")
    duel = Duel("row", "test", "cpu", right, right)
    duel = builds.in_turns(duel, Drifting("A", 1.05), Drifting("B", 1), seconds=0)
    assert "".join(order[:8]) == "ABBABAAB"
    assert (duel.ratio, duel.is_slower) == (pytest.approx(1.05), True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--only", "nothing"], "workload is 'nothing'; known workloads: qwen3vl-1-image"),
        (["--sweep", "1", "--only", "main"], "known workloads: encoder-0"),
        (["--backends", "hopper"], "--backends has 'hopper'; known on cpu: auto, "),
        (["--backends", "cpu", "cpu"], "a name twice"),
        (["--peers", "fa3"], "fa3 cannot be timed: it needs a GPU"),
        (["--peers", "sdpa", "--vllm-kernels", "x"], "neither fa3 nor flashmla"),
        (["--against", "no/such"], "holds no regard/"),
        (["--against", ".", "--peers"], "--peers does not apply with --against"),
        (["--against", ".", "--seconds", "nan"], "--seconds is nan"),
        (["--seconds", "1"], "only with --against"),
        (["--json", "no/such/run.json"], "there is no folder no/such"),
        (["--workloads", "no/such.json"], "No such file"),
    ],
)
def test_bad_arguments(capsys, arguments, words):
    with pytest.raises(SystemExit) as stop:
        run.main([*ON_CPU, *arguments])
    assert stop.value.code == 2
    assert words in capsys.readouterr().err


ROW = dataclasses.asdict(small_row())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (ROW, "must hold a list"),
        ([], "it has no rows"),
        ([ROW, ROW], "row 2 repeats the name 'row'"),
        ([ROW | {"causal": True}], "unexpected keyword argument 'causal'"),
        ([ROW | {"heads": "4"}], "row 'row': heads is '4' (str); expected an integer"),
        ([ROW | {"seqs": [[1, 2]]}], "expected [count, query length, key length]"),
        ([ROW | {"mask": "bias"}], "needs sequences of equal lengths"),
        ([ROW | {"dtype": "bf16"}], "must be one of bfloat16, float16, float32"),
    ],
)
def test_bad_rows(tmp_path, capsys, content, words):
    (tmp_path / "rows.json").write_text(json.dumps(content))
    with pytest.raises(SystemExit):
        run.main([*ON_CPU, "--workloads", str(tmp_path / "rows.json")])
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    "fields", [{}, STEP | {"seqs": [[2, 1, 21]]}, {"type": "decoder", "seqs": [[2, 9, 9]]}]
)
def test_the_cpu_script_gives_both_sides_the_same_problem(fields):
    case = cpu.make_case(small_row(**fields), "float32", scale=2)
    ours, theirs = cpu.own_run(case)(), cpu.pytorch_run(case)().transpose(1, 2)
    for sequence, length in enumerate(case.q_lens):
        assert (ours - theirs)[sequence, :length].abs().max() < 1e-5
    assert cpu.measure(case, 1e-6, [1, 1])[:2] == ["row", "float32"]


def test_a_steps_own_work_is_timed(capsys):
    step.main([*ON_CPU, "--prepared", "2", "--stored", "1"])
    lines = [line.split(" | ") for line in capsys.readouterr().out.splitlines()]
    assert [cells[1] for cells in lines if cells[0] == "| 2"] == ["none", "1", "1"]
    (stored,) = [cells for cells in lines if cells[0] == "| 1"]
    assert [float(cell.strip(" |")) > 0 for cell in stored[1:]] == [True] * 5
