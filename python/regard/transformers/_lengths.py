"""Turns a pattern and a padding mask into the lengths that Regard takes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._blocks import block_ranges
from ._pattern import Pattern

Options = dict[str, Any]
Outline = list[list[int]]


@dataclass(frozen=True)
class Extent:
    """The size of a mask, and where its queries stand among its keys."""

    batch: int
    queries: int
    keys: int
    first_query: int  # The key that stands at the first query's position.
    device: torch.device
    first_key: int = 0  # The tokens that a sliding cache has dropped.


def outline(padding: Tensor) -> Tensor:
    """`[batch, 3]`: where each row's real tokens start and stop, and how many there are."""
    leading = (padding.cumsum(-1) == 0).sum(-1)
    trailing = (padding.flip(-1).cumsum(-1) == 0).sum(-1)
    return torch.stack([leading, padding.shape[-1] - trailing, padding.sum(-1)], -1)


def outline_now(padding: Tensor) -> Outline:
    """As `outline`, on the host. One copy takes less time than launching its ten kernels."""
    rows = []
    for row in map(bytes, padding.cpu().contiguous().numpy()):
        start, stop = max(row.find(True), 0), row.rfind(True) + 1
        has_holes = row.find(False, start, stop) >= 0
        rows.append([start, stop, row.count(True) if has_holes else stop - start])
    return rows


def real_spans(rows: Outline) -> list[range] | None:
    """Each row's real tokens, or None if a row has a hole."""
    if any(count not in (0, stop - start) for start, stop, count in rows):
        return None
    return [range(start, stop) if count else range(0) for start, stop, count in rows]


def upload(values: list[Any], device: torch.device) -> Tensor:
    """A copy from pinned memory does not wait for the work that is queued."""
    on_gpu = device.type == "cuda"
    if on_gpu and torch.cuda.is_current_stream_capturing():
        # A replay would read the pinned memory again, long after it was freed.
        array = torch.tensor(values, dtype=torch.int32, device="cpu")
        filled = torch.empty_like(array, device=device)
        for element, value in zip(filled.flatten(), array.flatten().tolist(), strict=True):
            element.fill_(value)
        return filled
    array = torch.tensor(values, dtype=torch.int32, device="cpu", pin_memory=on_gpu)
    return array.to(device, non_blocking=on_gpu)


def _side(
    spans: list[range], tokens: int, device: torch.device, names: tuple[str, ...], steady: bool
) -> Options:
    """One side's options, without those that would only state the default."""
    starts, lengths, longest = names
    options: Options = {}
    if any(span.start for span in spans):
        options[starts] = upload([span.start for span in spans], device)
    if steady or any(len(span) != tokens for span in spans):
        options[lengths] = upload([len(span) for span in spans], device)
        options[longest] = max(map(len, spans), default=0)
    return options


def _packed(sequence_ids: Tensor, extent: Extent) -> Options | None:
    square = (extent.batch, extent.queries) == sequence_ids.shape and extent.queries == extent.keys
    if extent.first_query or extent.first_key or not square:
        return None
    steps = sequence_ids.diff(dim=-1, prepend=sequence_ids[:, :1] - 1).cpu()
    if (steps < 0).any():  # An id may then name more than one run.
        return None
    if not steps[:, 1:].any():
        return {}
    starts = steps.flatten().nonzero()[:, 0]
    offsets = torch.cat([starts, starts.new_tensor([steps.numel()])])
    longest = int(offsets.diff().max())
    return {
        "cu_seqlens_q": upload(offsets.tolist(), extent.device),
        "max_seqlen_q": longest,
        "max_seqlen_k": longest,
    }


def _prefix(pattern: Pattern, spans: list[range], extent: Extent) -> Options | None:
    if pattern.block_ids is None:
        return {}
    ids = pattern.block_ids[:, extent.first_key : extent.first_key + extent.keys]
    if ids.shape != (extent.batch, extent.keys):
        return None
    queries = range(extent.first_query, extent.first_query + extent.queries)
    if not (ids[:, queries.start : queries.stop] >= 0).any():  # As in most steps of decoding.
        return {}
    longest = pattern.window[0] + 1 if pattern.window and pattern.window_binds_blocks else None
    rows = []
    for row_ids, keys in zip(ids.tolist(), spans, strict=True):
        if (ranges := block_ranges(row_ids, keys, queries, longest)) is None:
            return None
        rows.append(ranges)
    most = max(map(len, rows))
    padded = [ranges + [(0, 0)] * (most - len(ranges)) for ranges in rows]
    return {"prefix_ranges": upload(padded, extent.device)} if most else {}


def lengths_for(
    pattern: Pattern, padding_outline: Outline | None, extent: Extent, steady: bool = False
) -> Options | None:
    """The options that stand for the mask, or None if there are none.

    `steady` keeps `seq_lens` when a cache is full, so that a compiled step does not recompile.
    """
    if pattern.sequence_ids is not None:
        alone = padding_outline is None and pattern.block_ids is None
        return _packed(pattern.sequence_ids, extent) if alone else None

    positional = pattern.causal or pattern.window is not None
    # Causal queries see none of the slots that a static cache has yet to fill.
    reach = extent.first_query + extent.queries if pattern.causal else extent.keys
    ends_with_the_queries = extent.first_query >= 0 and reach == extent.first_query + extent.queries
    if positional and not (ends_with_the_queries and reach <= extent.keys):
        return None

    whole_rows = [range(extent.keys)] * extent.batch
    spans = whole_rows if padding_outline is None else real_spans(padding_outline)
    prefix = None if spans is None else _prefix(pattern, spans, extent)
    if spans is None or prefix is None:
        return None
    keys = [range(min(span.start, reach), min(span.stop, reach)) for span in spans]
    names = "seq_starts", "seq_lens", "max_seqlen_k"
    options = prefix | _side(keys, extent.keys, extent.device, names, steady and pattern.causal)
    if not positional:
        # Self and cross attention look alike from here, so no query is taken for padding.
        return options

    # Regard stands a sequence's last query at its last key, so the two must end together.
    shift = extent.first_query
    queries = [range(max(span.start - shift, 0), max(span.stop - shift, 0)) for span in keys]
    names = "seq_starts_q", "seq_lens_q", "max_seqlen_q"
    return options | _side(queries, extent.queries, extent.device, names, steady=False)
