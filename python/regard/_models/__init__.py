"""Reads a model's config.json into its kinds of attention layer, without transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from regard._core import Config
from regard._models import hybrid, parts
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
DEFAULT_DTYPE = "float16"


@dataclass(frozen=True)
class Model:
    """A model's distinct kinds of attention layer, and all that was assumed in reading them."""

    file: str
    model_type: str
    layers: list[Layer]
    notes: list[str]


def load_model(name: str, serving: Mapping[str, Any] | None = None) -> Model:
    """Read a config.json, a folder that holds one, or a model on the hub.

    Args:
        name: The path, or the name on the hub.
        serving: Values for `SERVING_FIELDS`. `CACHE_FIELDS` reach only the layers with a cache.

    Raises:
        ValueError: With the file, the place in it and the cause.
    """
    top = read_config(name)
    layers = merged(parts.read_model(top))
    if not layers:
        raise ValueError(f"{top.file}: none of this model's layers is an attention layer")
    fields = dict(serving or {})
    if "dtype" not in fields:
        fields["dtype"] = _stored_dtype(top)
    layers = [_served(layer, fields, top) for layer in layers]
    return Model(top.file, top.text("model_type"), layers, top.notes)


def _stored_dtype(top: Section) -> str:
    """A model is loaded in one dtype: the top level's, or else its language model's."""
    for section in parts.main_sections(top):
        key = "dtype" if section.has("dtype") else "torch_dtype"
        name = section.text(key).removeprefix("torch.")
        if name in ("", "auto"):
            continue
        try:
            dtype = Config(head_size=1, dtype=name).dtype
        except (ValueError, TypeError):
            raise section.error(key, "attention cannot run in that: give --dtype") from None
        if dtype == "float32":
            top.note("the weights are float32; if you serve them in 16 bits, give --dtype")
        return dtype
    top.note(f"the config gives no dtype, so {DEFAULT_DTYPE} is taken; --dtype overrides that")
    return DEFAULT_DTYPE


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
