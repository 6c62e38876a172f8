import json
import sys

import pytest

from regard import _watch
from regard._cli import main


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_hub(monkeypatch, by_keys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)


@pytest.fixture
def by_keys(monkeypatch):
    """As without the model's library, which the test itself may still use."""
    monkeypatch.setattr(_watch, "watch", lambda values: None)


@pytest.fixture
def save(tmp_path):
    """Writes config.json from a dict or from bytes, and returns its path."""

    def save(config):
        path = tmp_path / "config.json"
        path.write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        return str(path)

    return save


@pytest.fixture
def as_json(capsys):
    """Runs a command that must succeed, and returns its JSON."""

    def as_json(*arguments):
        assert main([*arguments, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return as_json


@pytest.fixture
def refused(capsys):
    """Runs a command that must stop with status 2, and returns what it printed."""

    def refused(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        assert stop.value.code == 2
        return capsys.readouterr()

    return refused
