"""The attention function, which transformers calls for each layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ._deferred import is_deferred, is_packing, resolve
from ._layers import eager_keywords, selection_key, selection_options
from ._lazy import LazyMask, TracedMask, is_unwritten, refuse_missed_writes
from ._lengths import Options
from ._operator import run_traced
from ._passes import plans_without_lengths, share
from ._run import Plans, refuse_dropout, run

_BOUNDS = ("max_seqlen_q", "max_seqlen_k")
_ENDS = ("seq_lens", "seq_lens_q", *_BOUNDS)


class Visibility(NamedTuple):
    """Which keys each query sees, in Regard's terms."""

    causal: bool = False
    window: tuple[int, int] | None = None
    lengths: Options | None = None
    mask: Tensor | None = None
    plans: Plans | None = None  # Where layers with this very visibility keep their plans.


def _from_keywords(causal: bool, sliding_window: int | None, keys: int) -> Visibility:
    if sliding_window is None or sliding_window >= keys:
        return Visibility(causal)
    if sliding_window < 1:
        raise ValueError(f"sliding_window is {sliding_window}; it must count at least the query")
    return Visibility(causal, (sliding_window - 1, sliding_window - 1))


def _keeps_positions(lengths: Options, has_bias: bool, has_indices: bool) -> bool:
    """A bias, blocks and indices count from the start of the padded row."""
    if has_indices and (is_packing(lengths) or is_deferred(lengths)):
        return False
    return not has_bias or all(name in _ENDS for name in lengths)


def _among_real_keys(indices: Tensor, lengths: Options) -> Tensor:
    """Counted from the first of them, with -1 where they name padding."""
    if (starts := lengths.get("seq_starts")) is not None:
        indices = (indices - starts[:, None, None]).clamp_min(-1)
    if (counts := lengths.get("seq_lens")) is not None:
        indices = indices.where(indices < counts[:, None, None], -1)
    return indices


def _from_mask(
    mask: Tensor,
    shape: tuple[int, ...],
    sliding_window: int | None,
    has_bias: bool,
    has_indices: bool,
) -> Visibility:
    if not isinstance(mask, (LazyMask, TracedMask)):
        return Visibility(mask=mask)
    if isinstance(mask, TracedMask):
        refuse_missed_writes(mask)
    contents = mask.contents
    # A sparse layer's indexer reads the mask, and leaves it as it was.
    if contents.additive is not None and not (has_indices and is_unwritten(mask)):
        return Visibility(mask=contents.additive)
    pattern, lengths = contents.pattern, contents.lengths
    if pattern is None:
        return Visibility(mask=contents.visible())
    if not pattern.window and sliding_window and sliding_window < shape[-1]:
        if pattern.block_ids is not None:
            return Visibility(mask=contents.visible())
        raise ValueError(
            f"sliding_window is {sliding_window}, but the mask that the model made for these "
            f"{shape[-1]} keys has no window; it is unclear which is meant"
        )
    if (
        lengths is None
        or mask.shape != shape
        or not _keeps_positions(lengths, has_bias, has_indices)
    ):
        return Visibility(mask=contents.visible())
    if torch.compiler.is_compiling():
        # The bounds change at every step, and a graph would be compiled for their values.
        lengths = {name: lengths[name] for name in lengths if name not in _BOUNDS}
        return Visibility(pattern.causal, pattern.window, lengths)
    plans = None if is_deferred(lengths) else contents.plans
    return Visibility(pattern.causal, pattern.window, lengths, plans=plans)


def _with_bias(visibility: Visibility, bias: Tensor) -> Visibility:
    mask = visibility.mask
    if mask is not None:
        bias = torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else bias + mask
    return visibility._replace(mask=bias, plans=None)


def _with_offsets(visibility: Visibility, offsets: Options) -> Visibility:
    """The caller's offsets take the place of any that were inferred from position ids."""
    if offsets["cu_seqlens_q"] is None:
        raise ValueError("cu_seq_lens_k was given without cu_seq_lens_q")
    padded = visibility.lengths and not is_packing(visibility.lengths)
    if padded or visibility.mask is not None:
        raise ValueError(
            "cu_seq_lens_q was given, so there must be no padding, static cache, custom "
            "attention_mask or position_bias"
        )
    return visibility._replace(lengths=offsets)


