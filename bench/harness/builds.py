"""Times two builds of Regard in turns. They cannot share a process, so each has a worker."""

import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import regard
from harness.results import Duel, Outcome
from regard import _workloads

FEWEST_ROUNDS = 10
PATIENCE = 3  # A row that may or may not be too slow gets this many times the seconds.


class Build:
    """A worker on the `regard` package that lies in `folder`."""

    def __init__(self, folder: Path, device: str) -> None:
        self.folder = folder.resolve()
        path = [self.folder, Path(__file__).resolve().parents[1], os.environ.get("PYTHONPATH")]
        # Answers have a pipe of their own, since a library may print.
        reading, writing = os.pipe()
        self._answers = os.fdopen(reading)
        self._process = subprocess.Popen(
            [sys.executable, "-m", "harness.worker", str(writing), device, _workloads.__file__],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(str(part) for part in path if part)},
            stdin=subprocess.PIPE,
            pass_fds=[writing],
            text=True,
        )
        os.close(writing)

    def send(self, *request: object) -> None:
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it.
            print(json.dumps(request), file=self._process.stdin, flush=True)

    def receive(self) -> Any:
        line = self._answers.readline()
        answer = json.loads(line) if line else {"failure": "its process has ended"}
        if "failure" in answer:
            raise RuntimeError(f"the build in {self.folder}: {answer['failure']}")
        return answer["result"]

    def ask(self, *request: object) -> Any:
        self.send(*request)
        return self.receive()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._answers.close()


class Builds:
    """The installed build and another. As a context manager, it ends their processes."""

    def __init__(self, other: Path, device: str, backends: list[str]) -> None:
        if not (other / "regard" / "__init__.py").is_file():
            raise ValueError(f"--against is '{other}', which holds no regard/; unzip a wheel there")
        self._backends = backends
        self._this = Build(Path(regard.__file__).parents[1], device)
        self._other = Build(other, device)

    def __enter__(self) -> "Builds":
        return self

    def __exit__(self, *_: object) -> None:
        self._this.close()
        self._other.close()

    def describe(self) -> str:
        """The setting. Raises if a build cannot run, or if another hides it."""
        builds, found = (self._this, self._other), self._ask_both("identify", self._backends)
        for build, identity in zip(builds, found, strict=True):
            if Path(identity["file"]).parents[1] != build.folder:
                raise RuntimeError(f"{identity['file']} hides the build in {build.folder}")
        return f"{found[0]['setting']}; {self._this.folder} against {self._other.folder}"

    def duels(self, row: _workloads.Workload, seconds: float) -> Iterator[Duel]:
        """One for each backend, timed for about `seconds`."""
        self._ask_both("load", dataclasses.asdict(row))
        for backend in self._backends:
            other = self._other.ask("prepare", backend, None)
            this = self._this.ask("prepare", backend, other["count"])
            outcomes = Outcome(**this["outcome"]), Outcome(**other["outcome"])
            duel = Duel(row.name, row.group, backend, *outcomes)
            both_run = this["count"] and other["count"]
            yield in_turns(duel, self._this, self._other, seconds) if both_run else duel

    def _ask_both(self, *request: object) -> list[Any]:
        self._this.send(*request)
        self._other.send(*request)
        return [self._this.receive(), self._other.receive()]


def in_turns(duel: Duel, this: Build, other: Build, seconds: float) -> Duel:
    """A round is A B B A, which cancels a steady drift, and the builds take turns to be A."""
    times: dict[Build, list[float]] = {this: [], other: []}
    outer, inner = times
    start = time.perf_counter()
    while len(duel.ratios) < FEWEST_ROUNDS or (
        time.perf_counter() - start < seconds * (PATIENCE if duel.is_unsure else 1)
    ):
        for build in (outer, inner, inner, outer):
            times[build].append(build.ask("sample"))
        outer, inner = inner, outer
        ours, theirs = times.values()
        duel = dataclasses.replace(
            duel,
            this=dataclasses.replace(duel.this, microseconds=statistics.median(ours)),
            other=dataclasses.replace(duel.other, microseconds=statistics.median(theirs)),
            ratios=[*duel.ratios, sum(ours[-2:]) / sum(theirs[-2:])],
        )
    return duel
