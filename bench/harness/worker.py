"""A process that holds one build of Regard, and answers the requests of `builds.Build`.

Each request and each answer is a line of JSON. The arguments are the descriptor to answer on, the
device, and the file that defines the row type: this build's own may be older than the rows.
"""

import dataclasses
import functools
import importlib.util
import json
import os
import sys
from typing import Any, TextIO

import regard
from harness import own, setting, timing
from harness.results import AUTO
from harness.trial import Trial


class Worker:
    def __init__(self, device: str, row_file: str) -> None:
        spec = importlib.util.spec_from_file_location("row_format", row_file)
        sys.modules[spec.name] = self._rows = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(self._rows)
        self._device = device
        self._trial: Trial | None = None
        self._timer: timing.Timer | None = None

    def identify(self, backends: list[str]) -> dict[str, str]:
        setting.require(self._device, backends)
        return {"file": regard.__file__, "setting": setting.describe(self._device)}

    def load(self, fields: dict[str, Any]) -> None:
        self._trial = self._timer = None  # Their memory is free for the next ones.
        self._trial = Trial(self._rows.Workload(**fields), timing.TURNS, self._device)

    def prepare(self, backend: str, count: int | None) -> dict[str, Any]:
        forced = None if backend == AUTO else backend
        outcome, calls = self._trial.check(functools.partial(own.regard_call, backend=forced))
        self._timer = timing.Timer(calls, timing.TURNS, self._device, count) if calls else None
        return {"outcome": dataclasses.asdict(outcome), "count": self._timer and self._timer.count}

    def sample(self) -> float:
        return self._timer.sample()


def serve(answers: TextIO, worker: Worker) -> None:
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        try:
            answer = {"result": getattr(worker, name)(*arguments)}
        except (RuntimeError, ValueError) as failure:
            answer = {"failure": str(failure)}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    serve(os.fdopen(int(sys.argv[1]), "w"), Worker(*sys.argv[2:]))
