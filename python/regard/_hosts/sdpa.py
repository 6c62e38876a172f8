"""Sends a module's calls of `scaled_dot_product_attention` to Regard, while it runs."""

import logging
import os
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from regard import _core
from regard._hosts.stand_in import StandIn
from regard._sdpa import attend

# Beyond this, `cuda` makes the scores once for each slice of the values, and PyTorch does not.
_WIDEST_ON_A_GPU = 512
_SDPA = functional.scaled_dot_product_attention
_MULTI_HEAD = functional.multi_head_attention_forward
# A mode is off inside a function that it handles, so this copy does not ask to be handled.
_multi_head_unhandled = FunctionType(
    _MULTI_HEAD.__code__,
    {**_MULTI_HEAD.__globals__, "has_torch_function": lambda _: False},
    argdefs=_MULTI_HEAD.__defaults__,
)


def _is_method(function: Any) -> bool:
    """The compiler knows a tensor's methods by name, and cannot always follow those in Python."""
    if not isinstance(function, FunctionType):
        return False
    return getattr(Tensor, function.__name__, None) is function


@cache
def _log_once(notice: str) -> None:
    logging.getLogger("regard").warning("%s", notice)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _notice(layer: str, why: str) -> bool:
    """Under `torch.compile` it runs as the call is traced."""
    _log_once(f"{layer} runs some of its attention on PyTorch: {why}")
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _forced_by_environment(vision: bool) -> bool:
    return bool(os.environ.get("REGARD_VISION_BACKEND" if vision else "REGARD_BACKEND"))


def _obstacle(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *_: Any,
    **__: Any,
) -> str | None:
    """Those that can be told beforehand, as a compiled graph needs."""
    if dropout_p != 0:
        return "it has dropout; call model.eval()"
    if query.is_nested or key.is_nested:
        return "its tensors are nested"
    if not (query.is_cuda or query.is_cpu):
        return f"it is on {query.device.type}"
    widest = _core.MAX_HEAD_SIZE if query.is_cpu else _WIDEST_ON_A_GPU
    if max(query.shape[-1], value.shape[-1]) > widest:
        return f"its heads are wider than {widest}"
    return None


class _Redirection(TorchFunctionMode):
    def __init__(self, layer: str, backend: str | None, vision: bool) -> None:
        super().__init__()
        self.layer, self.backend, self.vision = layer, backend, vision

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is _SDPA:
            return self._attend(args, kwargs or {})
        if function is _MULTI_HEAD:
            with _Redirection(self.layer, self.backend, self.vision):
                return _multi_head_unhandled(*args, **kwargs or {})
        if torch.compiler.is_dynamo_compiling() and _is_method(function):
            return getattr(args[0], function.__name__)(*args[1:], **kwargs or {})
        return function(*args, **kwargs or {})

    def _attend(self, args: Any, kwargs: Any) -> Any:
        selection = {"backend": self.backend, "vision": self.vision}
        why = _obstacle(*args, **kwargs)
        if why is None:
            try:
                return attend(selection, *args, **kwargs)
            except (TypeError, ValueError) as error:
                if self._is_forced():
                    raise
                why = str(error)
        elif self._is_forced():
            return attend(selection, *args, **kwargs)  # It raises.
        result = _SDPA(*args, **kwargs)
        _notice(self.layer, why)
        return result

    def _is_forced(self) -> bool:
        return self.backend is not None or _forced_by_environment(self.vision)


class Caller(StandIn):
    """For a module that calls it."""

    backend: str | None = None
    vision = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.name = type(module).__name__

    def call(self, *args: Any, **keywords: Any) -> Any:
        """Every other operation of the module pays about two microseconds for this."""
        if not self.active:
            return self.original(*args, **keywords)
        with _Redirection(self.name, self.backend, self.vision):
            return self.original(*args, **keywords)
