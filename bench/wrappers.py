#!/usr/bin/env python3
"""Times each backend that wraps a library beside that library called directly, in turns.

Both are checked as in run.py. An adapter is timed on the rows that it takes without being forced.
"""

import argparse
import functools
import importlib.util
import statistics
import sys

import torch

import regard
from harness import own, rows, timing
from harness.call import Call, Library, Refused
from harness.case import Case
from harness.peers import flashinfer, pytorch
from harness.table import Table, number
from harness.trial import Trial
from regard._adapters import ADAPTERS

ROUNDS = 5
LIBRARIES: dict[str, Library] = {
    "flash_attn": pytorch.fa2,
    "flashinfer": flashinfer.decoding_entry,
    "torch_sdpa": pytorch.sdpa,
    "cudnn": lambda case: importlib.import_module("harness.peers.cudnn").direct_call(case),
}


def through_regard(name: str, case: Case) -> Call:
    """`torch_sdpa` gets a batch of equal lengths as PyTorch does: dense."""
    dense = name == "torch_sdpa" and case.uniform and case.block_table is None
    (q, k, v), options = own.arguments(case, dense)
    given = {key: value for key, value in options.items() if value is not None}
    given |= {"causal": case.causal}
    if given["window"] == (-1, -1):
        del given["window"]
    for adapter in ADAPTERS:
        if adapter.name == name:
            try:
                adapter.load(regard.Device("cuda:0", "", 0, 0))
                adapter.vet(q, k, v, **given)
            except regard.Declined as reason:
                raise Refused(str(reason)) from None
    return own.regard_call(case, name, dense)


def in_turns(first: list[Call], second: list[Call]) -> list[float]:
    """Each one's median. A long run lowers the card's clock, so neither may always come second."""
    timers = [timing.Timer(first, timing.TURNS, "cuda")]
    timers.append(timing.Timer(second, timing.TURNS, "cuda", timers[0].count))
    samples: list[list[float]] = [[], []]
    for turn in (0, 1, 1, 0) * ROUNDS:
        samples[turn].append(timers[turn].sample())
    return [statistics.median(times) for times in samples]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+", choices=LIBRARIES)
    rows.add_arguments(parser)
    arguments = parser.parse_args()
    try:
        workloads = rows.chosen(arguments)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if "cudnn" in arguments.backends and not importlib.util.find_spec("cudnn"):
        parser.error("cudnn is called directly through nvidia-cudnn-frontend; install that")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    print(torch.cuda.get_device_name())
    table = Table(["Workload", "Backend", "Direct", "Regard", "Ratio"], [], markdown=True)
    faults = []
    for row in workloads:
        trial = Trial(row, timing.TURNS)
        for name in arguments.backends:
            outcome, wrapped = trial.check(functools.partial(through_regard, name))
            outcome, direct = trial.check(LIBRARIES[name]) if wrapped else (outcome, [])
            if direct:
                theirs, ours = in_turns(direct, wrapped)
                figures = number(theirs, 1), number(ours, 1), number(ours / theirs, 3)
                table.add([row.name, name, *figures])
            elif outcome.is_fault:
                faults.append(f"- {row.name}, {name}, {outcome.status}: {outcome.note}")
    print("", *faults, sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
