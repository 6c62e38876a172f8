"""Checks what was asked for against the attention layers that a model has."""

import warnings
from collections.abc import Callable, Collection

from torch import nn

from regard import _core


def check_backends(
    model: str, vision: Collection[bool], backend: str | None, vision_backend: str | None
) -> None:
    """`vision` says of each layer whether it is a vision layer."""
    for argument, name in (("backend", backend), ("vision_backend", vision_backend)):
        if name is not None:
            _core.backend_name(name, argument, vision=argument == "vision_backend")  # Or raises.
    if backend is not None and all(vision):
        raise ValueError(
            f"backend is {backend!r}, but {model} has only vision layers; pass vision_backend"
        )
    if vision_backend is not None and not any(vision):
        raise ValueError(
            f"vision_backend is {vision_backend!r}, but {model} has no vision layers; pass backend"
        )


def own_attention(model: nn.Module, is_served: Callable[[nn.Module], bool]) -> list[str]:
    """The classes of the layers that compute attention by themselves."""
    layers = (module for module in model.modules() if type(module).__name__.endswith("Attention"))
    return sorted({type(x).__name__ for x in layers if not any(map(is_served, x.modules()))})


def warn_of_own_attention(
    model: nn.Module, is_served: Callable[[nn.Module], bool], stacklevel: int
) -> None:
    """`stacklevel` counts from the caller."""
    if names := own_attention(model, is_served):
        warnings.warn(
            f"These layers compute attention by themselves, so they run without Regard: "
            f"{', '.join(names)}",
            stacklevel=stacklevel + 1,
        )
