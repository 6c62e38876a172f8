"""Finds a model's kinds of attention layer: by watching it, or else from its config's keys."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from regard._models import hybrid, parts
from regard._models.dtype import loaded_dtype
from regard._models.layers import Layer, fields_of, merged, with_fields
from regard._models.section import MAX_SIZE, Section
from regard._models.source import read_config

__all__ = [
    "CACHE_FIELDS",
    "SERVING_FIELDS",
    "Layer",
    "Model",
    "fields_of",
    "load_model",
    "with_fields",
]

# The fields of `Config` that whoever serves a model chooses. The model fixes the others.
CACHE_FIELDS = ("block_size", "kv_cache_dtype", "has_kv_scale")
SERVING_FIELDS = (
    "dtype",
    *CACHE_FIELDS,
    "has_padding",
    "return_lse",
    "batch_invariant",
    "unaligned",
)


@dataclass(frozen=True)
class Model:
    """A model's distinct kinds of attention layer, and all that was assumed in reading them."""

    file: str
    model_type: str
    layers: list[Layer]
    notes: list[str]
    watched_in: str = ""  # The library that ran it, if one did.


def load_model(name: str, serving: Mapping[str, Any] | None = None) -> Model:
    """Read a config.json, a folder that holds one, or a model on the hub.

    Args:
        name: The path, or the name on the hub.
        serving: Values for `SERVING_FIELDS`. `CACHE_FIELDS` reach only the layers with a cache.

    Raises:
        ValueError: With the file, the place in it and the cause.
    """
    top = read_config(name)
    layers, watched_in = _find_layers(top)
    if not layers:
        raise ValueError(f"{top.file}: none of this model's layers is an attention layer")
    fields = dict(serving or {})
    if "dtype" not in fields:
        fields["dtype"] = loaded_dtype(top)
    layers = [_served(layer, fields, top) for layer in layers]
    return Model(top.file, top.text("model_type"), layers, top.notes, watched_in)


def _find_layers(top: Section) -> tuple[list[Layer], str]:
    """Where watching leaves layers out, a rule for the type is the better answer."""
    from regard._watch import watch  # It makes the layers that are defined here.

    parts.check_limits(top)
    sighting = watch(top.values)
    if sighting is None:
        return merged(parts.read_model(top)), ""
    model_type = top.text("model_type")
    if not sighting.failure or (sighting.layers and not parts.is_known(model_type)):
        top.notes += filter(None, [sighting.failure, *sighting.notes])
        built_as_saved = sighting.built in top.names("architectures")
        layers = parts.for_architecture(top, [*sighting.layers], lambda _: built_as_saved)
        return layers, sighting.library
    top.note(f"{sighting.failure}; so only the config's keys are read")
    try:
        return merged(parts.read_model(top)), ""
    except ValueError as error:
        raise ValueError(f"{error} ({sighting.failure})") from None


def _served(layer: Layer, fields: Mapping[str, Any], top: Section) -> Layer:
    own = {name: fields[name] for name in fields if layer.cached or name not in CACHE_FIELDS}
    config = with_fields(layer.config, **{"kv_cache_dtype": None, **own})
    if config.kv_cache_dtype != config.dtype and "has_kv_scale" not in own:
        config = with_fields(config, has_kv_scale=True)  # As every server's fp8 cache has.
    if layer.state is None or not layer.cached:
        return replace(layer, config=config)

    least = hybrid.least_block_size(layer.state, config)
    why = "a block must be as large as a recurrent layer's state"
    if least > MAX_SIZE:
        raise ValueError(f"{top.file}: the recurrent state would need blocks of {least} tokens")
    if config.block_size is None:
        config = with_fields(config, block_size=least)
        top.note(f"the block size is taken as {least}, since in vLLM {why}")
    elif config.block_size < least:
        top.note(
            f"vLLM would raise the block size of {config.block_size} to {least} or more: {why}"
        )
    return replace(layer, config=config)
