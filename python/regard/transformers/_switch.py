"""Switches transformers models to Regard, and back."""

from collections.abc import Iterator
from typing import TypeVar

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from regard._hosts import layers

from . import _mpnet
from ._fused import fuse_rotations
from ._layers import NAME, NAMES, force_backend, is_vision
from ._private import (
    calls_the_interface,
    default_implementation,
    implementation,
    set_implementation,
)
from ._towers import pack_towers
from ._unpadding import unpad
from ._whisper import outlast_timestamps

Model = TypeVar("Model", bound=nn.Module)

_BEFORE = "_regard_implementation_before"


def reaches_regard(module: nn.Module) -> bool:
    """Whether any of its layers calls the attention interface."""
    return any(map(calls_the_interface, module.modules()))


def _configured(model: nn.Module) -> Iterator[tuple[nn.Module, PreTrainedConfig]]:
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            yield module, config


def name_served_parts(model: nn.Module, name: str = NAME) -> None:
    """Gives this implementation to the configs whose layers call the attention interface."""
    parts = [(module, config, implementation(config)) for module, config in _configured(model)]
    served = {id(config): config for module, config, _ in parts if reaches_regard(module)}
    for config in served.values():
        set_implementation(config, name, nested=True)
    for module, config, before in parts:
        # A part that Regard does not serve keeps its implementation, and so the masks it expects.
        if id(config) not in served:
            set_implementation(config, before, nested=False)
        elif before not in NAMES:
            vars(module)[_BEFORE] = before


def adapt(model: nn.Module) -> None:
    """What the parts that bear Regard's name need beside it. A second call changes nothing."""
    pack_towers(model)
    fuse_rotations(model)
    outlast_timestamps(model)


def served_layers(model: nn.Module) -> dict[nn.Module, bool]:
    """Those that `on` takes, and whether each is a vision layer."""
    served = (x for x in model.modules() if calls_the_interface(x) or _mpnet.is_layer(x))
    return {layer: is_vision(layer) for layer in served}


def _force_backends(model: nn.Module, backend: str | None, vision_backend: str | None) -> None:
    for layer, vision in served_layers(model).items():
        force_backend(layer, vision_backend if vision else backend)


def on(
    model: nn.Module, encoders: list[nn.Module], backend: str | None, vision_backend: str | None
) -> None:
    """transformers' part of `regard.enable`. `encoders` may leave out their padding."""
    name_served_parts(model)
    adapt(model)
    _mpnet.serve(model)
    for encoder in encoders:  # Before a backend is forced, as the model may yet change its device.
        unpad(encoder)
    _force_backends(model, backend, vision_backend)


def off(model: nn.Module) -> None:
    """Its part of `regard.disable`."""
    _force_backends(model, None, None)
    names: dict[int, tuple[PreTrainedConfig, str | None]] = {}
    default = "sdpa"
    for module, config in _configured(model):
        if isinstance(module, PreTrainedModel):
            default = default_implementation(module)
        before, now = vars(module).pop(_BEFORE, default), implementation(config)
        names.setdefault(id(config), (config, before if now in NAMES else now))
    for config, name in names.values():  # Outer ones come first.
        set_implementation(config, name, nested=implementation(config) in NAMES)


def enable(model: Model, backend: str | None = None, vision_backend: str | None = None) -> Model:
    """As `regard.enable`, for just the layers that call transformers' `AttentionInterface`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    name = type(model).__name__
    vision = [is_vision(layer) for layer in model.modules() if calls_the_interface(layer)]
    if not vision:
        raise ValueError(
            f"{name} cannot use Regard through transformers' AttentionInterface, which none of its "
            "layers calls; regard.enable(model) reaches more"
        )
    layers.check_backends(name, vision, backend, vision_backend)
    layers.warn_of_own_attention(model, calls_the_interface, stacklevel=2)
    name_served_parts(model)
    adapt(model)
    _force_backends(model, backend, vision_backend)
    return model
