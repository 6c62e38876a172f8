"""Masks with the structure that models give them."""

import math

import torch


def visible(kind, queries, keys, device):
    """A boolean mask of `[..., queries, keys]`, or of one row."""
    query = torch.arange(queries, device=device)[:, None] * keys // queries
    key = torch.arange(keys, device=device)

    def segment(place):
        return sum(place >= start for start in (keys // 7, keys // 2, 4 * keys // 5))

    return {
        "segments": lambda: segment(query) == segment(key),
        "gap": lambda: ((key < keys // 40) | (key > keys // 3))[None],
        "stripes": lambda: (key // 200 + query // 300) % 3 == 0,
        "one_key": lambda: (key == keys // 2)[None],
        "one_entry": lambda: (query != query[queries // 2]) | (key != keys // 2),
        "nothing": lambda: (key < 0)[None],
    }[kind]()


def as_dtype(seen, dtype):
    if dtype == torch.bool:
        return seen
    return torch.zeros(seen.shape, dtype=dtype, device=seen.device).masked_fill(~seen, -math.inf)
