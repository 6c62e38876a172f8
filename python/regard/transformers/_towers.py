"""Makes towers hand over all their images, frames or windows in one call a layer.

A tower does so only for an implementation with "flash" in its name, so its config gets one.
"""

import inspect
from collections.abc import Container, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ._attention import attention_forward
from ._layers import NAME, PACKED, is_vision
from ._private import (
    FLASH_TEST,
    calls_the_interface,
    implementation_of,
    set_implementation,
)


@cache
def _forward_code(module_class: Any) -> tuple[frozenset[str], frozenset[str]]:
    """The variables of its `forward`, and the other names that it uses."""
    code = getattr(inspect.unwrap(module_class.forward), "__code__", None)
    return frozenset(code.co_varnames if code else ()), frozenset(code.co_names if code else ())


def _leaves_flash_to(module: nn.Module, variable: str) -> bool:
    module_class: type = type(module)
    variables, names = _forward_code(module_class)
    return FLASH_TEST in names and variable in variables


def _with_segments(keywords: dict[str, Any]) -> dict[str, Any]:
    """An image begins where every axis of the position is 0."""
    positions = keywords.get("position_ids")
    if positions is None or keywords.get("cu_seq_lens_q") is not None:
        return keywords
    starts = (positions == 0).all(-1).nonzero()[:, 0]
    offsets = pad(starts, (0, 1), value=len(positions))
    longest = int(offsets.diff().max())
    return keywords | {"cu_seq_lens_q": offsets, "max_length_q": longest, "max_length_k": longest}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _find_segments(
    stack: Any, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Ahead of the layers, so that none of them waits."""
    return args, _with_segments(keywords) if implementation_of(stack) == PACKED else keywords


def packed_attention_forward(*args: Any, **keywords: Any) -> tuple[Tensor, None]:
    """A layer that gives no offsets has left its segments to be read from its positions."""
    return attention_forward(*args, **_with_segments(keywords))


def _holds_the_layers(module: nn.Module) -> bool:
    lists = (child for child in module.children() if isinstance(child, nn.ModuleList))
    return any(calls_the_interface(part) for blocks in lists for part in blocks.modules())


def packable(model: nn.Module, names: Container[str | None]) -> Iterator[tuple[list[Any], bool]]:
    """The modules of each tower with one of these implementations, and whether it has offsets.

    A tower's layers take `cu_seqlens`, or else, as Pixtral's, are passed positions.
    """
    by_config: dict[int, list[Any]] = {}
    for module in model.modules():
        if implementation_of(module) in names:
            by_config.setdefault(id(module.config), []).append(module)
    for modules in by_config.values():
        layers = [module for module in modules if calls_the_interface(module)]
        by_offsets = all(_leaves_flash_to(layer, "cu_seqlens") for layer in layers)
        by_positions = any(is_vision(x) and _leaves_flash_to(x, "position_ids") for x in modules)
        if layers and (by_offsets or by_positions):
            yield modules, by_offsets


def pack_towers(model: nn.Module) -> None:
    """Those that bear Regard's name."""
    for modules, by_offsets in packable(model, (NAME, PACKED)):
        set_implementation(modules[0].config, PACKED, nested=False)
        for stack in () if by_offsets else filter(_holds_the_layers, modules):
            if _find_segments not in stack._forward_pre_hooks.values():
                stack.register_forward_pre_hook(_find_segments, with_kwargs=True)
