#!/usr/bin/env python3
"""Checks and times Regard beside other libraries' kernels, or beside another build of itself.

Times are microseconds a call, made as a model makes it: docs/performance.md has the method.
The status is 1 if Regard is wrong on a row, or with --against if it is slower or has lost a row.
"""

import argparse
import functools
import math
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from harness import builds, record, report, rows
from harness.results import AUTO, PEERS, Duel, Standing
from regard._cli.output import writable
from regard._workloads import Workload

SECONDS_IN_TURNS = 0.35


def beside_peers(workloads: list[Workload], arguments: argparse.Namespace) -> bool:
    # PyTorch takes seconds to import, and with --against only the workers need it.
    from harness import own, peers, setting, timing, work
    from harness.trial import Trial

    device, effort = arguments.device, timing.QUICK if arguments.quick else timing.FULL
    setting.require(device, arguments.backends)
    rivals, absent = peers.load(arguments.peers, device, arguments.vllm_kernels)
    backends = {
        name: functools.partial(own.regard_call, backend=None if name == AUTO else name)
        for name in arguments.backends
    }
    described = setting.describe(device) + ("; --quick" if arguments.quick else "")
    print(described, *(f"- {name} is not timed: {why}" for name, why in absent.items()), sep="\n")
    found: list[Standing] = []

    def standings() -> Iterator[Standing]:
        for row in workloads:
            trial = Trial(row, effort, device)
            floor = work.floor(trial.cases[0]) if device == "cuda" else None
            outcomes = (
                {name: trial.measure(library) for name, library in libraries.items()}
                for libraries in (rivals, backends)
            )
            found.append(Standing(row.name, row.group, bool(row.block_size), floor, *outcomes))
            yield found[-1]

    names = [row.name for row in workloads]
    report.print_standings(
        record.kept(standings(), described, arguments.json), names, arguments.markdown
    )
    return not any(outcome.is_fault for one in found for outcome in one.backends.values())


def beside_a_build(workloads: list[Workload], arguments: argparse.Namespace) -> bool:
    found: list[Duel] = []
    with builds.Builds(arguments.against, arguments.device, arguments.backends) as both:
        print(described := both.describe())

        def duels() -> Iterator[Duel]:
            for row in workloads:
                for duel in both.duels(row, arguments.seconds or SECONDS_IN_TURNS):
                    found.append(duel)
                    yield duel

        names = [row.name for row in workloads]
        report.print_duels(
            record.kept(duels(), described, arguments.json), names, arguments.markdown
        )
    return not any(duel.is_slower or duel.is_lost or duel.this.is_fault for duel in found)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    rows.add_arguments(parser)
    parser.add_argument(
        "--backends",
        nargs="+",
        default=[AUTO],
        metavar="NAME",
        help=f"Regard's backends to force; {AUTO}, the default, lets it choose",
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--json", metavar="FILE", help="also write the results here")
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")

    group = parser.add_argument_group("beside other libraries")
    group.add_argument(
        "--peers", nargs="*", choices=PEERS, help="these only, or none (default: all installed)"
    )
    group.add_argument(
        "--vllm-kernels",
        metavar="PACKAGE",
        help="take flash_attn_interface and flash_mla_interface from here, not from vLLM",
    )
    group.add_argument("--quick", action="store_true", default=None, help="time fewer calls")

    group = parser.add_argument_group("beside another build")
    group.add_argument("--against", type=Path, metavar="DIR", help="where its wheel is unpacked")
    group.add_argument(
        "--seconds",
        type=float,
        metavar="S",
        help=f"spent on each row and backend (default: {SECONDS_IN_TURNS})",
    )
    return parser


def check(arguments: argparse.Namespace) -> None:
    if arguments.against is not None:
        for name in ("peers", "vllm_kernels", "quick"):
            if getattr(arguments, name) is not None:
                raise ValueError(f"--{name.replace('_', '-')} does not apply with --against")
    elif arguments.seconds is not None:
        raise ValueError("--seconds applies only with --against")
    if arguments.seconds is not None and not 0 < arguments.seconds < math.inf:
        raise ValueError(f"--seconds is {arguments.seconds}; it must be positive and finite")
    if len(set(arguments.backends)) < len(arguments.backends):
        raise ValueError("--backends has a name twice")


def main(argv: list[str] | None = None) -> int:
    parser = make_parser()
    arguments = parser.parse_args(argv)
    try:
        check(arguments)
        if arguments.json is not None:
            arguments.json = writable("--json", arguments.json)
        compare = beside_peers if arguments.against is None else beside_a_build
        return 0 if compare(rows.chosen(arguments), arguments) else 1
    except (OSError, RuntimeError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    # PyTorch warns at length before it refuses a call, and the results hold the refusal.
    warnings.filterwarnings("ignore", category=UserWarning)
    sys.exit(main())
