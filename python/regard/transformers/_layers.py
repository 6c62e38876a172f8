"""What an attention layer says about itself, and the backend chosen for it."""

import inspect
import sys
from functools import cache
from typing import Any

import torch
from torch import nn

from ._private import EAGER

NAME = "regard"
PACKED = "regard_flash"  # A tower's, so that it hands over its offsets.
PAGED = f"paged|{NAME}"  # transformers turns to this for continuous batching.
NAMES = NAME, PACKED, PAGED


def is_vision(layer: nn.Module) -> bool:
    """Whether the layer belongs to a model of patches that has no vocabulary."""
    config = getattr(layer, "config", None)
    if not hasattr(config, "patch_size"):
        return False
    # Some towers' files hold a vocab_size that they never use, as Mistral 3's does.
    return not hasattr(config, "vocab_size") or type(config).__name__.endswith("VisionConfig")


def attn_type(layer: nn.Module) -> str:
    """The role of a layer that is not causal. It guides selection and never changes a result."""
    if (
        getattr(layer, "is_cross_attention", False)
        or "Cross" in type(layer).__name__
        or (getattr(layer, "is_decoder", False) and not getattr(layer, "is_causal", True))
    ):
        return "encoder_decoder"
    feeds_a_decoder = getattr(getattr(layer, "config", None), "is_encoder_decoder", False)
    return "encoder" if feeds_a_decoder or is_vision(layer) else "encoder_only"


@cache
def _eager_keywords(layer_class: type) -> tuple[str, ...]:
    function = getattr(sys.modules.get(layer_class.__module__), EAGER, None)
    return tuple(inspect.signature(function).parameters) if function else ()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def eager_keywords(layer_class: type) -> tuple[str, ...]:
    """The parameters of the eager attention in the class's file."""
    return _eager_keywords(layer_class)


def force_backend(layer: nn.Module, backend: str | None) -> None:
    """Keeps the name on the layer, since a config would carry it into saved checkpoints."""
    vars(layer)["_regard_backend"] = backend


def _role(layer: nn.Module) -> tuple[str, bool]:
    """Asking a module or a config for what it lacks is slow, so the layer keeps the answer."""
    if torch.compiler.is_compiling():
        return attn_type(layer), is_vision(layer)
    kept = vars(layer)
    if "_regard_role" not in kept:
        kept["_regard_role"] = attn_type(layer), is_vision(layer)
    role: tuple[str, bool] = kept["_regard_role"]
    return role


def selection_key(layer: nn.Module) -> tuple[Any, ...]:
    """Equal for layers whose `selection_options` are. Not for use under `torch.compile`."""
    kept = vars(layer)
    return kept.get("_regard_role") or _role(layer), kept.get("_regard_backend")


def selection_options(layer: nn.Module, causal: bool) -> dict[str, Any]:
    """The options of a call that depend only on which layer makes it."""
    bidirectional_type, vision = _role(layer)
    return {
        "attn_type": "decoder" if causal else bidirectional_type,
        "causal": causal,
        "vision": vision,
        "backend": getattr(layer, "_regard_backend", None),
    }
