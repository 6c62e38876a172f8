"""What a case's result must be, in float64, on a sample of its queries."""

import bisect
import random

import torch
from torch import Tensor

from harness import masks
from harness.case import Case

SAMPLED_QUERIES = 24


class Oracle:
    """The first and the last query are always in the sample."""

    def __init__(self, case: Case) -> None:
        tokens = case.q_starts[-1]
        drawn = random.Random(0).sample(range(tokens), min(SAMPLED_QUERIES - 2, tokens))
        self._tokens = sorted({0, tokens - 1, *drawn})
        self._exact = torch.stack([exact(case, token) for token in self._tokens])
        self.tolerance = 1e-5 if case.dtype == torch.float32 else 1e-2

    def error(self, out: Tensor) -> float:
        """‖out - exact‖ / ‖exact‖, where `out` is packed by token or dense."""
        sampled = out.flatten(0, -3)[self._tokens].double()
        return float((sampled - self._exact).norm() / self._exact.norm())


def exact(case: Case, token: int) -> Tensor:
    """One query's result: [heads, value_size]."""
    row = case.row
    sequence = bisect.bisect_right(case.q_starts, token) - 1
    query = token - case.q_starts[sequence]
    if case.indices is None:
        first, count = (int(array[token]) for array in case.spans)
        keys = torch.arange(first, first + count, device=case.device)
    else:
        keys = case.indices[token][case.indices[token] >= 0]
    k, v = (array.double() for array in case.stored(sequence, keys))

    q = case.q[token].double().unflatten(0, (row.kv_heads, -1))
    scores = case.scale * (q @ k.permute(1, 2, 0)).flatten(0, 1)
    if row.softcap:
        scores = row.softcap * torch.tanh(scores / row.softcap)
    if case.alibi_slopes is not None:
        position = case.k_lens[sequence] - case.q_lens[sequence] + query
        scores -= case.alibi_slopes.double()[:, None] * (position - keys).abs()
    if case.mask is not None:
        side = masks.BLOCK if row.mask == "blocks" else 1
        mask = case.mask.expand(case.batch, -1, -(-case.max_q // side), -1)
        entries = mask[sequence, :, query // side][:, keys // side]
        is_bias = entries.is_floating_point()
        scores = scores + entries if is_bias else scores.masked_fill(~entries, -torch.inf)

    total = scores.logsumexp(dim=1, keepdim=True)
    if case.sinks is not None:
        total = total.logaddexp(case.sinks.double()[:, None])
    weights = (scores - total).exp().masked_fill(scores == -torch.inf, 0)
    return (weights.unflatten(0, (row.kv_heads, -1)) @ v.transpose(0, 1)).flatten(0, 1)
