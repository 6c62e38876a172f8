"""The attention function for continuous batching, as in `generate_batch`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import regard
from regard._record import note_for_all

from ._attention import refuse_the_unserved
from ._layers import selection_options
from ._lengths import Options
from ._private import CacheLayer
from ._run import autocast, given, refuse_dropout


class _Step(NamedTuple):
    """What a group's layers share. Its first layer makes it anew, so a captured graph does too."""

    offsets: Tensor
    lengths: Options
    plans: dict[tuple[Any, ...], "regard.Plan[Tensor]"]


def _pages(slots: Tensor, offsets: Tensor, longest: int, block_size: int) -> Options:
    """transformers lists the slot of every key, and each block's first one gives the block."""
    firsts = offsets[:-1, None] + torch.arange(0, max(longest, 1), block_size, device=slots.device)
    table = slots[firsts.clamp_max(len(slots) - 1)] // block_size
    return {"block_table": table.int(), "seq_lens": offsets.diff()}


def _of_kind(value: Any, layer: CacheLayer) -> Any:
    kind = "full_attention" if layer.window is None else "sliding_attention"
    return value[kind] if isinstance(value, dict) else value


@torch.compiler.disable  # type: ignore[untyped-decorator]
def paged_attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    cache: Any = None,
    dropout: float | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes one row of packed sequences, `[1, heads, tokens, size]`, and stores its keys."""
    if cache is None:
        raise ValueError('"paged|regard" is for generate_batch; use "regard" for other calls')
    refuse_dropout(dropout)
    refuse_the_unserved(module, keywords)
    for name in ("position_bias", "indices", "block_indices", "block_table"):
        if keywords.get(name) is not None:
            raise ValueError(f"{name} was given, which Regard does not take in continuous batching")
    if attention_mask is not None:
        raise ValueError("a mask was given, which Regard does not take in continuous batching")

    index: Any = module.layer_idx
    layer = CacheLayer.of(cache, index)
    reads, offsets = keywords["read_index"], keywords["cu_seq_lens_q"]
    slots = reads[layer.group]
    # A window's cache is a ring, so transformers gathers it. Other keys are read where they lie.
    in_place = layer.window is None and slots.numel() > 0
    reads = [slots[:0]] * len(reads) if in_place else reads
    k, v = cache.update(key, value, index, reads, keywords["write_index"])
    q, k, v = autocast(query[0].transpose(0, 1), k, v)
    if in_place:
        q, k, v = q.to(layer.keys.dtype), layer.keys, layer.values

    steps: dict[int, _Step] = vars(cache).setdefault("_regard_steps", {})
    if layer.is_first or layer.group not in steps or steps[layer.group].offsets is not offsets:
        of_keys, longest = (_of_kind(keywords[x], layer) for x in ("cu_seq_lens_k", "max_seqlen_k"))
        pages = _pages(slots, of_keys, longest, k.shape[1]) if in_place else {}
        lengths = {"cu_seqlens_q": offsets, **(pages or {"cu_seqlens_k": of_keys})}
        lengths |= {"max_seqlen_q": keywords["max_seqlen_q"], "max_seqlen_k": longest}
        steps[layer.group] = _Step(offsets, lengths, {})
    step = steps[layer.group]

    options = selection_options(module, causal=True)
    window = layer.window and (layer.window - 1, 0)
    options |= {"window": window, "scale": scaling, "softcap": softcap, "sinks": s_aux}
    kind = q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), *options.values()
    if (plan := step.plans.get(kind)) is None:
        plan = step.plans[kind] = regard.plan(q, k, v, **given(options), **step.lengths)
        if in_place and s_aux is None:  # With sinks, each layer has a plan of its own.
            plan.prepare()
    out = plan(q, k, v)
    note_for_all(plan)
    return out[None], None
