"""Show the backend that each kind of attention layer in a model gets, and why not the others."""

import argparse
import json
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

import regard
from regard._cli import results, target
from regard._models import Layer, Model

_TEXT_FLAG = "--attention-backend"
_VISION_FLAG = "--mm-encoder-attn-backend"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument(
        "--platform",
        help="cpu, cuda, cuda:N, or a GPU that need not be present, such as cuda:sm100 "
        "(default: the first GPU, else the CPU)",
    )
    parser.add_argument(
        "--without",
        action="extend",
        type=lambda text: text.replace(",", " ").split(),
        default=[],
        metavar="NAME[,NAME]",
        help="backends and libraries to treat as not installed",
    )
    parser.add_argument(
        _TEXT_FLAG,
        metavar="NAME",
        help="force this backend outside vision layers; vLLM's names are understood",
    )
    parser.add_argument(
        _VISION_FLAG,
        "--override-mm-encoder-attn-backend",
        metavar="NAME",
        help="force this backend in vision layers",
    )
    parser.add_argument("--profile", metavar="FILE", help="follow a profile from `regard tune`")
    target.add_arguments(parser)


def run(arguments: argparse.Namespace, console: Console) -> int:
    """Select for each kind of layer, and print the reports."""
    model = target.load(arguments)
    _check_forced_backends(model, arguments)
    choices = [(layer, _select(layer, arguments)) for layer in model.layers]
    platform = choices[0][1].platform
    if arguments.json:
        layers = [_record(*choice) for choice in choices]
        asked = {"platform": platform, "without": arguments.without}
        print(json.dumps({**target.record(model), **asked, "layers": layers}))
    else:
        target.show(model, console)
        without = f", without {', '.join(arguments.without)}" if arguments.without else ""
        console.print(f"Platform: {platform}{without}", soft_wrap=True)
        if len(choices) > 1:
            console.print(_summary(choices), end="")
        for layer, selection in choices:
            console.print()
            target.show_layer(layer, model, console)
            _show(layer, selection, console)
    if unserved := [layer.name for layer, selection in choices if not selection.backend]:
        raise ValueError(f"no backend fits these layers: {', '.join(unserved)}")
    return 0


def _check_forced_backends(model: Model, arguments: argparse.Namespace) -> None:
    vision = [layer.config.vision for layer in model.layers]
    if (name := arguments.attention_backend) is not None and all(vision):
        raise ValueError(
            f"{_TEXT_FLAG} is '{name}', but all layers are vision's: use {_VISION_FLAG}"
        )
    if (name := arguments.mm_encoder_attn_backend) is not None and not any(vision):
        raise ValueError(f"{_VISION_FLAG} is '{name}', but no layer is vision's: use {_TEXT_FLAG}")


def _select(layer: Layer, arguments: argparse.Namespace) -> regard.Selection:
    vision = layer.config.vision
    try:
        return regard.select(
            layer.config,
            arguments.platform,
            backend=arguments.mm_encoder_attn_backend if vision else arguments.attention_backend,
            without=arguments.without,
            profile=arguments.profile,
        )
    except regard.Unsupported as refusal:
        return refusal.selection


def _forcing_flag(layer: Layer) -> str:
    return _VISION_FLAG if layer.config.vision else _TEXT_FLAG


def _record(layer: Layer, selection: regard.Selection) -> dict[str, Any]:
    forced_by = selection.forced_by
    return {
        **target.layer_record(layer),
        "backend": selection.backend or None,
        "forced_by": _forcing_flag(layer) if forced_by == "backend" else forced_by,
        "profile": selection.profile,
        "rejected": results.reasons(selection),
        "alternatives": selection.alternatives,
        "recommended_block_size": selection.block_size if layer.cached else None,
        "notes": selection.notes,
        "report": str(selection),
    }


def _summary(choices: list[tuple[Layer, regard.Selection]]) -> Table:
    numbers = (Column(name, justify="right") for name in ("count", "heads", "size"))
    table = Table("layers", *numbers, "backend", box=box.SIMPLE_HEAD)
    for layer, selection in choices:
        config = layer.config
        table.add_row(
            target.label(layer),
            str(layer.count),
            _pair(config.num_heads, config.num_kv_heads),
            _pair(config.head_size, config.value_size),
            selection.backend or "none fits",
        )
    return table


def _pair(first: int, second: int) -> str:
    return str(first) if first == second else f"{first}/{second}"


def _show(layer: Layer, selection: regard.Selection, console: Console) -> None:
    """Print the selector's report, less its line for the config, which is shown above in short."""
    headline, *rest = str(selection).splitlines()
    headline = headline.replace("by backend=", f"by {_forcing_flag(layer)}")
    console.print(f"  {headline}", style="green" if selection.backend else "red", soft_wrap=True)
    for line in rest:
        if repr(selection.config) not in line:
            console.print(line, soft_wrap=True)
