"""Builds the model of a diffusers config, and watches it."""

import re
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from regard._hosts.diffusers import choose_native
from regard._watch.blank import Weightless, blank_parameters
from regard._watch.inputs import SOURCE_TOKENS, Arguments, filled, parameters
from regard._watch.report import Role, Watched
from regard._watch.watcher import Watcher, may_attend

_SIDE = 32
_WIDTH = 64  # A blank layer takes any.
_TEXT = re.compile(r"(encoder|text)_hidden_states(_\w+)?")
_NUMBER = re.compile(r"(\w+_)?(timestep|guidance)(_r)?|t|conditioning_scale")
_VECTOR = re.compile(r"pooled_projections|temb|time_embed\w*|emb")


def _model_class(values: Mapping[str, Any]) -> Any:
    found = getattr(diffusers, str(values["_class_name"]), None)
    return found if isinstance(found, type) and issubclass(found, diffusers.ModelMixin) else None


def knows(values: Mapping[str, Any]) -> bool:
    """Whether the library has the config's class, and it is a model."""
    return _model_class(values) is not None


def _latents(config: Any) -> list[Any]:
    """An image, a video with its frames on either side of its channels, tokens, and a list."""
    channels = config.get("in_channels") or 4
    shapes = (channels, _SIDE, _SIDE), (channels, 5, _SIDE, _SIDE), (5, channels, _SIDE, _SIDE)
    batches = [torch.ones(1, *shape) for shape in (*shapes, (_SIDE**2, channels))]
    return [*batches, [batches[1][0, :, :1]]]


def _conditions(config: Any) -> dict[str, Tensor]:
    """A UNet's, or else PixArt's."""
    if "addition_embed_type" not in config:
        return {"resolution": torch.ones(1, 2), "aspect_ratio": torch.ones(1, 1)}
    vector = torch.ones(1, _WIDTH)
    return {"text_embeds": vector, "image_embeds": vector, "time_ids": torch.ones(1, 6)}


def _companion(name: str, main: Any, config: Any) -> Any:
    axes = len(config.get("axes_dims_rope") or range(3))
    if name == "padding_mask":
        return torch.zeros(1, 1, _SIDE, _SIDE)
    if name.endswith("mask"):
        return torch.ones(1, SOURCE_TOKENS, dtype=torch.long) if "encoder" in name else None
    if _TEXT.fullmatch(name):
        return torch.ones(1, SOURCE_TOKENS, config.get("text_embed_dim") or _WIDTH)
    if _NUMBER.fullmatch(name):
        return torch.ones(1)
    if _VECTOR.fullmatch(name):
        return torch.ones(1, _WIDTH)
    return {
        "img_ids": filled(_SIDE**2, axes),
        "txt_ids": filled(SOURCE_TOKENS, axes),
        "img_shapes": [(1, _SIDE, _SIDE)],
        "class_labels": torch.zeros(1, dtype=torch.long),
        "controlnet_cond": main,
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), torch.ones(1, 2)),
        "num_frames": 1,
        **dict.fromkeys(("height", "width"), _SIDE),
        "added_time_ids": torch.ones(1, 3),
        "added_cond_kwargs": _conditions(config),
        "cap_feats": [torch.ones(SOURCE_TOKENS, _WIDTH)],
        "global_hidden_states": torch.ones(1, 1, _WIDTH),
    }.get(name)


def _trials(part: nn.Module, config: Any) -> Iterator[Arguments]:
    """Some arguments that have a default are needed, and others are refused."""
    names, required = parameters(part)
    left_out = ["_states_|mask", "_states_|mask|guidance|labels", "_states_"]
    if not getattr(part, "is_cross_attention", True):
        left_out = ["."]
    for pattern, main in product(left_out, _latents(config) if names else ()):
        given = (name for name in names[1:] if name in required or not re.search(pattern, name))
        more = {name: _companion(name, main, config) for name in given}
        kept = {
            name: value for name, value in more.items() if value is not None or name in required
        }
        yield {names[0]: main, **kept}


def watch(values: Mapping[str, Any]) -> Watched:
    """Raises whatever the library does, if it cannot build the model."""
    with Weightless():
        model = _model_class(values).from_config({**values, "quantization_config": None})
    blank_parameters(model.eval())
    choose_native(model)
    watcher = Watcher(model, may_attend)
    watcher.explore(lambda part: _trials(part, model.config))
    roles = {}
    for layer in filter(watcher.seen.__contains__, model.modules()):
        entry = watcher.entries[layer]
        roles[layer] = Role("", "encoder", False, entry is model, entry is layer)
    return Watched(model, watcher, roles)
