"""Turns a call that JAX is tracing into a call of the extension's handler for XLA."""

import operator
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from regard import _core

_TARGET = "regard_attention"
_KINDS = _core.option_kinds()

jax.ffi.register_ffi_target(_TARGET, _core.xla_handler(on_gpu=False), platform="cpu")
jax.ffi.register_ffi_target(_TARGET, _core.xla_handler(on_gpu=True), platform="CUDA")


def _constant(name: str, value: Any) -> Any:
    """As the handler reads it."""
    kind = _KINDS[name]
    if kind == "name" and isinstance(value, str):
        return value
    if kind == "flag" and isinstance(value, bool | np.bool_):
        return np.bool_(value)
    if kind in ("number", "scale") and isinstance(value, Real):
        return np.float64(value)
    try:
        if kind == "integer":
            return np.int64(operator.index(value))
        if kind == "pair":
            first, second = map(operator.index, value)
            return np.array([first, second], np.int64)
    except (TypeError, ValueError):
        pass
    raise TypeError(f"{name} is {value!r}; while JAX traces, it must be a constant {kind}")


def attention(q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
    """`regard.attention`. Shapes and indices are checked when the compiled function runs."""
    operands, attributes = [jnp.asarray(x) for x in (q, k, v)], {}
    for name, value in options.items():
        if name not in _KINDS:
            raise TypeError(f"unknown option '{name}'; see regard.Options")
        if value is None:
            continue
        kind = _KINDS[name]
        if kind in ("result", "stream"):
            raise TypeError(f"{name} was given, but JAX chooses that for a traced call")
        if kind in ("indices", "reals", "reals_or_flags") or (
            kind == "scale" and not isinstance(value, Real)
        ):
            attributes[f"operand.{name}"] = np.int64(len(operands))
            is_list_of_reals = isinstance(value, list | tuple) and kind in ("reals", "scale")
            operands.append(jnp.asarray(value, float if is_list_of_reals else None))
        else:
            attributes[name] = _constant(name, value)

    rows, dtype = operands[0].shape[:-1], operands[0].dtype
    out = jax.ShapeDtypeStruct((*rows, *operands[2].shape[-1:]), dtype)  # type: ignore[no-untyped-call]
    lse = jax.ShapeDtypeStruct(rows, np.float32)  # type: ignore[no-untyped-call]
    results = [out, lse] if attributes.get("return_lse") else [out]
    found = jax.ffi.ffi_call(_TARGET, results, vmap_method="sequential")(*operands, **attributes)
    return tuple(found) if len(found) > 1 else found[0]
