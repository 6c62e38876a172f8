"""Backends that wrap an installed library. Each is declared here, and imported when chosen."""

from __future__ import annotations

import importlib
import importlib.metadata
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from typing import Any

from regard._backend import Wrapper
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


@cache
def _torch_version() -> str:
    """Read once, as every selection probes."""
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return ""


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


class Adapter(Wrapper):
    """The module of its name, beside this one, has its `plan`.

    It also has `detour`, which says why a call would cost much more than the library's kernel.
    """

    arrays = "torch"

    def __init__(
        self, name: str, package: str, *capabilities: Capabilities, torch_from: str = "0"
    ) -> None:
        self.name, self.package, self.capabilities = name, package, capabilities
        self._torch_from = torch_from

    def probe(self, device: Device) -> None:
        """See that a PyTorch that is new enough can be found."""
        if not _is_installed("torch"):
            raise Declined("PyTorch is not installed")
        installed = _torch_version()
        if installed and _release(installed) < _release(self._torch_from):
            raise Declined(
                f"PyTorch is {installed}, and this adapter needs {self._torch_from} or later"
            )

    def load(self, device: Device) -> None:
        """Import the library."""
        if device.name != "cpu" and not importlib.import_module("torch").cuda.is_available():
            raise Declined("this PyTorch cannot use the GPU")
        self._module = importlib.import_module(f"{__name__}.{self.name}")

    def vet(self, q: Any, k: Any, v: Any, **options: Any) -> None:
        """On a GPU, take only what goes straight to the library's kernel."""
        if q.is_cuda and (why := self._module.detour(q, k, v, options)):
            raise Declined(f"{why}, so it runs only when forced")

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
        "flash_attn",
        "torch",
        replace(_HALF_ON_GPU, head_sizes=Sizes(step=8, most=256)),
        torch_from="2.8",  # Earlier ones have an older FlashAttention, with other results' layouts.
    ),
    Adapter(
        "torch_sdpa",
        "torch",
        _SDPA,
        replace(_SDPA, device="cuda", compute_capabilities=Sizes(least=80)),
    ),
    Adapter(
        "flex_attention",
        "torch",
        _FLEX,
        replace(_HALF_ON_GPU, block_sizes=Sizes(), features=_FLEX.features - {"mla"}),
        torch_from="2.8",  # For the compiler's switches that the adapter sets.
    ),
)
