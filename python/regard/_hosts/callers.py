"""Finds the modules that call `scaled_dot_product_attention`, by reading their code."""

import sys
from collections.abc import Iterator
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType

from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from regard._hosts.stand_in import StandIn

# The second is diffusers' dispatch.
_NAMES = {"scaled_dot_product_attention", "dispatch_attention_fn"}
_NOT_READ = {"torch", "regard", *sys.stdlib_module_names}
# The last two have fused paths of their own, which go round the first.
_OF_PYTORCH = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


def _is_read(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] not in _NOT_READ


def _methods(owner: type, names: set[str]) -> Iterator[object]:
    for base in owner.__mro__:
        yield from (vars(base)[name] for name in names & vars(base).keys())


def _callees(function: FunctionType, owner: type) -> Iterator[object]:
    """All that it might call: what it wraps, and the globals and methods that it names."""
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The cell is empty.
            continue
    if not _is_read(function.__globals__.get("__name__")):
        return
    names = _names(function.__code__)
    if names & _NAMES:
        yield scaled_dot_product_attention
    yield from _methods(owner, names)
    for value in (function.__globals__[name] for name in names & function.__globals__.keys()):
        yield value
        if isinstance(value, ModuleType) and _is_read(value.__name__):
            yield from (vars(value)[name] for name in names & vars(value).keys())


def _reaches(pending: list[object], owner: type) -> bool:
    seen: dict[int, object] = {}
    while pending:
        if (value := pending.pop()) is scaled_dot_product_attention:
            return True
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType):
            pending += _callees(value, owner)
        elif isinstance(value, MethodType | staticmethod | classmethod):
            pending.append(value.__func__)
        elif isinstance(value, partial):
            pending.append(value.func)
    return False


@cache
def _class_calls(owner: type, entry: str) -> bool:
    return _reaches(list(_methods(owner, {entry})), owner)


def _attribute_calls(value: object) -> bool:
    """A function that a module holds, or an object such as diffusers' processors."""
    if not callable(value) or isinstance(getattr(value, "__self__", None), StandIn):
        return False
    kind: type = type(value)
    return _reaches([value], kind) or _class_calls(kind, "__call__")


def calls_sdpa(module: nn.Module) -> bool:
    """Whether its own `forward` may, and not only through its children."""
    kind: type = type(module)
    return (
        isinstance(module, _OF_PYTORCH)
        or _class_calls(kind, "forward")
        or any(map(_attribute_calls, vars(module).values()))
    )
