"""Run a workload: the backend chosen and why, its error, and its time beside the others'."""

import argparse
import dataclasses
import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

import regard
from regard import _core
from regard._cli import model_rows, plot, results, shape, target
from regard._sweep import ROWS, sweep_workloads
from regard._workloads import DTYPES, Comparison, Workload, named_workloads, pick


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "workload",
        nargs="?",
        metavar="WORKLOAD",
        help="a name or a group from --list, or a model as for explain",
    )
    what.add_argument("--list", action="store_true", help="list the workloads")
    parser.add_argument(
        "--sweep", type=int, metavar="SEED", help=f"{ROWS} random workloads in place of those named"
    )
    parser.add_argument(
        "--platform", help="cpu, cuda or cuda:N (default: the best that has a backend for it)"
    )
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="of q, k and v (default: the workload's, which is bfloat16 for most)",
    )
    parser.add_argument(
        "--max-seconds",
        type=float,
        default=2.0,
        metavar="S",
        help="time a backend on a part if one run would take longer (default: %(default)s)",
    )
    parser.add_argument("--plot", metavar="FILE", help="draw the speeds to a .png, .svg or .pdf")
    shape.add_arguments(parser)


def run(arguments: argparse.Namespace, console: Console) -> int:
    """List the workloads, or measure one or several."""
    if of_a_model := arguments.sweep is None and model_rows.names_a_model(arguments.workload):
        model, workloads = model_rows.workloads(arguments)
        target.show(model, Console(stderr=True) if arguments.json else console)
    else:
        workloads = _workloads(arguments)
    if arguments.dtype is not None:
        workloads = [dataclasses.replace(row, dtype=arguments.dtype) for row in workloads]
    if arguments.list:
        if arguments.plot is not None:
            raise ValueError(f"--plot is '{arguments.plot}', but --list measures nothing to draw")
        _list(workloads, arguments, console)
        return 0
    if len(workloads) > 1 or (of_a_model and arguments.plot is None):
        if arguments.plot is not None:
            raise ValueError(f"--plot draws one workload, but {len(workloads)} are asked for")
        return _run_several(workloads, arguments, console)

    (workload,) = workloads
    chart = None if arguments.plot is None else plot.prepare(arguments.plot)
    comparison, record = _run_one(workload, arguments, console)
    if arguments.json:
        print(json.dumps(record))
    if chart is not None:
        subtitle = f"{shape.summary(workload)}\n{record['device']}"
        plot.draw(comparison, workload.name, subtitle).savefig(chart)
    return 0 if record["passed"] else results.CHECK_FAILED


def _workloads(arguments: argparse.Namespace) -> list[Workload]:
    if arguments.workload is None and arguments.sweep is None and not arguments.list:
        return [shape.workload(arguments)]
    if flags := shape.given(arguments):
        raise ValueError(
            f"{flags[0]} describes a shape; it goes with no WORKLOAD, --sweep or --list"
        )
    rows = named_workloads() if arguments.sweep is None else sweep_workloads(arguments.sweep)
    return pick(rows, rows if arguments.workload is None else [arguments.workload])


def _list(workloads: list[Workload], arguments: argparse.Namespace, console: Console) -> None:
    if arguments.json:
        print(json.dumps([dataclasses.asdict(row) for row in workloads]))
        return
    table = Table(Column("workload", no_wrap=True), "group", "", box=box.SIMPLE_HEAD)
    for row in workloads:
        table.add_row(row.name, row.group, shape.summary(row))
    console.print(table)


def _run_one(
    workload: Workload, arguments: argparse.Namespace, console: Console
) -> tuple[Comparison, dict[str, Any]]:
    _core.check_workload(workload)
    if not arguments.json:
        console.print(workload.name, style="bold", end=": ")
        console.print(f"{shape.summary(workload)}\n", soft_wrap=True)
    comparison, passed_over = _measure_on_best(workload, arguments)
    if not arguments.json:
        for selection in passed_over:
            console.print(f"Passed over: {selection}\n", soft_wrap=True)
        _show(comparison, console)
    return comparison, _record(workload, comparison, passed_over)


def _run_several(workloads: list[Workload], arguments: argparse.Namespace, console: Console) -> int:
    """Go on past a workload that cannot run, and raise for all such at the end."""
    records = []
    for workload in workloads:
        try:
            records.append(_run_one(workload, arguments, console)[1])
        except regard.Unsupported as refusal:
            records.append({"workload": workload.name, "refused": str(refusal)})
            if not arguments.json:
                console.print(f"Refused: {refusal}", style="yellow", soft_wrap=True)
        if not arguments.json:
            console.print()
    if arguments.json:
        print(json.dumps(records))
    if not all(record.get("passed", True) for record in records):
        return results.CHECK_FAILED
    if refused := [record["workload"] for record in records if "refused" in record]:
        raise ValueError(f"no backend fits {', '.join(refused)}")
    return 0


def _measure_on_best(
    workload: Workload, arguments: argparse.Namespace
) -> tuple[Comparison, list[regard.Selection]]:
    cpu, *gpus = regard.platforms()
    *preferred, last = [*gpus, cpu] if arguments.platform is None else [arguments.platform]
    passed_over: list[regard.Selection] = []

    def measure(platform: str) -> Comparison:
        return _core.measure(workload, workload.dtype, platform, arguments.max_seconds)

    for platform in preferred:
        try:
            return measure(platform), passed_over
        except regard.Unsupported as refusal:
            passed_over.append(refusal.selection)
    return measure(last), passed_over


def _record(
    workload: Workload, comparison: Comparison, passed_over: list[regard.Selection]
) -> dict[str, Any]:
    selection = comparison.selection
    return {
        "workload": workload.name,
        "dtype": selection.config.dtype,
        "platform": selection.platform,
        "device": _core.platforms()[selection.platform],
        "backend": selection.backend,
        "report": str(selection),
        "rejected": results.reasons(selection),
        "passed_over": {other.platform: results.reasons(other) for other in passed_over},
        "operations": comparison.operations,
        "tolerance": comparison.tolerance,
        "passed": all(one.passed for one in comparison.measurements),
        "measurements": [results.measurement_record(one) for one in comparison.measurements],
    }


def _show(comparison: Comparison, console: Console) -> None:
    selection = comparison.selection
    console.print(f"Device: {_core.platforms()[selection.platform]}")
    console.print(f"Choice: {selection}", soft_wrap=True)

    numbers = (Column(name, justify="right") for name in ("error", "time", "of the work", "speed"))
    table = Table("backend", *numbers, "plan", box=box.SIMPLE_HEAD)
    for one in comparison.measurements:
        whole = one.operations == comparison.operations
        table.add_row(
            one.backend,
            f"{one.error:.1e}",
            results.duration(one.seconds),
            "all" if whole else f"{100 * one.operations / comparison.operations:.3g}%",
            results.speed(one),
            one.description,
            style="bold" if one.backend == selection.backend else None,
        )
    console.print(table)

    failed = [one.backend for one in comparison.measurements if not one.passed]
    verdict = f"FAILED for {', '.join(failed)}" if failed else "passed"
    console.print(f"Check {verdict}: ", style="bold red" if failed else "bold green", end="")
    console.print(
        f"relative error must be under {comparison.tolerance:g} against float64, "
        f"on {comparison.measurements[0].checked_rows} sampled rows.",
        soft_wrap=True,
    )
    if any(one.operations != comparison.operations for one in comparison.measurements):
        console.print(
            "A backend too slow for the whole workload was timed and checked on its leading "
            "part: compare speeds, or raise --max-seconds.",
            soft_wrap=True,
        )
