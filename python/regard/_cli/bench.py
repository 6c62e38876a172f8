"""Run a named workload: the backend chosen and why, its error, and its time beside the others'."""

import argparse
import dataclasses
import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

import regard
from regard import _core
from regard._cli import plot, results
from regard._workloads import Comparison, Workload, named_workloads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("workload", nargs="?", metavar="WORKLOAD", help="a name from --list")
    target.add_argument("--list", action="store_true", help="list the workloads")
    parser.add_argument(
        "--platform", help="cpu, cuda or cuda:N (default: the best that has a backend for it)"
    )
    parser.add_argument(
        "--dtype",
        default="bfloat16",
        choices=["bfloat16", "float16", "float32"],
        help="of q, k and v (default: %(default)s)",
    )
    parser.add_argument(
        "--max-seconds",
        type=float,
        default=2.0,
        metavar="S",
        help="time a backend on a part if one run would take longer (default: %(default)s)",
    )
    parser.add_argument("--plot", metavar="FILE", help="draw the speeds to a .png, .svg or .pdf")


def run(arguments: argparse.Namespace, console: Console) -> int:
    """List the workloads, or measure one."""
    workloads = named_workloads()
    if arguments.list:
        if arguments.plot is not None:
            raise ValueError(f"--plot is '{arguments.plot}', but --list measures nothing to draw")
        if arguments.json:
            print(json.dumps([dataclasses.asdict(row) for row in workloads.values()]))
        else:
            table = Table(Column("workload", no_wrap=True), "group", "", box=box.SIMPLE_HEAD)
            for row in workloads.values():
                table.add_row(row.name, row.group, _summary(row))
            console.print(table)
        return 0
    if arguments.workload not in workloads:
        known = ", ".join(workloads)
        raise ValueError(f"workload is '{arguments.workload}'; known workloads: {known}")

    workload = workloads[arguments.workload]
    chart = None if arguments.plot is None else plot.prepare(arguments.plot)
    if not arguments.json:
        console.print(workload.name, style="bold", end=": ")
        console.print(f"{_summary(workload)}; {arguments.dtype}\n", soft_wrap=True)
    comparison, passed_over = _measure_on_best(workload, arguments)
    if arguments.json:
        print(json.dumps(_record(workload, comparison, passed_over)))
    else:
        for selection in passed_over:
            console.print(f"Passed over: {selection}\n", soft_wrap=True)
        _show(comparison, console)
    if chart is not None:
        device = _core.platforms()[comparison.selection.platform]
        subtitle = f"{_summary(workload)}; {arguments.dtype}\n{device}"
        plot.draw(comparison, workload.name, subtitle).savefig(chart)
    return 0 if all(one.passed for one in comparison.measurements) else results.CHECK_FAILED


def _measure_on_best(
    workload: Workload, arguments: argparse.Namespace
) -> tuple[Comparison, list[regard.Selection]]:
    cpu, *gpus = regard.platforms()
    *preferred, last = [*gpus, cpu] if arguments.platform is None else [arguments.platform]
    passed_over: list[regard.Selection] = []

    def measure(platform: str) -> Comparison:
        return _core.measure(workload, arguments.dtype, platform, arguments.max_seconds)

    for platform in preferred:
        try:
            return measure(platform), passed_over
        except regard.Unsupported as refusal:
            passed_over.append(refusal.selection)
    return measure(last), passed_over


def _summary(workload: Workload) -> str:
    counts, queries, keys = zip(*workload.seqs, strict=True)
    heads = f"{workload.heads} heads of {workload.head_size}"
    if workload.kv_heads != workload.heads:
        heads += f" ({workload.kv_heads} for keys)"
    lengths = f"batch {sum(counts)}, {_extent(queries)} tokens"
    if queries != keys:
        lengths = f"batch {sum(counts)}, q_len {_extent(queries)}, kv_len {_extent(keys)}"
    traits = [
        workload.type,
        heads,
        workload.value_size and f"values of {workload.value_size}",
        workload.fused_qkv and "fused QKV",
        workload.mla and "MLA",
        workload.block_size and f"blocks of {workload.block_size}",
        max(workload.window) >= 0 and f"window {tuple(workload.window)}",
        lengths,
    ]
    return ", ".join(str(trait) for trait in traits if trait)


def _extent(lengths: tuple[int, ...]) -> str:
    return str(lengths[0]) if len(set(lengths)) == 1 else f"{min(lengths)} to {max(lengths)}"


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
