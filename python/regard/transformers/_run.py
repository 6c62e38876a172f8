"""Runs Regard on a model's tensors."""

from typing import Any

import torch
from torch import Tensor

import regard
from regard._core import run_head_major
from regard._record import note

from ._lengths import Options


class Plans:
    """Those of one forward pass."""

    def __init__(self) -> None:
        self.by_options: dict[tuple[Any, ...], regard.Plan[Tensor]] = {}
        # The dense ones again, by what a layer can tell before it works out its options.
        self.by_settings: dict[tuple[Any, ...], regard.Plan[Tensor]] = {}

    def repeat(self, settings: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor) -> Tensor | None:
        """Runs an earlier layer's plan on `[batch, heads, tokens, size]`, if one fits."""
        plan = self.by_settings.get(settings)
        if plan is None or torch._C._is_tracing():
            return None
        if torch._C._is_any_autocast_enabled():
            q, k, v = autocast(q, k, v)
        out = run_head_major(plan, q, k, v)
        if out is not None:
            note(plan)
        return out


def refuse_dropout(dropout: float | None) -> None:
    """Raises for a layer that is in training mode and has attention dropout."""
    if dropout:
        raise ValueError(f"dropout is {dropout}, but Regard is for inference; call model.eval()")


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under autocast, a rotary embedding leaves q and k wider than v."""
    device_type = "cuda" if q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type) or q.dtype == torch.float64:
        return q, k, v
    dtype = torch.get_autocast_dtype(device_type)
    return q.to(dtype), k.to(dtype), v.to(dtype)


def given(options: Options) -> Options:
    """The options that are not None."""
    return {name: value for name, value in options.items() if value is not None}


def ragged(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Joins a batch's rows where offsets count through all of them."""
    if "cu_seqlens_q" not in options or q.dim() == 3:
        return q, k, v
    return q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    plans: Plans | None = None,
    settings: tuple[Any, ...] | None = None,
) -> Tensor:
    """Attends. Layers that pass the same `plans` share one plan where they agree in everything.

    `settings`, if given, determine the options, and later layers may pass them to `plans.repeat`.
    """
    if torch._C._is_tracing():
        raise RuntimeError(
            "torch.jit.trace would record neither Regard's call nor its lengths; use torch.export"
        )
    rows = q.shape[:-1]
    q, k, v = ragged(*autocast(q, k, v), options)
    if plans is None:
        plan = regard.plan(q, k, v, **given(options))
    else:
        layout = q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride()
        # Tensors hash by identity, and the key keeps them alive.
        key = layout, q.dtype, k.dtype, v.dtype, q.device, *options, *options.values()
        if (shared := plans.by_options.get(key)) is None:
            shared = plans.by_options[key] = regard.plan(q, k, v, **given(options))
        plan = shared
        if settings is not None and q.dim() == 4:
            plans.by_settings[settings] = plan
    out: Tensor = plan(q, k, v)
    note(plan)
    return out.view(*rows, out.shape[-1]) if q.dim() == len(rows) else out
