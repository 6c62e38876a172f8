"""Turns a public call that PyTorch is tracing into a call of its operator.

The compiler of PyTorch 2.6 follows this code too, and takes no union of types in `isinstance`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regard._ops import ATTENTION_OPTIONS

_PER_HEAD = ("alibi_slopes", "sinks", "k_scale", "v_scale")
_TENSOR_NAMES = {"k_scale": "k_scales", "v_scale": "v_scales"}


def _tensor(name: str, array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if isinstance(array, np.ndarray):
        return torch.as_tensor(array)
    raise TypeError(f"{name} is a {type(array).__name__}; a traced call takes a PyTorch tensor")


def _tensor_or_list(name: str, array: Any, like: Tensor) -> Tensor:
    """A list gets the dtype that it has in an eager call."""
    if not isinstance(array, (list, tuple)):
        return _tensor(name, array)
    tensor = torch.tensor(array, device=like.device)
    if name in _PER_HEAD or (name.endswith("mask") and tensor.is_floating_point()):
        return torch.tensor(array, dtype=torch.float64, device=like.device)
    return tensor.long() if not name.endswith("mask") and tensor.numel() == 0 else tensor


def _arguments(options: dict[str, Any], like: Tensor) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, value in options.items():
        if name not in ATTENTION_OPTIONS or name in ("k_scales", "v_scales"):
            raise TypeError(f"unknown option '{name}'; see regard.Options")
        if value is None:
            continue
        kind = ATTENTION_OPTIONS[name]
        is_array = isinstance(value, (Tensor, np.ndarray, list, tuple))
        if kind == "Tensor" or (name in _TENSOR_NAMES and is_array):
            arguments[_TENSOR_NAMES.get(name, name)] = _tensor_or_list(name, value, like)
        elif kind == "SymInt" and isinstance(value, Tensor):
            arguments[name] = value.item()
        else:
            arguments[name] = value
    return arguments


def attention(q: Tensor, k: Any, v: Any, options: dict[str, Any]) -> Any:
    """`regard.attention`."""
    operands = q, _tensor("k", k), _tensor("v", v)
    out = options.pop("out", None)
    arguments = _arguments(options, q)
    if out is None:
        out, lse = torch.ops.regard.attention(*operands, **arguments)
    else:
        lse = torch.ops.regard.attention_into(*operands, _tensor("out", out), **arguments)
    return (out, lse) if options.get("return_lse") else out


def write_kv(k: Tensor, v: Any, k_cache: Any, v_cache: Any, slots: Any, **options: Any) -> None:
    """`regard.write_kv`."""
    torch.ops.regard.write_kv(
        k,
        _tensor("v", v),
        _tensor("k_cache", k_cache),
        _tensor("v_cache", v_cache),
        _tensor_or_list("slots", slots, k),
        **_arguments(options, k),
    )


def merge(outs: Sequence[Any], lses: Sequence[Any]) -> tuple[Any, Any]:
    """`regard.merge`."""
    out, lse = torch.ops.regard.merge(
        [_tensor("a part of outs", out) for out in outs],
        [_tensor("a part of lses", lse) for lse in lses],
    )
    return out, lse


def rotary(q: Tensor, k: Any, cos: Any, sin: Any, inplace: bool, **options: Any) -> tuple[Any, Any]:
    """`regard.rotary`."""
    operands = q, _tensor("k", k), _tensor("cos", cos), _tensor("sin", sin)
    if inplace:
        torch.ops.regard.rotary_inplace(*operands, **options)
    else:
        q, k = torch.ops.regard.rotary(*operands, **options)
    return q, k
