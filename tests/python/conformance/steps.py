"""The batches of a serving engine: each a list of (queries, keys), one pair for a request."""

import dataclasses
import math

import torch

from .problems import normal

# Decodes, drafts, whole prompts, later chunks and idle places, in no order.
MIXED = [
    (1, 700), (300, 300), (1, 1), (0, 50), (4, 1025), (130, 2200), (1, 5000), (0, 0), (17, 17),
    (1, 64), (2, 129),
]  # fmt: skip
# Too few requests to fill a GPU unless the keys of the long ones are split.
SKEWED = [(1, 40), (1, 12289), (1, 0), (1, 513), (1, 3000), (1, 1), (1, 128)]

LATENT_SIZE, LATENT_VALUE_SIZE = 576, 512

_FEW = 8
_CPU_WORK = {"reference": 4e5}
_OTHER_CPU_WORK = 4e6


def requests(backend, lengths, *, heads=8, kv_heads=2, size=128, value_size=None):
    """Unit-normal sequences. On the CPU, all lengths but those of a few tokens are shortened."""
    budget = _CPU_WORK.get(backend.name, _OTHER_CPU_WORK) if backend.device == "cpu" else math.inf
    while 2 * heads * size * sum(q * k for q, k in lengths) > budget:
        shorter = [tuple(min(n, (n + _FEW) // 2) for n in pair) for pair in lengths]
        if shorter == lengths:
            break
        lengths = shorter
    sizes = {"heads": heads, "kv_heads": kv_heads, "size": size, "value_size": value_size}
    return normal(backend.device, *zip(*lengths, strict=True), **sizes)


def latent_requests(backend, lengths, heads=16):
    """The values are not used: `paged` puts the keys' leading channels in their place."""
    heads = min(heads, 4) if backend.device == "cpu" else heads
    return requests(backend, lengths, heads=heads, kv_heads=1, size=LATENT_SIZE, value_size=16)


def paged(sequences, *extras, layout="paged", **arguments):
    """A causal call on a paged cache, with the named `EXTRAS`."""
    arguments = {"dtype": torch.bfloat16, "causal": True} | arguments
    for extra in extras:
        arguments |= EXTRAS[extra](sequences)
    problem = sequences.arranged(layout, **arguments)
    if problem.k.shape[-1] == LATENT_SIZE:
        return dataclasses.replace(problem, v=problem.k[..., :LATENT_VALUE_SIZE])
    return problem


def _for_each_head(array, first, last):
    return torch.linspace(first, last, array.shape[1], device=array.device)


def _images(sequences):
    """One range in the past, one over the last queries, and one unused."""
    ranges = [[[k // 9, k // 3], [k - k // 5, k - k // 50], [0, 0]] for k in sequences.k_lens]
    return torch.tensor(ranges, dtype=torch.int32, device=sequences.q.device)


def top_keys(sequences, top_k=2048):
    """Distinct keys in no order, some of them in the future, with -1 anywhere among them."""
    lists = []
    for q_len, k_len in zip(sequences.q_lens, sequences.k_lens, strict=True):
        ranks = torch.rand(q_len, max(k_len + k_len // 8, top_k), device=sequences.q.device)
        picks = ranks.topk(top_k).indices
        lists.append(picks.masked_fill(picks >= k_len, -1))
    return torch.cat(lists).int()


def _some_blocks(sequences, rows=32, keys=64):
    shape = -(-max(sequences.q_lens) // rows), -(-max(sequences.k_lens) // keys)
    dice = torch.rand(len(sequences.k_lens), sequences.q.shape[-2], *shape)
    return {"block_mask": dice.to(sequences.q.device) < 0.4, "block_mask_size": (rows, keys)}


EXTRAS = {
    "plain": lambda _: {},
    "sinks": lambda s: {"sinks": _for_each_head(s.q, 10, -2)},
    "window": lambda s: {"window": (max(s.k_lens) // 3, 0)},
    "narrow_window": lambda _: {"window": (5, 0)},
    "softcap": lambda _: {"softcap": 2.0},
    "alibi": lambda s: {"alibi_slopes": 2 ** _for_each_head(s.q, -1, -12)},
    "sequence_alibi": lambda s: {
        "alibi_slopes": 2 ** -(12 * torch.rand(len(s.k_lens), s.q.shape[-2], device=s.q.device))
    },
    "block_mask": _some_blocks,
    "prefix_ranges": lambda s: {"prefix_ranges": _images(s)},
    "e4m3": lambda s: {
        "kv_dtype": torch.float8_e4m3fn,
        "k_scale": _for_each_head(s.k, 0.6, 1.2),
        "v_scale": _for_each_head(s.k, 1.7, 0.8),
    },
    "e5m2": lambda _: {"kv_dtype": torch.float8_e5m2, "k_scale": 0.75, "v_scale": 1.25},
    "sparse": lambda s: {"indices": top_keys(s)},
}
