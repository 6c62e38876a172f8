#!/usr/bin/env python3
"""Prints again the tables of a run that `run.py --json` kept, or of a part of it."""

import argparse
import dataclasses
from collections.abc import Collection
from pathlib import Path

from harness import record, report
from harness.results import Duel, Outcome
from regard._workloads import pick


def narrowed(outcomes: dict[str, Outcome], flag: str, names: Collection[str]) -> dict[str, Outcome]:
    if lacking := [name for name in names if name not in outcomes]:
        raise ValueError(f"{flag} has '{lacking[0]}'; the run has {', '.join(outcomes) or 'none'}")
    return {name: outcomes[name] for name in names or outcomes}


def show(arguments: argparse.Namespace) -> None:
    setting, results = record.read(arguments.file)
    by_name = {one.name: one for one in results}
    names = [one.name for one in pick(by_name, arguments.only or by_name)]
    results = [one for one in results if one.name in names]
    if isinstance(results[0], Duel):
        if arguments.peers or arguments.backends:
            raise ValueError("--peers and --backends do not apply to a run with --against")
        print(setting)
        report.print_duels(results, names, arguments.markdown)
        return
    standings = [
        dataclasses.replace(
            one,
            peers=narrowed(one.peers, "--peers", arguments.peers),
            backends=narrowed(one.backends, "--backends", arguments.backends),
        )
        for one in results
    ]
    print(setting)
    report.print_standings(standings, names, arguments.markdown)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    for flag, text in [
        ("--only", "rows, groups, or the sets main and wider"),
        ("--peers", "the best peer is then one of these"),
        ("--backends", "of those that were timed"),
    ]:
        parser.add_argument(flag, nargs="+", default=[], metavar="NAME", help=text)
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    try:
        show(parser.parse_args(argv))
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
