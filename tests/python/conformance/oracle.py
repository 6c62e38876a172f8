"""The contract in float64 PyTorch, on any device. It shares nothing with the library."""

import collections
import itertools
import math

import torch


def _dense_spans(batch, tokens, starts, lengths):
    starts = [0] * batch if starts is None else starts.tolist()
    lengths = [tokens - start for start in starts] if lengths is None else lengths.tolist()
    return list(zip(starts, lengths, strict=True))


def _ragged_spans(tokens, offsets):
    offsets = [0, tokens] if offsets is None else offsets.tolist()
    return [(start, end - start) for start, end in itertools.pairwise(offsets)]


def spans(q, k, options):
    """For each sequence, the (start, length) of its queries and of its keys."""
    get = options.get
    if q.dim() == 4:
        queries = _dense_spans(*q.shape[:2], get("seq_starts_q"), get("seq_lens_q"))
    else:
        queries = _ragged_spans(len(q), get("cu_seqlens_q"))
    if k.dim() == 4:
        keys = _dense_spans(len(queries), k.shape[1], get("seq_starts"), get("seq_lens"))
    else:
        keys = _ragged_spans(len(k), get("cu_seqlens_k", get("cu_seqlens_q")))
    return list(zip(queries, keys, strict=True))


def _four_axes(tensor):
    return tensor[(None,) * (4 - tensor.dim())]


def _real(stored, scale):
    if isinstance(scale, torch.Tensor):
        scale = scale.double().reshape(-1, 1)
    return _four_axes(stored.double() * scale)


def _visible(position, key, sequences, options):
    """[sequences, 1, queries, keys], by the rules that look at positions alone."""
    left, right = options.get("window", (-1, -1))
    if options.get("causal", options.get("attn_type") == "decoder"):
        right = 0
    ahead = key - position
    visible = ahead <= (right if right >= 0 else math.inf)
    if left >= 0:
        visible &= ahead >= -left
    if "prefix_ranges" in options:
        begin, end = options["prefix_ranges"][sequences][..., None, None].unbind(2)
        inside = (begin <= position) & (position < end) & (begin <= key) & (key < end)
        visible = visible | inside.any(1, keepdim=True)
    return visible.expand(len(sequences), 1, -1, -1)


def _scores(dots, sequences, indices, options):
    """Dot products become scores, with -inf for each key that a query does not see."""
    _, _, q_len, k_len = dots.shape
    key = torch.arange(k_len, device=dots.device)
    position = torch.arange(k_len - q_len, k_len, device=dots.device)[:, None]
    visible = _visible(position, key, sequences, options)
    scores = dots
    if "softcap" in options:
        scores = options["softcap"] * torch.tanh(scores / options["softcap"])
    if "alibi_slopes" in options:
        slopes = options["alibi_slopes"].double()
        slopes = slopes if slopes.dim() == 1 else slopes[sequences]
        scores = scores - slopes[..., None, None] * (position - key).abs()
    if "block_mask" in options:
        blocks, (rows, keys) = _four_axes(options["block_mask"]), options["block_mask_size"]
        blocks = blocks if len(blocks) == 1 else blocks[sequences]
        row = torch.arange(q_len, device=dots.device) // rows
        blocks = blocks if blocks.shape[2] == 1 else blocks[:, :, row]
        visible = visible & (blocks if blocks.shape[3] == 1 else blocks[..., key // keys])
    if "mask" in options:
        mask = _four_axes(options["mask"])
        mask = (mask if len(mask) == 1 else mask[sequences])[:, :, :q_len, :k_len]
        if mask.dtype != torch.bool:
            scores, mask = scores + mask.double(), mask != -math.inf
        visible = visible & mask
    if indices is not None:
        listed = visible.new_zeros(*indices.shape[:-1], k_len + 1)
        listed.scatter_(-1, indices.long().where((indices >= 0) & (indices < k_len), k_len), True)
        visible = visible & listed[:, None, :, :k_len]
    return scores.masked_fill(~visible, -math.inf)


def attend(q, k, v, options):
    """Returns (out, lse). Sequences of equal lengths are computed together."""
    size, groups = q.shape[-1], (k.shape[-2], q.shape[-2] // k.shape[-2])
    queries = _real(q, options.get("scale", size**-0.5))
    keys, values = _real(k, options.get("k_scale", 1)), _real(v, options.get("v_scale", 1))
    out = queries.new_zeros(*queries.shape[:3], v.shape[-1])
    lse = queries.new_full(queries.shape[:3], -math.inf)
    sinks = options.get("sinks")

    alike = collections.defaultdict(list)
    for sequence, ((q_start, q_len), (k_start, k_len)) in enumerate(spans(q, k, options)):
        if q_len > 0:
            places = [sequence * (q.dim() == 4), q_start, sequence * (k.dim() == 4), k_start]
            alike[q_len, k_len].append([sequence, *places])

    for (q_len, k_len), members in alike.items():
        members = torch.tensor(members, device=q.device).T[..., None]
        sequences, q_outer, q_start, k_outer, k_start = members
        key = torch.arange(k_len, device=q.device)
        rows = (q_outer, q_start + torch.arange(q_len, device=q.device))
        slots = (k_outer, k_start + key)
        if "block_table" in options:
            blocks = options["block_table"][sequences, key // k.shape[1]]
            slots = (blocks.long().clamp(0, len(k) - 1), key % k.shape[1])
        indices = options.get("indices")
        if indices is not None:
            indices = indices.reshape(*queries.shape[:2], indices.shape[-1])[rows]

        dots = torch.einsum("nqhgd,nkhd->nhgqk", queries[rows].unflatten(2, groups), keys[slots])
        scores = _scores(dots.flatten(1, 2), sequences[:, 0], indices, options)
        sink = -math.inf if sinks is None else sinks.double()[:, None, None]
        logits = torch.cat([scores, scores.new_zeros(*scores.shape[:-1], 1) + sink], -1)
        total = logits.logsumexp(-1)
        # Not exp(score - total): beside a huge score, the total loses the logarithm of the sum.
        weights = logits.softmax(-1).masked_fill_(total[..., None] == -math.inf, 0)
        weights = weights[..., :-1].unflatten(1, groups)
        unseen = (scores == -math.inf).all(2).unflatten(1, groups).all(2).transpose(1, 2)
        seen_values = values[slots].masked_fill(unseen[..., None], 0)
        out[rows] = torch.einsum("nhgqk,nkhd->nqhgd", weights, seen_values).flatten(2, 3)
        lse[rows] = total.transpose(1, 2)
    return (out, lse) if q.dim() == 4 else (out[0], lse[0])
