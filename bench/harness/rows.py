"""The rows that a script runs, and the flags that choose them."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from regard import _core
from regard._sweep import sweep_workloads
from regard._workloads import DTYPES, Workload, named_workloads, parse_workloads, pick


def named(*names: str) -> list[Workload]:
    """Rows of workloads.json, by name, by group, or as the sets `main` and `wider`."""
    return pick(named_workloads(), names)


def sweep(seed: int) -> list[Workload]:
    return list(sweep_workloads(seed).values())


def add_arguments(parser: argparse.ArgumentParser, default: Sequence[str] = ("main",)) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--sweep", type=int, metavar="SEED", help="150 random rows")
    source.add_argument("--workloads", type=Path, metavar="FILE", help="a JSON list of rows")
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="NAME",
        help="rows, groups, or the sets main and wider "
        f"(default: {' '.join(default)}, or all of a sweep or a file)",
    )
    parser.set_defaults(default_rows=default)


def chosen(arguments: argparse.Namespace) -> list[Workload]:
    if arguments.sweep is not None:
        rows = sweep_workloads(arguments.sweep)
    elif arguments.workloads is not None:
        rows = _from_file(arguments.workloads)
    else:
        return named(*arguments.only or arguments.default_rows)
    return pick(rows, arguments.only or rows)


def _from_file(path: Path) -> dict[str, Workload]:
    where = str(path)
    try:
        rows = parse_workloads(path.read_text(encoding="utf-8"))
        if not rows:
            raise ValueError("it has no rows")
        for row in rows.values():
            where = f"{path}, row '{row.name}'"
            _core.check_workload(row)
            if row.dtype not in DTYPES:
                raise ValueError(f"dtype is {row.dtype!r}; it must be one of {', '.join(DTYPES)}")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where}: {error}") from None
    return rows
