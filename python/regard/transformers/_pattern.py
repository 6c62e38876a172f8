"""Recognises the mask functions of transformers that Regard's options can express."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

from torch import Tensor
from transformers import masking_utils

MaskFunction = Callable[..., Any]


@dataclass(frozen=True)
class Pattern:
    """Which keys a query sees, padding apart. The rules intersect."""

    causal: bool = False
    window: tuple[int, int] | None = None
    sequence_ids: Tensor | None = None  # [batch, tokens], where a row packs several sequences.


def _made_by(factory: Callable[..., MaskFunction]) -> CodeType:
    """The code that all of a factory's closures share."""
    return factory(masking_utils.causal_mask_function).__code__


_INTERSECTION = _made_by(masking_utils.and_masks)
_LEFT_WINDOW = _made_by(masking_utils.sliding_window_overlay)
_TWO_SIDED_WINDOW = _made_by(masking_utils.sliding_window_bidirectional_overlay)
_PACKED = _made_by(masking_utils.packed_sequence_mask_function)


def _captured(function: MaskFunction) -> Any:
    """The one value that a closure from the factories above holds."""
    (cell,) = function.__closure__ or ()
    return cell.cell_contents


def _terms(function: MaskFunction) -> list[MaskFunction]:
    if getattr(function, "__code__", None) is _INTERSECTION:
        return [term for part in _captured(function) for term in _terms(part)]
    return [function]


def recognise(function: MaskFunction) -> Pattern | None:
    """The function's pattern, or None if any part of it is unknown."""
    pattern = Pattern()
    for term in _terms(function):
        code = getattr(term, "__code__", None)
        if term is masking_utils.causal_mask_function:
            pattern = replace(pattern, causal=True)
        elif code is _LEFT_WINDOW and pattern.window is None and _captured(term) >= 1:
            pattern = replace(pattern, window=(_captured(term) - 1, -1))
        elif code is _TWO_SIDED_WINDOW and pattern.window is None and _captured(term) >= 0:
            pattern = replace(pattern, window=(_captured(term), _captured(term)))
        elif code is _PACKED and pattern.sequence_ids is None:
            pattern = replace(pattern, sequence_ids=_captured(term))
        elif term is not masking_utils.bidirectional_mask_function:
            return None
    return pattern
