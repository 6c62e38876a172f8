"""Stands in for transformers' attention and mask functions, and reports each call."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from regard._watch import lineage
from regard._watch.blank import Blank
from regard._watch.calls import Call, with_terms
from regard.transformers._pattern import recognise

NAME = "regard_watch"
PACKED = f"{NAME}_flash"
_RULE = "_regard_rule"


def _mask(**given: Any) -> Tensor | None:
    """Eager attention's mask, marked with its rule: a window may be wider than the trial."""
    reach = given.get("local_size")
    given |= {"allow_is_bidirectional_skip": False} if reach else {}
    mask: Tensor | None = masking_utils.eager_mask(**given)
    function = given.get("mask_function", masking_utils.causal_mask_function)
    if mask is None:
        return None
    if pattern := recognise(function, given.get("use_vmap", False)):
        window = pattern.window
        if window and pattern.causal:
            window = window[0], 0
        rule = {"causal": pattern.causal, "window": window, "prefix": pattern.block_ids is not None}
        setattr(mask, _RULE, rule)
    elif reach and reach == getattr(given.get("config"), "attention_chunk_size", None):
        setattr(mask, _RULE, {"causal": True, "chunk": reach})
    return mask


def _with_mask(call: Call, mask: Tensor, says_causal: bool, sliding_window: int | None) -> Call:
    if not hasattr(mask, _RULE):  # The model made it, so Regard is given it.
        unread = isinstance(mask, Blank)
        shown = with_terms(call, lineage.of(mask).terms if unread else [mask])
        causal = shown.causal or (says_causal and (unread or shown.masked))
        slides = sliding_window and causal and call.queries == call.keys
        window = (sliding_window - 1, 0) if sliding_window and slides else shown.window
        masked = not call.top_k and not call.blocks
        setattr(mask, _RULE, {"causal": causal, "window": window, "masked": masked})
    return call._replace(**getattr(mask, _RULE))


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *_: Any,
    **given: Any,
) -> tuple[Tensor, None]:
    batch, heads, queries, size = query.shape
    indices, offsets = given.get("indices"), given.get("cu_seq_lens_q")
    call = Call(
        *(heads, key.shape[1], size, value.shape[-1], queries, key.shape[2]),
        pieces=batch > 1,
        capped=bool(given.get("softcap")),
        sink=given.get("s_aux") is not None,
        top_k=0 if indices is None else indices.shape[-1],
        blocks=given.get("block_indices") is not None,
    )
    if heads % call.kv_heads or size != key.shape[-1]:
        raise ValueError(f"its queries, {query.shape}, do not fit its keys, {key.shape}")
    width, causal = given.get("sliding_window"), given.get("is_causal")
    causal = bool(getattr(module, "is_causal", False) if causal is None else causal)
    if attention_mask is not None:
        call = _with_mask(call, attention_mask, causal, width)
    else:
        window = (width - 1, 0 if causal else width - 1) if width else None
        call = call._replace(causal=causal, window=window)
    if (bias := given.get("position_bias")) is not None:
        call = call._replace(masked=True) if isinstance(bias, Blank) else with_terms(call, [bias])
    if offsets is not None and len(offsets) > 2:
        longest = int(offsets.diff().max())
        call = call._replace(pieces=True, queries=longest, keys=longest)
    lineage.listener.get()(call)
    batch = max(batch, len(key))
    return Blank(torch.Size((batch, queries, heads, value.shape[-1])), query.dtype), None


for _name in (NAME, PACKED):
    AttentionInterface.register(_name, _attend)
    AttentionMaskInterface.register(_name, _mask)
