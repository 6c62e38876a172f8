"""Lengths under `torch.compile`, where a mask's values are not known until the graph runs.

Whether padding has holes, and how many sequences a row packs, decide which options Regard gets.
So the graph copies an outline to the host once a pass, and each layer's operator reads it there.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ._lengths import Extent, Options, lengths_for, outline
from ._pattern import Pattern

_FIRST_QUERY, _PADDING, _OUTLINE, _SEQUENCE_IDS = _NAMES = (
    "first_query",
    "padding",
    "outline",
    "sequence_ids",
)


def deferred_lengths(pattern: Pattern, padding: Tensor | None, extent: Extent) -> Options | None:
    """As `lengths_for`, but the options may need `resolve`. `first_query` may be a tensor."""
    first_query: int | Tensor = extent.first_query
    if pattern.block_ids is not None:
        return None
    if pattern.sequence_ids is not None:
        ids = pattern.sequence_ids
        if padding is not None or extent.first_key != 0 or isinstance(first_query, Tensor):
            return None
        return {_FIRST_QUERY: _on_host(first_query), _SEQUENCE_IDS: ids.cpu()}
    if padding is not None:
        rows = outline(padding).cpu()
        return {_FIRST_QUERY: _on_host(first_query), _PADDING: padding, _OUTLINE: rows}

    if not pattern.causal and pattern.window is None:
        return {}
    reach = first_query + extent.queries
    if not isinstance(reach, Tensor) and reach == extent.keys:
        return {}
    if not pattern.causal or (not isinstance(reach, Tensor) and reach > extent.keys):
        return None
    return {"seq_lens": torch.zeros(extent.batch, dtype=torch.int64, device=extent.device) + reach}


def _on_host(number: int | Tensor) -> Tensor:
    return number.cpu() if isinstance(number, Tensor) else torch.full((), number, device="cpu")


def is_deferred(options: Options) -> bool:
    """Whether the options need `resolve`."""
    return _FIRST_QUERY in options


def is_packing(lengths: Options) -> bool:
    """Whether the lengths divide rows into sequences, rather than leave out padding."""
    return "cu_seqlens_q" in lengths or _SEQUENCE_IDS in lengths


def _visible(pattern: Pattern, padding: Tensor | None, extent: Extent) -> Tensor:
    terms: list[Any] = [masking_utils.bidirectional_mask_function]
    if pattern.causal:
        terms.append(masking_utils.causal_mask_function)
    if pattern.window and pattern.window[1] < 0:
        terms.append(masking_utils.sliding_window_overlay(pattern.window[0] + 1))
    elif pattern.window:
        terms.append(masking_utils.sliding_window_bidirectional_overlay(pattern.window[0]))
    if pattern.sequence_ids is not None:
        ids = pattern.sequence_ids.to(extent.device)
        terms.append(masking_utils.packed_sequence_mask_function(ids))
    visible: Any = masking_utils.sdpa_mask(
        batch_size=extent.batch,
        q_length=extent.queries,
        kv_length=extent.keys,
        q_offset=extent.first_query,
        mask_function=masking_utils.and_masks(*terms),
        attention_mask=padding,
        allow_is_causal_skip=False,
        device=extent.device,
    )
    return visible  # type: ignore[no-any-return]


def resolve(q: Tensor, k: Tensor, options: Options) -> Options:
    """The options of a dense call, with lengths or a mask in place of what was deferred."""
    rest = {name: value for name, value in options.items() if name not in _NAMES}
    pattern = Pattern(options["causal"], options["window"], options.get(_SEQUENCE_IDS))
    extent = Extent(q.shape[0], q.shape[1], k.shape[1], int(options[_FIRST_QUERY]), q.device)
    rows = options.get(_OUTLINE)
    lengths = lengths_for(pattern, None if rows is None else rows.tolist(), extent)
    if lengths is not None:
        return rest | lengths
    mask = _visible(pattern, options.get(_PADDING), extent)
    return rest | {"causal": False, "window": None, "mask": mask}
