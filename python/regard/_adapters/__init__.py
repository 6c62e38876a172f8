"""Backends that wrap an installed library. Each is declared here, and imported when chosen."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from regard._backend import Backend
from regard._core import Sizes
from regard._reports import Capabilities, Declined, Device

_ANY_LAYER = Capabilities(
    attn_types=frozenset({"decoder", "encoder", "encoder_only", "encoder_decoder"}),
    block_sizes=Sizes(),
    features=frozenset(
        {"causal_override", "value_size", "mla", "window", "alibi", "padding", "unaligned"}
    ),
)


class Adapter(Backend):
    """The module of its name, beside this one, has its `plan`."""

    arrays = "torch"

    def __init__(self, name: str, package: str, *capabilities: Capabilities) -> None:
        self.name, self.package, self.capabilities = name, package, capabilities

    def probe(self, device: Device) -> None:
        """See that PyTorch can be found."""
        if not (sys.modules["torch"] if "torch" in sys.modules else find_spec("torch")):
            raise Declined("PyTorch is not installed")

    def load(self, device: Device) -> None:
        """Import the library."""
        self._module = importlib.import_module(f"{__name__}.{self.name}")

    def plan(self, q: Any, k: Any, v: Any, **options: Any) -> Callable[[Any, Any, Any], Any]:
        """Hand over to the module."""
        attend: Callable[[Any, Any, Any], Any] = self._module.plan(q, k, v, **options)
        return attend


def _with(*features: str) -> Capabilities:
    return replace(_ANY_LAYER, features=_ANY_LAYER.features | set(features))


ADAPTERS = (
    Adapter("torch_sdpa", "torch", _with("mask")),
    Adapter("flex_attention", "torch", _with("softcap")),
)
