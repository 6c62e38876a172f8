"""Runs Regard on a model's tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

import regard

from ._record import note

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """Keeps `torch.compile` out: it cannot follow a call into Regard, or lengths to the host."""
    return cast(Function, torch.compiler.disable(function))  # type: ignore[no-untyped-call]


def refuse_dropout(dropout: float | None) -> None:
    """Raises for a layer that is in training mode and has attention dropout."""
    if dropout:
        raise ValueError(f"dropout is {dropout}, but Regard is for inference; call model.eval()")


def _autocast(tensor: Tensor) -> Tensor:
    """Under autocast, a rotary embedding leaves q and k wider than v."""
    device_type = tensor.device.type
    if torch.is_autocast_enabled(device_type) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device_type))
    return tensor


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
    plan: regard.Plan[Tensor] | None = None,
) -> tuple[Tensor, regard.Plan[Tensor]]:
    """Attends, and returns the plan too, which a later call may pass in place of the options."""
    q, k, v = _autocast(q), _autocast(k), _autocast(v)
    if plan is None:
        plan = regard.plan(q, k, v, **{name: x for name, x in options.items() if x is not None})
    out = plan(q, k, v)
    note(plan)
    return out, plan
