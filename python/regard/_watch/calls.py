"""One call of attention as it was seen, and what a mask's values say of it."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

_HIDES = -1e3  # Models add anything from -10,000 down.


class Call(NamedTuple):
    """Attributes:
    pieces: The tokens were cut into several sequences, of at most `queries`.
    chunk: Queries see only keys of their own run of this many tokens.
    masked: A bias or mask is needed that the other fields cannot stand for.
    prefix: Some runs of tokens see each other, though the rest is causal.
    top_k: The keys that are listed for each query.
    """

    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    queries: int
    keys: int
    causal: bool = False
    window: tuple[int, int] | None = None
    pieces: bool = False
    chunk: int = 0
    masked: bool = False
    alibi: bool = False
    capped: bool = False
    sink: bool = False
    prefix: bool = False
    top_k: int = 0
    blocks: bool = False


def _is_alibi(bias: Tensor) -> bool:
    """Its last row rises evenly towards the last key, for every head."""
    steps = bias.reshape(-1, *bias.shape[-2:])[:, -1].diff().float()
    return steps.shape[-1] > 1 and bool((steps > 0).all() and steps.std(-1).max() < 1e-3)


def _with_band(call: Call, visible: Tensor) -> Call:
    if call.queries != call.keys or len(visible) != call.queries or not visible.any():
        return call._replace(masked=True)
    keys = torch.arange(call.keys)
    seeing = visible.any(1)
    left = int((keys - visible.byte().argmax(1))[seeing].max())
    right = int((keys.flip(0) - visible.flip(1).byte().argmax(1))[seeing].max())
    call = call._replace(causal=right == 0)
    if not torch.equal(visible, torch.ones_like(visible).triu(-left).tril(right)):
        return call._replace(masked=True)
    return call._replace(window=(left, right)) if left < call.keys - 1 else call


def with_terms(call: Call, terms: Iterable[Tensor]) -> Call:
    """Adds what these masks and biases do to the call's scores."""
    visible = torch.ones(1, 1, dtype=torch.bool)
    for term in map(torch.atleast_2d, terms):
        shown = term if term.dtype == torch.bool else term > _HIDES
        if term.dtype != torch.bool and (bias := term.where(shown, 0)).any():
            call = call._replace(alibi=True) if _is_alibi(bias) else call._replace(masked=True)
        if shown.all():
            continue
        fits = term.shape[-1] == call.keys and term.shape[-2] in (1, call.queries)
        if not fits:
            return call._replace(masked=True)
        planes = shown.reshape(-1, *shown.shape[-2:])
        visible = visible & planes[0]
        call = call._replace(masked=call.masked or not (planes == planes[0]).all())
    return call if visible.all() else _with_band(call, visible)
