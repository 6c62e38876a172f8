"""Run the conformance suite on one backend, built in or not."""

import argparse
import collections
import contextlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any
from unittest import mock

from rich.console import Console

import regard
from regard import _core

_SUITE = Path(regard.__file__).parent / "_conformance"
_NOT_PROVEN = 1

# The user's own pytest settings could drop cases, or run them in workers that lack the backend.
_PLAIN_PYTEST = {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("backend", metavar="BACKEND", help="a name from `regard backends`")
    parser.add_argument(
        "--platform", help="cpu, cuda or a plugin's (default: the backend's own kind of device)"
    )
    parser.add_argument(
        "-k", dest="keywords", metavar="EXPRESSION", help="run the cases that match, as in pytest"
    )


class _Check:
    """A pytest plugin that tells the suite what to test, and sorts its outcomes."""

    __name__ = "regard-check"

    def __init__(self, backend: str, platform: str) -> None:
        self.target = backend, platform
        self.counts = collections.Counter(dict.fromkeys(("right", "refused", "skipped"), 0))
        self.failures: list[str] = []

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if "backend" in item.fixturenames]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self.failures.append(report.nodeid)
        elif report.skipped:
            self.counts["skipped"] += 1
        elif report.when == "call":
            self.counts["refused" if "refused_by" in dict(report.user_properties) else "right"] += 1


def run(arguments: argparse.Namespace, console: Console) -> int:
    """Run the suite, and pass only if nothing failed and some result was checked."""
    missing = [name for name in ("pytest", "torch") if importlib.util.find_spec(name) is None]
    if missing:
        raise ValueError(f"this needs {' and '.join(missing)}: pip install 'regard[check]'")
    import pytest

    name = _core.backend_name(arguments.backend)
    platform = _usable_platform(name, arguments.platform or regard.backends()[name].device)
    # The suite's arrays are PyTorch's, so a plugin's device gets copies of them.
    reachable = platform == "cpu" or platform.startswith("cuda:")
    check = _Check(name, platform) if reachable else _Check(_core.stage(name, platform), "cpu")
    options = ["-q", "--tb=short", "-c", os.devnull, "-p", "no:cacheprovider"]
    options += [f"--rootdir={_SUITE}", f"--confcutdir={_SUITE}", "-k", arguments.keywords or ""]
    with (
        mock.patch.dict(os.environ, _PLAIN_PYTEST),
        contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout),
    ):
        status = pytest.main([str(_SUITE), *options], plugins=[check])

    passed = status == pytest.ExitCode.OK and check.counts["right"] > 0
    if arguments.json:
        outcome = {"passed": passed, **check.counts, "failed": check.failures}
        print(json.dumps({"backend": name, "platform": platform, **outcome}))
    else:
        counts = ", ".join(f"{count} {outcome}" for outcome, count in check.counts.items())
        verdict = "conforms" if passed else "is not shown to conform"
        part = f" in the cases that match '{arguments.keywords}'" if arguments.keywords else ""
        console.print(
            f"{name} on {platform} {verdict}{part}: {counts}, {len(check.failures)} failed",
            style="green" if passed else "red",
            soft_wrap=True,
        )
    return 0 if passed else _NOT_PROVEN


def _usable_platform(name: str, platform: str) -> str:
    """Return the platform's full name, or raise if the backend can run nothing there."""
    try:
        selection = regard.select(regard.Config(head_size=64), platform, backend=name)
    except regard.Unsupported as refusal:
        selection = refusal.selection
    for reason in selection.rejected.get(name, []):
        if reason.code in ("device", "compute_capability", "unavailable"):
            raise ValueError(f"{name} cannot run on {selection.platform}: {reason}")
    if selection.platform not in regard.platforms():
        raise ValueError(f"--platform is '{platform}', which is only a description")
    if selection.platform.startswith("cuda:") and selection.platform != "cuda:0":
        raise ValueError(f"--platform is '{platform}'; choose the GPU with CUDA_VISIBLE_DEVICES")
    return selection.platform
