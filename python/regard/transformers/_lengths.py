"""Turns a pattern and a padding mask into the lengths that Regard takes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._pattern import Pattern

Options = dict[str, Any]


@dataclass(frozen=True)
class Extent:
    """The size of a mask, and where its queries stand among its keys."""

    batch: int
    queries: int
    keys: int
    first_query: int  # The key that stands at the first query's position.
    device: torch.device


def _spans(padding: Tensor) -> list[range] | None:
    """Each row's real tokens, or None if a row has a hole. Synchronises once."""
    leading = (padding.cumsum(-1) == 0).sum(-1)
    trailing = (padding.flip(-1).cumsum(-1) == 0).sum(-1)
    rows = torch.stack([leading, padding.shape[-1] - trailing, padding.sum(-1)], -1).tolist()
    if any(count not in (0, stop - start) for start, stop, count in rows):
        return None
    return [range(start, stop) if count else range(0) for start, stop, count in rows]


def _side(spans: list[range], tokens: int, device: torch.device, names: tuple[str, ...]) -> Options:
    """One side's options, without those that would only state the default."""
    starts, lengths, longest = names
    options: Options = {}
    if any(span.start for span in spans):
        options[starts] = torch.tensor([s.start for s in spans], dtype=torch.int32, device=device)
    if any(len(span) != tokens for span in spans):
        options[lengths] = torch.tensor([len(s) for s in spans], dtype=torch.int32, device=device)
        options[longest] = max(map(len, spans))
    return options


def _packed(sequence_ids: Tensor, extent: Extent) -> Options | None:
    if extent.first_query or {extent.queries, extent.keys} != {sequence_ids.shape[-1]}:
        return None
    steps = sequence_ids.diff(dim=-1, prepend=sequence_ids[:, :1] - 1).cpu()
    if (steps < 0).any():  # An id may then name more than one run.
        return None
    starts = steps.flatten().nonzero()[:, 0]
    offsets = torch.cat([starts, torch.tensor([steps.numel()])])
    longest = int(offsets.diff().max())
    return {
        "cu_seqlens_q": offsets.to(extent.device, torch.int32),
        "max_seqlen_q": longest,
        "max_seqlen_k": longest,
    }


def lengths_for(pattern: Pattern, padding: Tensor | None, extent: Extent) -> Options | None:
    """The options that stand for the mask, or None if there are none.

    `padding` is boolean, `[batch, keys]`, and true for a real token.
    """
    if pattern.sequence_ids is not None:
        return _packed(pattern.sequence_ids, extent) if padding is None else None

    positional = pattern.causal or pattern.window is not None
    # Causal queries see none of the slots that a static cache has yet to fill.
    reach = extent.first_query + extent.queries if pattern.causal else extent.keys
    ends_with_the_queries = extent.first_query >= 0 and reach == extent.first_query + extent.queries
    if positional and not (ends_with_the_queries and reach <= extent.keys):
        return None

    keys = [range(reach)] * extent.batch if padding is None else _spans(padding[:, :reach])
    if keys is None:
        return None
    options = _side(keys, extent.keys, extent.device, ("seq_starts", "seq_lens", "max_seqlen_k"))
    if not positional:
        # Self and cross attention look alike from here, so no query is taken for padding.
        return options

    # Regard stands a sequence's last query at its last key, so the two must end together.
    shift = extent.first_query
    queries = [range(max(span.start - shift, 0), max(span.stop - shift, 0)) for span in keys]
    return options | _side(
        queries, extent.queries, extent.device, ("seq_starts_q", "seq_lens_q", "max_seqlen_q")
    )
