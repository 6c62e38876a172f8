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
        "--attention-backend",
        metavar="NAME",
        help="force this backend outside vision layers; vLLM's names are understood",
    )
    parser.add_argument(
        "--mm-encoder-attn-backend",
        "--override-mm-encoder-attn-backend",
        metavar="NAME",
        help="force this backend in vision layers",
    )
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
            _show(selection, console)
    if unserved := [layer.name for layer, selection in choices if not selection.backend]:
        raise ValueError(f"no backend fits these layers: {', '.join(unserved)}")
    return 0


def _check_forced_backends(model: Model, arguments: argparse.Namespace) -> None:
    vision = [layer.config.vision for layer in model.layers]
    text_flag, vision_flag = "--attention-backend", "--mm-encoder-attn-backend"
    if arguments.attention_backend is not None and all(vision):
        name = arguments.attention_backend
        raise ValueError(f"{text_flag} is '{name}', but all layers are vision's: use {vision_flag}")
    if arguments.mm_encoder_attn_backend is not None and not any(vision):
        name = arguments.mm_encoder_attn_backend
        raise ValueError(f"{vision_flag} is '{name}', but no layer is vision's: use {text_flag}")


def _select(layer: Layer, arguments: argparse.Namespace) -> regard.Selection:
    vision = layer.config.vision
    backend = arguments.mm_encoder_attn_backend if vision else arguments.attention_backend
    try:
        return regard.select(
            layer.config,
            arguments.platform,
            backend=backend,
            without=arguments.without,
        )
    except regard.Unsupported as refusal:
        return refusal.selection


def _record(layer: Layer, selection: regard.Selection) -> dict[str, Any]:
    return {
        **target.layer_record(layer),
        "backend": selection.backend or None,
        "forced_by": selection.forced_by,
        "rejected": results.reasons(selection),
        "alternatives": selection.alternatives,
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


def _show(selection: regard.Selection, console: Console) -> None:
    """Print the selector's report, less its line for the config, which is shown above in short."""
    headline, *rest = str(selection).splitlines()
    console.print(f"  {headline}", style="green" if selection.backend else "red", soft_wrap=True)
    for line in rest:
        if repr(selection.config) not in line:
            console.print(line, soft_wrap=True)
