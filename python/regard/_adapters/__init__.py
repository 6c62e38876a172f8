"""Backends that wrap an installed library. Each is declared here, and imported when chosen."""

from __future__ import annotations

import importlib
import importlib.metadata
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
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

# Beyond this factor, a score may leave float32's range.
_LARGEST = 2.0**60
# GPU kernels scale a row's largest score apart from the rest, and the rounding between the two
# overflows a weight.
_LARGEST_GPU_SCALE = 1024


def _is_installed(module: str) -> bool:
    return (sys.modules[module] if module in sys.modules else find_spec(module)) is not None


class Adapter(Backend):
    """The module of its name, beside this one, has its `plan`."""

    arrays = "torch"

    def __init__(self, name: str, package: str, *capabilities: Capabilities) -> None:
        self.name, self.package, self.capabilities = name, package, capabilities

    def probe(self, device: Device) -> None:
        """See that PyTorch can be found."""
        if not _is_installed("torch"):
            raise Declined("PyTorch is not installed")

    def load(self, device: Device) -> None:
        """Import the library."""
        if device.name != "cpu" and not importlib.import_module("torch").cuda.is_available():
            raise Declined("this PyTorch cannot use the GPU")
        self._module = importlib.import_module(f"{__name__}.{self.name}")

    def plan(self, q: Any, k: Any, v: Any, **options: Any) -> Callable[[Any, Any, Any], Any]:
        """Hand over to the module."""
        limits = {"scale": _LARGEST_GPU_SCALE if q.is_cuda else _LARGEST, "softcap": _LARGEST}
        for name, most in limits.items():
            if abs(options.get(name, 0)) > most:
                raise Declined(f"{name} is {options[name]}; its kernels take up to {most:g}")
        attend: Callable[[Any, Any, Any], Any] = self._module.plan(q, k, v, **options)
        return attend


class _FlashAttention(Adapter):
    def version(self) -> str:
        """Return PyTorch's, and the package's too if it is installed."""
        try:
            return f"{super().version()}+{importlib.metadata.version('flash-attn')}"
        except importlib.metadata.PackageNotFoundError:
            return super().version()


class _FlexAttention(Adapter):
    @cached_property
    def _installed(self) -> str:
        """Read once, as every selection probes."""
        return self.version()

    def probe(self, device: Device) -> None:
        """See that PyTorch's compiler has the switches that the adapter sets."""
        super().probe(device)
        release = [int(number) for number in re.findall(r"\d+", self._installed)[:2]]
        if release and release < [2, 8]:
            raise Declined(f"PyTorch is {self._installed}, and this adapter needs 2.8 or later")


class _FlashInfer(Adapter):
    def probe(self, device: Device) -> None:
        """See that FlashInfer can be found too."""
        if not _is_installed("flashinfer"):
            raise Declined("FlashInfer is not installed")
        super().probe(device)


_SDPA = replace(_ANY_LAYER, features=_ANY_LAYER.features | {"mask"})
_FLEX = replace(_ANY_LAYER, features=_ANY_LAYER.features | {"softcap"})
_HALF_ON_GPU = Capabilities(
    device="cuda",
    compute_capabilities=Sizes(least=80),
    attn_types=_ANY_LAYER.attn_types,
    dtypes=frozenset({"float16", "bfloat16"}),
    head_sizes=Sizes(most=256),
    features=frozenset({"causal_override", "window", "padding", "lse"}),
)

ADAPTERS = (
    _FlashInfer(
        "flashinfer",
        "flashinfer-python",
        replace(
            _HALF_ON_GPU,
            head_sizes=Sizes(least=64, most=256, powers_of_two=True),
            block_sizes=Sizes(),
        ),
    ),
    _FlashAttention(
        "flash_attn", "torch", replace(_HALF_ON_GPU, head_sizes=Sizes(step=8, most=256))
    ),
    Adapter(
        "torch_sdpa",
        "torch",
        _SDPA,
        replace(_SDPA, device="cuda", compute_capabilities=Sizes(least=80)),
    ),
    _FlexAttention(
        "flex_attention",
        "torch",
        _FLEX,
        replace(_HALF_ON_GPU, block_sizes=Sizes(), features=_FLEX.features - {"mla"}),
    ),
)
