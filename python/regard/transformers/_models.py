"""Switches models to Regard, and refuses those whose attention would never reach it."""

import inspect
import sys
import warnings
from functools import cache, wraps
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from regard import _core

from ._layers import NAME, force_backend, is_vision
from ._vision import pack_towers

Model = TypeVar("Model", bound=nn.Module)

_INTERFACE = "ALL_ATTENTION_FUNCTIONS"


@cache
def _class_calls_the_interface(layer_class: type) -> bool:
    """Whether a method of the class, its own or inherited, looks up an attention function."""
    methods = [
        inspect.unwrap(member)
        for base in layer_class.__mro__
        if base not in PreTrainedModel.__mro__
        for member in vars(base).values()
        if inspect.isfunction(member)
    ]
    return any(inspect.isfunction(m) and _INTERFACE in m.__code__.co_names for m in methods)


def _calls_the_interface(layer: nn.Module) -> bool:
    layer_class: type = type(layer)
    return _class_calls_the_interface(layer_class)


def _reaches_regard(module: nn.Module) -> bool:
    return any(_calls_the_interface(part) for part in module.modules())


def _own_attention(model: nn.Module) -> list[str]:
    """The classes of the layers that compute attention by themselves."""
    layers = (module for module in model.modules() if type(module).__name__.endswith("Attention"))
    return sorted({type(layer).__name__ for layer in layers if not _reaches_regard(layer)})


def _refusal_when_built(model: nn.Module) -> ValueError:
    return ValueError(
        f'{type(model).__name__} cannot use Regard as attn_implementation="{NAME}": its attention '
        "does not call transformers' AttentionInterface. If other parts of the model do, load it "
        "without that argument and call regard.transformers.enable(model)"
    )


def _warn_of_own_attention(model: nn.Module) -> None:
    if names := _own_attention(model):
        warnings.warn(
            f"These layers do not call transformers' AttentionInterface, so they run without "
            f"Regard: {', '.join(names)}",
            stacklevel=3,
        )


def _set_implementation(model: nn.Module) -> None:
    configs: dict[bool, dict[int, PreTrainedConfig]] = {True: {}, False: {}}
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            configs[_reaches_regard(module)][id(config)] = config
    # A part that Regard does not serve keeps its implementation, and so the masks that it expects.
    kept = [
        (config, config._attn_implementation)
        for identity, config in configs[False].items()
        if identity not in configs[True]
    ]
    for config in configs[True].values():
        config._attn_implementation = NAME  # This sets every sub-config too.
    for config, implementation in kept:
        config._attn_implementation_internal = implementation


def enable(model: Model, backend: str | None = None, vision_backend: str | None = None) -> Model:
    """Runs a loaded model, or a bare vision tower, on Regard. Returns the same model.

    Qwen2.5-VL and Qwen3-VL vision towers then make one call a layer for all of their images.

    Args:
        model: A transformers model, or any module that holds one.
        backend: The backend to force outside vision layers, in place of `REGARD_BACKEND`.
        vision_backend: The backend to force in vision layers, in place of `REGARD_VISION_BACKEND`.

    Raises:
        ValueError: A backend is unknown or has no layer to run, or no layer uses transformers'
            attention interface.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    for argument, name in (("backend", backend), ("vision_backend", vision_backend)):
        if name is not None:
            _core.backend_name(name, argument, vision=argument == "vision_backend")  # Or raises.
    if not _reaches_regard(model):
        raise ValueError(
            f"{type(model).__name__} cannot use Regard: none of its layers calls transformers' "
            "AttentionInterface"
        )
    layers = [layer for layer in model.modules() if _calls_the_interface(layer)]
    if backend is not None and all(map(is_vision, layers)):
        raise ValueError(
            f"backend is {backend!r}, but {type(model).__name__} has only vision layers; "
            "pass vision_backend"
        )
    if vision_backend is not None and not any(map(is_vision, layers)):
        raise ValueError(
            f"vision_backend is {vision_backend!r}, but {type(model).__name__} has no vision "
            "layers; pass backend"
        )
    _warn_of_own_attention(model)

    _set_implementation(model)
    for layer in layers:
        force_backend(layer, vision_backend if is_vision(layer) else backend)
    pack_towers(model)
    return model


def _picks_layers_by_name(model_class: type) -> bool:
    """Whether the class's file has a table of layer classes, where Regard's name is a KeyError."""
    names = dir(sys.modules.get(model_class.__module__))
    return any(name.endswith("_ATTENTION_CLASSES") for name in names)


def check_models_when_built() -> None:
    """Makes a model that is built with Regard's name check that it can use it.

    transformers accepts a registered name for any model, and has no hook for this. Models with
    another implementation are not affected.
    """
    base: Any = PreTrainedModel
    choose, finish = base.get_correct_attn_implementation, base.post_init

    @wraps(choose)
    def checked_choice(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name: str = choose(model, *args, **kwargs)
        if name == NAME and _picks_layers_by_name(type(model)):
            raise _refusal_when_built(model)
        return name

    @wraps(finish)
    def checked_finish(model: PreTrainedModel) -> None:
        if model.config._attn_implementation == NAME:
            if not _reaches_regard(model) and _own_attention(model):
                raise _refusal_when_built(model)
            _warn_of_own_attention(model)
        finish(model)

    base.get_correct_attn_implementation = checked_choice
    base.post_init = checked_finish
