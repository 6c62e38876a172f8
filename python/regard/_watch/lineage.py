"""Finds attention that is written out: a product, a softmax of it, and a product with that.

Each blank tensor carries what has happened to it since the last layer of weights.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regard._watch.calls import Call, with_terms


class Lineage(NamedTuple):
    """Attributes:
    repeats: How often each element was copied, as grouped keys are for their heads.
    depth: The length of the rows whose products these are, or 0.
    terms: The real tensors that were added, and the masks applied, as true where they show.
    softmax: The shape of the scores, once they have become weights.
    """

    repeats: int = 1
    depth: int = 0
    terms: tuple[Tensor, ...] = ()
    biased: bool = False
    capped: bool = False
    softmax: tuple[int, ...] = ()


NONE = Lineage()
listener: ContextVar[Callable[[Call], None]] = ContextVar("listener", default=lambda _: None)

_LAYERS = {"mm", "addmm", "convolution", "embedding", "native_layer_norm", "_grouped_mm"}
_SOFTMAXES = {"_softmax", "_safe_softmax"}


def of(value: Any) -> Lineage:
    """Real tensors have none."""
    return getattr(value, "lineage", NONE)


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and not hasattr(value, "lineage") and value.dim() > 0


def _report(weights: Lineage, values: Tensor) -> None:
    *leading, queries, keys = weights.softmax
    heads = leading.pop() if leading else 1
    value_size = values.shape[2] if values.shape[1] == keys else values.shape[1]
    group = weights.repeats if heads % weights.repeats == 0 else 1
    call = Call(heads, heads // group, weights.depth, value_size, queries, keys)
    if torch.Size(leading).numel() > 1:
        call = call._replace(pieces=True)
    call = call._replace(masked=weights.biased, capped=weights.capped)
    listener.get()(with_terms(call, weights.terms))


def _product(left: Tensor, right: Tensor) -> Lineage:
    for weights, values in ((of(left), right), (of(right), left)):
        if weights.softmax:
            if weights.softmax[-1] == left.shape[-1]:
                _report(weights, values)
            return NONE
    # An outer product, as of positions and frequencies, has no rows to speak of.
    return Lineage(of(right).repeats, left.shape[-1]) if left.shape[-1] > 1 else NONE


def _sum(operands: list[Any], pasts: list[Lineage]) -> Lineage:
    scores = next((past for past in pasts if past.depth), pasts[0])
    terms = [term for past in pasts for term in past.terms] + [*filter(_is_real, operands)]
    biased = scores.biased or (scores.depth > 0 and len(pasts) > 1)
    return scores._replace(terms=tuple(terms[-4:]), biased=biased)


def after(function: Any, args: tuple[Any, ...], result: Tensor) -> Lineage:
    """The lineage of an operation's result."""
    name = function.overloadpacket.__name__.removesuffix("_")
    if name in _LAYERS:
        return NONE
    if name == "bmm":
        return _product(*args)
    if name == "baddbmm":
        added = [args[0].lineage] if hasattr(args[0], "lineage") else []
        return _sum([args[0]], [_product(*args[1:]), *(x for x in added if x != NONE)])
    operands = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
    pasts: list[Lineage] = [x.lineage for x in operands if hasattr(x, "lineage")] or [NONE]
    if name in ("add", "sub"):
        whole = [x for x in operands if isinstance(x, Tensor) and x.shape[-1:] > (1,)]
        return _sum(whole, [x.lineage for x in whole if hasattr(x, "lineage")] or pasts)
    past = next((past for past in pasts if past.depth), min(pasts, key=lambda x: x.repeats))
    if name in ("masked_fill", "where"):
        mask = args[0] if name == "where" else args[1]
        if not _is_real(mask):
            return past._replace(biased=past.depth > 0)
        shows = name == "where" and hasattr(args[1], "lineage")
        return past._replace(terms=(*past.terms[-3:], mask.bool() if shows else ~mask.bool()))
    if name in _SOFTMAXES and past.depth:
        shape = list(result.shape)
        keys = shape.pop(args[1])
        return past._replace(softmax=(*shape, keys)) if shape else NONE
    if name == "tanh":
        return past._replace(capped=past.depth > 0)
    if name in ("expand", "repeat") and not past.depth and args[0].numel():
        return past._replace(repeats=past.repeats * result.numel() // args[0].numel())
    return past
