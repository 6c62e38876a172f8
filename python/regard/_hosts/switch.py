"""Takes each attention layer of a model by the way that reaches it."""

import sys

from torch import nn

from regard._hosts import diffusers, layers, sentence_transformers
from regard._hosts.callers import calls_sdpa
from regard._hosts.sdpa import Caller
from regard._hosts.stand_in import remove_stand_ins


def _as_module(model: object) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if parts := diffusers.components(model):
        return nn.ModuleList(parts)
    raise TypeError(
        f"model is a {type(model).__name__}; expected a torch.nn.Module or a diffusers pipeline"
    )


def _has_transformers(model: nn.Module) -> bool:
    """Other models need not import the library, nor Regard's part for it."""
    packages = {x.__module__ for module in model.modules() for x in type(module).__mro__}
    return "transformers" in sys.modules and any(x.startswith("transformers") for x in packages)


def _is_of_timm(module: nn.Module) -> bool:
    return type(module).__module__.startswith("timm.")


def on(model: object, backend: str | None, vision_backend: str | None) -> None:
    """`regard.enable`."""
    root, name = _as_module(model), type(model).__name__
    vision: dict[nn.Module, bool] = {}
    if hosted := _has_transformers(root):
        from regard.transformers import _switch

        vision = _switch.served_layers(root)
    callers = {x: _is_of_timm(x) for x in root.modules() if x not in vision and calls_sdpa(x)}
    # A timm model is a vision tower only where it is part of another.
    if backend is not None and vision_backend is None and not vision and all(callers.values()):
        callers = dict.fromkeys(callers, False)
    vision |= callers
    if not vision:
        raise ValueError(
            f"{name} cannot use Regard: none of its layers calls scaled_dot_product_attention or "
            "transformers' AttentionInterface"
        )
    layers.check_backends(name, vision.values(), backend, vision_backend)
    layers.warn_of_own_attention(root, vision.__contains__, stacklevel=3)

    off(root)
    diffusers.choose_native(root)
    for module, is_vision in callers.items():
        caller = Caller(module)
        caller.vision, caller.backend = is_vision, vision_backend if is_vision else backend
    if hosted:
        encoders = sentence_transformers.padded_encoders(root)
        _switch.on(root, encoders, backend, vision_backend)


def off(model: object) -> None:
    """`regard.disable`."""
    root = _as_module(model)
    remove_stand_ins(root)
    diffusers.restore_choice(root)
    if _has_transformers(root) and "regard.transformers" in sys.modules:
        from regard.transformers import _switch

        _switch.off(root)
