"""The kinds of mask that a row can name. src/measure/masks.cpp makes the same kinds."""

import torch
from torch import Tensor

BLOCK = 128  # The side of a square that one entry of a `blocks` mask stands for.


def make_mask(
    kind: str, shape: tuple[int, int, int, int], dtype: torch.dtype, random: torch.Generator
) -> Tensor:
    """A mask for scores of `shape`, which is [batch, heads, queries, keys]."""
    batch, heads, queries, keys = shape
    device = random.device
    key = torch.arange(keys, device=device)

    if kind == "bias":  # Relative positions, as in T5, SAM and Swin.
        return torch.randn(1, heads, queries, keys, dtype=dtype, device=device, generator=random)
    if kind == "key_gap":  # The padding of a short prompt, between it and an image.
        padding = (key >= keys // 40) & (key < keys // 9)
        return (~padding).repeat(batch, 1, 1, 1)
    if kind == "segments":  # Four images in one sequence, each seeing itself.
        image = sum(key >= start for start in (keys // 7, keys // 2, 4 * keys // 5))
        return (image[keys - queries :, None] == image).view(1, 1, queries, keys)
    if kind == "tree":  # Draft tokens: each sees the context, itself and some earlier drafts.
        drafts = torch.rand(queries, queries, device=device, generator=random) < 0.3
        drafts = drafts.tril().fill_diagonal_(True)
        context = drafts.new_ones(queries, keys - queries)
        return torch.cat([context, drafts], dim=1).repeat(batch, 1, 1, 1)
    if kind == "blocks":  # Sparse video attention: a quarter of each row of squares.
        rows, columns = -(-queries // BLOCK), -(-keys // BLOCK)
        draws = torch.rand(1, heads, rows, columns, device=device, generator=random)
        return draws.argsort() < max(columns // 4, 1)
    raise ValueError(f"mask is '{kind}', which is no known kind")
