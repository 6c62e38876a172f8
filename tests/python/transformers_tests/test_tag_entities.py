"""examples/tag_entities.py, run as a script."""

import io
import runpy
import sys
from pathlib import Path

import pytest

import regard.transformers

SCRIPT = Path(__file__).parents[3] / "examples" / "tag_entities.py"


@pytest.fixture
def tag(monkeypatch, capsys):
    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return [line.split("\t") for line in capsys.readouterr().out.splitlines()]

    return run


def test_arguments_are_tagged_through_regard(tag):
    with regard.transformers.record() as calls:
        rows = tag("The United Nations met", "in Geneva.")
    assert [(span, kind, text) for span, kind, _, text in rows] == [
        ("4-18", "ORG", "United Nations"),
        ("26-32", "LOC", "Geneva"),
    ]
    assert len(calls) == 12


def test_standard_input(tag):
    assert [row[-1] for row in tag(stdin="It rained in Oslo.\n")] == ["Oslo"]


def test_a_file_longer_than_the_models_limit_is_tagged_to_its_end(tag, tmp_path):
    filler = "It rained all day and the roads were wet. "  # Ten tokens.
    text = f"We left Oslo. {filler * 45}We passed Berlin. {filler * 10}We came to Lisbon."
    (tmp_path / "long.txt").write_text(text)
    rows = tag("--file", tmp_path / "long.txt")
    assert [row[-1] for row in rows] == ["Oslo", "Berlin", "Lisbon"]
    assert rows[-1][0] == f"{len(text) - 7}-{len(text) - 1}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "no text"),
        (["--file", "absent.txt"], "cannot read absent.txt"),
        (["words", "--file", "absent.txt"], "not both"),
    ],
)
def test_bad_input_is_explained(tag, capsys, arguments, message):
    with pytest.raises(SystemExit):
        tag(*arguments)
    assert message in capsys.readouterr().err
