"""Show what each backend declares, and the platforms that are present."""

import argparse
import dataclasses
import json

from rich import box
from rich.console import Console
from rich.table import Column, Table

import regard
from regard import _core

_MOST_COLUMNS = 4
_ANY_GPU = "cuda:sm90"  # A backend declares the same for all of them.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: the command has no arguments of its own."""


def run(arguments: argparse.Namespace, console: Console) -> int:
    """Print the capability table."""
    declared = {name: _plain(found) for name, found in regard.backends().items()}
    platforms = _core.platforms()
    if arguments.json:
        cuda = _core.built_with_cuda()
        print(json.dumps({"backends": declared, "platforms": platforms, "built_with_cuda": cuda}))
        return 0

    for device in dict.fromkeys(str(one["device"]) for one in declared.values()):
        found = regard.backends(_ANY_GPU if device == "cuda" else device)
        serving, names = {name: _plain(one) for name, one in found.items()}, list(found)
        for first in range(0, len(names), _MOST_COLUMNS):
            console.print(_table(serving, names[first : first + _MOST_COLUMNS]))
    for name, product in platforms.items():
        console.print(f"Platform {name}: {product}")
    if not _core.built_with_cuda():
        console.print("This build is CPU-only. For the GPU backends, install with nvcc on PATH.")
    elif "cuda:0" not in platforms:
        console.print(f"This build has the GPU backends, but {_why_no_gpu()}.", soft_wrap=True)
    return 0


def _why_no_gpu() -> str:
    try:
        regard.backends("cuda")
    except ValueError as error:
        return str(error)
    return "found no GPU"


def _plain(capabilities: regard.Capabilities) -> dict[str, str | list[str]]:
    fields = {f.name: getattr(capabilities, f.name) for f in dataclasses.fields(capabilities)}
    if capabilities.device != "cuda":
        del fields["compute_capabilities"]
    for name in ("latent_head_sizes", "latent_value_sizes"):
        if fields[name] == regard.Sizes(most=0):
            fields[name] = capabilities.head_sizes if "mla" in capabilities.features else "none"
    return {
        name: sorted(value) if isinstance(value, frozenset) else str(value)
        for name, value in fields.items()
    }


def _table(declared: dict[str, dict[str, str | list[str]]], shown: list[str]) -> Table:
    """One row for each range of sizes and for each member of a set, so that it fits 80 columns."""
    columns = (Column(name, min_width=len(name)) for name in shown)
    table = Table(Column(no_wrap=True), *columns, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for field in dataclasses.fields(regard.Capabilities):
        values = [backend[field.name] for backend in declared.values() if field.name in backend]
        if not any(values):
            continue
        cells = [declared[name][field.name] for name in shown]
        if isinstance(values[0], str):
            table.add_row(field.name, *map(str, cells))
            continue
        table.add_row(field.name)
        for member in sorted({member for members in values for member in members}):
            table.add_row(f"  {member}", *("yes" if member in one else "-" for one in cells))
    return table
