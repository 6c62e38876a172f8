"""What `explain` and `tune` are asked about: a model, or one layer given as `Config` fields."""

import argparse
from collections.abc import Container
from typing import Any

from rich.console import Console

import regard
from regard._models import CACHE_FIELDS, SERVING_FIELDS, Layer, Model, fields_of, load_model
from regard._models.layers import has_cache

_FIELDS = fields_of(regard.Config(head_size=1))
_MAX_REACH = 2**31 - 1
_HELP = {
    "dtype": "float16, bfloat16, float32 or auto (default: what the model loads in, else float16)",
    "kv_cache_dtype": "fp8 (which is fp8_e4m3), fp8_e5m2 or auto (default: --dtype)",
    "block_size": "tokens in a block of the KV cache",
    "attn_type": "decoder (default), encoder, encoder_only or encoder_decoder",
}


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def _dtype_name(text: str) -> str | None:
    """Read vLLM's "auto" and "float"; `Config` knows its other names."""
    name = text.lower().removeprefix("torch.")
    return {"auto": None, "float": "float32"}.get(name, name)


def add_arguments(parser: argparse.ArgumentParser, unused: Container[str] = ()) -> None:
    """Declare the model, and a flag for each field of `Config` that is not `unused`."""
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a config.json, its folder, or a name on the hub"
    )
    serving = parser.add_argument_group("how it is served")
    layer = parser.add_argument_group("one layer, in place of a MODEL")
    for field, default in _FIELDS.items():
        if field in unused:
            continue
        kind: dict[str, Any]
        if field in ("causal", "has_kv_scale"):  # Either may be on without being asked for.
            kind = {"action": argparse.BooleanOptionalAction}
        elif isinstance(default, bool):
            kind = {"action": "store_true", "default": None}
        elif isinstance(default, str):
            kind = {"type": _dtype_name if "dtype" in field else str.lower, "metavar": "NAME"}
        else:
            kind = {"type": int, "metavar": "N"}
        group = serving if field in SERVING_FIELDS else layer
        group.add_argument(_flag(field), help=_HELP.get(field), **kind)
    layer.add_argument(
        "--window",
        type=int,
        nargs=2,
        metavar=("LEFT", "RIGHT"),
        help="keys seen on each side, -1 for all",
    )


def load(arguments: argparse.Namespace) -> Model:
    """Return the model, or a model of the one layer that the flags describe."""
    given = {name: getattr(arguments, name, None) for name in (*_FIELDS, "window")}
    fields = {name: value for name, value in given.items() if value is not None}
    if arguments.model is None:
        return Model("", "", [_layer_from(fields)], [])

    for name in fields:
        if name not in SERVING_FIELDS:
            raise ValueError(f"{_flag(name)} describes a layer, as MODEL does; give only one")
    model = load_model(arguments.model, fields)
    for name in CACHE_FIELDS:
        if name in fields and not any(layer.cached for layer in model.layers):
            raise ValueError(f"{_flag(name)} is given, but no layer of {model.file} has a KV cache")
    return model


def _layer_from(fields: dict[str, Any]) -> Layer:
    if "head_size" not in fields:
        raise ValueError("give a MODEL, or describe a layer with --head-size and other fields")
    window = None
    if "window" in fields:
        left, right = fields.pop("window")
        window = (left, right)
        if min(window) < -1 or not 0 <= max(window) <= _MAX_REACH:
            raise ValueError(f"--window is {window}; each side is a count of keys, or one is -1")
        fields["has_window"] = True
    if fields.get("vision") and not fields.get("causal"):
        fields.setdefault("attn_type", "encoder")
    config = regard.Config(**fields)
    cached = has_cache(config)
    return Layer("", "vision" if config.vision else config.attn_type, 1, config, window, cached)


def record(model: Model) -> dict[str, Any]:
    """Return the JSON that says what was read."""
    return {
        "file": model.file or None,
        "model_type": model.model_type or None,
        "watched_in": model.watched_in or None,
        "notes": model.notes,
    }


def layer_record(layer: Layer) -> dict[str, Any]:
    """Return a layer's JSON."""
    return {
        "name": layer.name,
        "kind": layer.kind,
        "count": layer.count,
        "guessed": layer.guessed,
        "window": layer.window,
        "detail": layer.detail or None,
        "config": fields_of(layer.config),
    }


def label(layer: Layer) -> str:
    """Name a layer. A guess is marked wherever it is shown."""
    return f"{layer.name} (guessed)" if layer.guessed else layer.name


def show(model: Model, console: Console) -> None:
    """Print what was read, and what was assumed."""
    if model.file:
        family = f" ({ascii(model.model_type)[1:-1]:.60})" if model.model_type else ""
        how = f", as {model.watched_in} runs it" if model.watched_in else ""
        console.print(f"Model: {model.file}{family}{how}", soft_wrap=True)
    if any(layer.guessed for layer in model.layers):
        console.print(
            "  warning: Regard does not know all of this architecture. The layers marked "
            "(guessed) may be wrong, and others may be missing.",
            style="bold yellow",
            soft_wrap=True,
        )
    for note in model.notes:
        console.print(f"  note: {note}", style="yellow", soft_wrap=True)


def show_layer(layer: Layer, model: Model, console: Console) -> None:
    """Print a layer's heading and its config: the sizes and types, then the flags that are set."""
    facts = [
        model.file and f"{layer.count} layer{'s' if layer.count > 1 else ''}",
        layer.window and f"window {layer.window}",
        layer.detail,
    ]
    told = "; ".join(str(fact) for fact in facts if fact)
    console.print(label(layer), style="bold", end="")
    console.print(f": {told}" if told else "", soft_wrap=True)
    fields = fields_of(layer.config)
    shown = {name: value for name, value in fields.items() if value or name == "causal"}
    console.print("  config:", *(f"{name}={shown[name]}" for name in shown), soft_wrap=True)
