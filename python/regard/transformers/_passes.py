"""Lets the layers of a forward pass share their plans, where no mask holds them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedConfig

from ._lengths import Options
from ._run import Plans


class _Pass:
    def __init__(self) -> None:
        self.plans = Plans()
        self.layers: set[int] = set()
        self.offsets: dict[torch.device, Tensor] = {}


# By the offsets or a config, then by the config. Plans hold an alias, so the offsets can be freed.
_passes: Any = WeakIdKeyDictionary()


def _pass_of(layer: nn.Module, owner: object) -> _Pass:
    by_model, model = _passes.setdefault(owner, {}), id(getattr(layer, "config", None))
    current: _Pass | None = by_model.get(model)
    if current is None or id(layer) in current.layers:  # A layer comes again in the next pass.
        current = by_model[model] = _Pass()
    current.layers.add(id(layer))
    return current


def plans_without_lengths(layer: nn.Module) -> Plans | None:
    """For layers in which every sequence fills its row."""
    config = None if torch.compiler.is_compiling() else getattr(layer, "config", None)
    return _pass_of(layer, config).plans if isinstance(config, PreTrainedConfig) else None


def _to(device: torch.device, offsets: Tensor) -> Tensor:
    return offsets.to(device, non_blocking=device.type == "cuda")


def share(layer: nn.Module, device: torch.device, lengths: Options) -> tuple[Options, Plans | None]:
    """The lengths with their offsets on the device, and where to keep plans for them."""
    offsets, of_keys = lengths["cu_seqlens_q"], lengths.get("cu_seqlens_k")
    if not isinstance(offsets, Tensor) or (of_keys is not None and of_keys is not offsets):
        return lengths, None
    lengths = lengths | {"cu_seqlens_k": None}
    if torch.compiler.is_compiling():
        return lengths | {"cu_seqlens_q": offsets.to(device)}, None
    current = _pass_of(layer, offsets)
    if device not in current.offsets:
        current.offsets[device] = _to(device, offsets.detach())
    return lengths | {"cu_seqlens_q": current.offsets[device]}, current.plans
