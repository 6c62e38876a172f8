"""Check and time each backend on a model's attention layers, and write a profile of the fastest."""

import argparse
import json
import shlex
from dataclasses import replace
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

import regard
from regard import _core
from regard._cli import results, target
from regard._cli.output import writable
from regard._models import Layer, with_fields
from regard._workloads import Tuning

_NO_WINDOW = (-1, -1)
# A profile does not tell these apart, and a window is timed only at a known width.
_UNUSED_FIELDS = (
    "use_mm_prefix",
    "has_mask",
    "has_block_mask",
    "has_sequence_alibi",
    "has_kv_scale",
    "has_padding",
    "return_lse",
    "batch_invariant",
    "unaligned",
    "has_window",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "-o",
        "--output",
        default="regard.profile",
        metavar="FILE",
        help="where to write the profile (default: %(default)s)",
    )
    parser.add_argument("--platform", help="cpu, cuda or cuda:N (default: the first GPU, else cpu)")
    parser.add_argument(
        "--max-seconds",
        type=float,
        default=0.5,
        metavar="S",
        help="time a backend on a part if one run would take longer (default: %(default)s)",
    )
    target.add_arguments(parser, _UNUSED_FIELDS)


def run(arguments: argparse.Namespace, console: Console) -> int:
    """Tune each distinct config, write the profile, and print the rankings."""
    model = target.load(arguments)
    path = writable("--output", arguments.output)
    if model.file and path.exists() and path.samefile(model.file):
        raise ValueError(f"--output is '{arguments.output}', which is the model's config")
    tuner = _core.Tuner(arguments.platform, arguments.max_seconds)
    device = _core.platforms()[tuner.platform]
    if not arguments.json:
        target.show(model, console)
        console.print(f"Platform: {tuner.platform}, {device}", soft_wrap=True)

    layers = [each for layer in model.layers for each in _cache_layouts(layer, tuner.platform)]
    tunings = _tune(tuner, layers)
    tuner.save(path)
    passed = not any(tuning.failed for tuning in tunings.values())
    if arguments.json:
        records = [_record(layer, tunings[layer.config]) for layer in layers]
        outcome = {"platform": tuner.platform, "device": device, "profile": str(path)}
        print(json.dumps({**target.record(model), **outcome, "passed": passed, "layers": records}))
    else:
        for layer in layers:
            console.print()
            target.show_layer(layer, model, console)
            _show(tunings[layer.config], console)
        setting = f"REGARD_PROFILE={shlex.quote(str(path.absolute()))}"
        console.print(f"Wrote {path}. To follow it: export {setting}", soft_wrap=True)
    return 0 if passed else results.CHECK_FAILED


def _cache_layouts(layer: Layer, platform: str) -> list[Layer]:
    """With no block size given, a cache may be served unpaged or paged, so both are timed."""
    if not layer.cached or layer.config.block_size is not None:
        return [layer]
    block_size = regard.select(layer.config, platform).block_size
    if block_size is None:
        return [layer]
    config = with_fields(layer.config, block_size=block_size)
    paged = replace(layer, config=config, detail="; ".join(filter(None, [layer.detail, "paged"])))
    return [paged] if config.use_mla else [layer, paged]


def _tune(tuner: _core.Tuner, layers: list[Layer]) -> dict[regard.Config, Tuning]:
    """A profile has one entry for a config, so layers that share one are timed once."""
    windows = {layer.config: layer.window or _NO_WINDOW for layer in layers}
    total = sum(tuner.steps(config, window) for config, window in windows.items())
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    # Drawn only between steps: a thread that redraws would disturb the timings.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as progress:
        task = progress.add_task("", total=total)
        done = iter(range(total))

        def on_step(text: str) -> None:
            progress.update(task, completed=next(done, total), description=text, refresh=True)

        tunings = {config: tuner.tune(config, windows[config], on_step) for config in windows}
        progress.update(task, completed=total, description="")
    return tunings


def _record(layer: Layer, tuning: Tuning) -> dict[str, Any]:
    trials = [
        {
            "name": trial.name,
            "operations": trial.comparison.operations,
            "tolerance": trial.comparison.tolerance,
            "measurements": list(map(results.measurement_record, trial.comparison.measurements)),
        }
        for trial in tuning.trials
    ]
    outcome = {"ranking": tuning.ranking, "failed": tuning.failed, "trials": trials}
    return {**target.layer_record(layer), **outcome}


def _show(tuning: Tuning, console: Console) -> None:
    trials = [
        {one.backend: one for one in trial.comparison.measurements} for trial in tuning.trials
    ]
    speeds = (Column(trial.name, justify="right") for trial in tuning.trials)
    table = Table("backend", *speeds, "check", box=box.SIMPLE_HEAD)
    for backend in (*tuning.ranking, *tuning.failed):
        failed = backend in tuning.failed
        table.add_row(
            backend,
            *(results.speed(trial[backend]) if backend in trial else "-" for trial in trials),
            "FAILED" if failed else "passed",
            style="red" if failed else "bold" if backend == tuning.ranking[0] else None,
        )
    console.print(table, end="")