def _block_mask(layer: nn.Module, blocks: Tensor, heads: int, keys: int) -> Options:
    """`blocks` is `[batch, groups, queries, n]`: each query's blocks of keys, or -1."""
    size = getattr(getattr(layer, "indexer", None), "block_size", None)
    if size is None:
        raise ValueError(
            f"block_indices was given, but {type(layer).__name__} has no indexer that says how "
            'large the blocks are; use attn_implementation="sdpa"'
        )
    count = -(-keys // size)
    chosen = blocks.new_zeros(*blocks.shape[:-1], count + 1, dtype=torch.bool)
    chosen = chosen.scatter_(-1, blocks.where(blocks >= 0, count).long(), True)[..., :count]
    if (groups := blocks.shape[1]) != 1:
        chosen = chosen.repeat_interleave(heads // groups, 1)
    return {"block_mask": chosen, "block_mask_size": (1, size)}


def _bound(length: int | Tensor | None) -> int | None:
    """A bound only helps planning, so it is not worth a graph break."""
    if length is None or (isinstance(length, Tensor) and torch.compiler.is_compiling()):
        return None
    return int(length)


def refuse_the_unserved(layer: nn.Module, keywords: dict[str, Any]) -> None:
    """Raises for a keyword that would change the result, and that Regard would not apply."""
    if keywords.get("output_attentions"):
        raise ValueError(
            "output_attentions is True, but Regard never forms the attention weights; "
            'use attn_implementation="eager"'
        )
    used = eager_keywords(type(layer)) if keywords else ()
    for name in keywords:
        if name in used and keywords[name] is not None:
            raise ValueError(
                f"{name} was given, which {type(layer).__name__}'s eager attention uses and Regard "
                'does not take; use attn_implementation="eager"'
            )


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    dropout: float | None = None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, tokens, size]` and returns `[batch, tokens, heads, size]`.

    As in eager attention, a mask is the whole rule: `is_causal` and `sliding_window` only repeat
    it, less exactly, and decide when there is none. Models pass on every keyword of their own
    `forward`, so an unknown one is an error only if their eager attention takes it.
    """
    refuse_dropout(dropout)
    refuse_the_unserved(module, keywords)
    settings = None
    if (
        not torch.compiler.is_compiling()
        and type(attention_mask) is LazyMask
        and attention_mask.contents.additive is None
        and s_aux is position_bias is indices is block_indices is None
        and cu_seq_lens_q is cu_seq_lens_k is None
    ):
        # In decoding the host sets the pace, and most layers do just what the one before did.
        settings = selection_key(module), scaling, softcap, sliding_window
        if (out := attention_mask.contents.plans.repeat(settings, query, key, value)) is not None:
            return out, None

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if not q.shape[0] == k.shape[0] == v.shape[0]:
        rows = next(x.shape[0] for x in (q, k, v) if x.shape[0] != 1)
        q, k, v = (x.expand(rows, -1, -1, -1) if x.shape[0] == 1 else x for x in (q, k, v))
    (batch, queries, _, _), keys = q.shape, k.shape[1]

    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        visibility = _from_keywords(bool(causal), sliding_window, max(queries, keys))
        if cu_seq_lens_q is None:
            visibility = visibility._replace(plans=plans_without_lengths(module))
    else:
        shape = (batch, 1, queries, keys)
        has_bias = position_bias is not None or block_indices is not None
        visibility = _from_mask(
            attention_mask, shape, sliding_window, has_bias, indices is not None
        )
    if position_bias is not None:
        visibility = _with_bias(visibility, position_bias)
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if indices is not None or block_indices is not None:
            raise ValueError("indices and cu_seq_lens_q were both given; pass one or the other")
        if cu_seq_lens_k is None and keys != queries:
            raise ValueError(f"cu_seq_lens_k is required for {queries} queries and {keys} keys")
        offsets = {
            "cu_seqlens_q": cu_seq_lens_q,
            "cu_seqlens_k": cu_seq_lens_k,
            "max_seqlen_q": _bound(max_length_q),
            "max_seqlen_k": _bound(max_length_k),
        }
        lengths, plans = share(module, q.device, offsets)
        visibility = _with_offsets(visibility, lengths)._replace(plans=plans)
    if indices is not None:
        indices = _among_real_keys(indices, visibility.lengths or {})

    options = {
        **selection_options(module, visibility.causal),
        **(visibility.lengths or {}),
        "window": visibility.window,
        "mask": visibility.mask,
        "indices": indices,
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
    }
    if block_indices is not None:
        options |= _block_mask(module, block_indices, q.shape[2], keys)
        visibility = visibility._replace(plans=None)
    if torch.compiler.is_compiling():
        return run_traced(q, k, v, options), None
    if is_deferred(options):  # A compiled part of the model made the mask.
        options = resolve(q, k, options)
    return run(q, k, v, options, visibility.plans if indices is None else None, settings), None


def attend_packed(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, longest: int | None
) -> Tensor:
    """For a tower's layer, on `[tokens, heads, size]`."""
    lengths, plans = share(layer, q.device, {"cu_seqlens_q": offsets})
    options = selection_options(layer, causal=False) | lengths | {"scale": layer.scaling}
    options |= dict.fromkeys(_BOUNDS, _bound(longest))
    if torch.compiler.is_compiling():
        return run_traced(q, k, v, options)
    return run(q, k, v, options, plans)
