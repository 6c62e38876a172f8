"""One row's cases, on which each library is checked and then timed."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

from harness import timing, work
from harness.call import Call, Library, Refused
from harness.case import Case
from harness.oracle import Oracle
from harness.results import Outcome

if TYPE_CHECKING:
    from regard._workloads import Workload

INPUT_BYTES = 200e6  # A smaller row gets several cases, as each layer has its own arrays.
LONGEST_NOTE = 200


class Trial:
    def __init__(
        self, row: Workload, effort: timing.Effort = timing.FULL, device: str = "cuda"
    ) -> None:
        self.effort, self.device = effort, device
        first = Case(row, device)
        copies = min(math.ceil(INPUT_BYTES / work.bytes_moved(first)), effort.copies)
        self.cases = [first, *(Case(row, device, seed) for seed in range(1, copies))]
        self.oracle = Oracle(first)

    def check(self, library: Library) -> tuple[Outcome, list[Call]]:
        """Whether the library is right, and if so its call on each case."""
        try:
            calls = [library(case) for case in self.cases]
            error = self.oracle.error(calls[0].run())
        except Refused as refusal:
            return Outcome("refused", _note(refusal)), []
        except (RuntimeError, ValueError) as failure:
            return Outcome("failed", _note(failure)), []
        if not error < (calls[0].tolerance or self.oracle.tolerance):
            return Outcome("wrong", f"its relative error is {error:.2g}"), []
        return Outcome("right", calls[0].plan, error), calls

    def measure(self, library: Library) -> Outcome:
        """Checks it, and times it if it is right."""
        outcome, calls = self.check(library)
        if not calls:
            return outcome
        try:
            time = timing.microseconds(calls, self.effort, self.device)
        except (RuntimeError, ValueError) as failure:
            return Outcome("failed", _note(failure))
        return dataclasses.replace(outcome, microseconds=time)


def _note(exception: Exception) -> str:
    return str(exception).strip().partition("\n")[0][:LONGEST_NOTE]
