"""diffusers' dispatch takes no outside backend, but its native one calls PyTorch's function."""

from typing import Any

from torch import nn

# The one private name of diffusers that is used: a processor's choice in that dispatch.
CHOICE = "_attention_backend"
_BEFORE = "_regard_choice_before"


def components(model: object) -> list[nn.Module]:
    """A pipeline's models."""
    parts = getattr(model, "components", None)
    listed = parts.values() if isinstance(parts, dict) else ()
    return [part for part in listed if isinstance(part, nn.Module)]


def _processors(model: nn.Module) -> list[Any]:
    found = (getattr(module, "processor", None) for module in model.modules())
    return [processor for processor in found if hasattr(processor, CHOICE)]


def choose_native(model: nn.Module) -> None:
    """Whatever the model, or the process, had chosen before."""
    for processor in _processors(model):
        from diffusers import AttentionBackendName

        vars(processor).setdefault(_BEFORE, getattr(processor, CHOICE))
        setattr(processor, CHOICE, AttentionBackendName.NATIVE)


def restore_choice(model: nn.Module) -> None:
    """Undoes `choose_native`."""
    for processor in _processors(model):
        if _BEFORE in vars(processor):
            setattr(processor, CHOICE, vars(processor).pop(_BEFORE))
