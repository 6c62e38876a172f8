"""What an attention layer says about itself, and the backend chosen for it."""

from typing import Any

from torch import nn

NAME = "regard"


def is_vision(layer: nn.Module) -> bool:
    """Whether the layer belongs to a model of patches that has no vocabulary."""
    config = getattr(layer, "config", None)
    return hasattr(config, "patch_size") and not hasattr(config, "vocab_size")


def attn_type(layer: nn.Module, causal: bool) -> str:
    """The layer's role, which guides selection and never changes a result."""
    if causal:
        return "decoder"
    if (
        getattr(layer, "is_cross_attention", False)
        or "Cross" in type(layer).__name__
        or (getattr(layer, "is_decoder", False) and not getattr(layer, "is_causal", True))
    ):
        return "encoder_decoder"
    feeds_a_decoder = getattr(getattr(layer, "config", None), "is_encoder_decoder", False)
    return "encoder" if feeds_a_decoder or is_vision(layer) else "encoder_only"


def force_backend(layer: nn.Module, backend: str | None) -> None:
    """Keeps the name on the layer, since a config would carry it into saved checkpoints."""
    vars(layer)["_regard_backend"] = backend


def selection_options(layer: nn.Module, causal: bool) -> dict[str, Any]:
    """The options of a call that depend only on which layer makes it."""
    return {
        "attn_type": attn_type(layer, causal),
        "causal": causal,
        "vision": is_vision(layer),
        "backend": getattr(layer, "_regard_backend", None),
    }
