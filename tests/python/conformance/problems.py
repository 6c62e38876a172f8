"""Test inputs: sequences of float32 values, and the calls that hand them to a backend."""

import dataclasses
import itertools
import math

import torch

from . import memory

LAYOUTS = ("ragged", "dense", "left_padded", "paged", "paged_dense")


@dataclasses.dataclass
class Problem:
    """The arguments of one call."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    options: dict = dataclasses.field(default_factory=dict)
    rows: tuple = (...,)  # `out[rows]` is the sequences' rows, packed.
    style: str = "contiguous"

    @property
    def arrays(self):
        return self.q, self.k, self.v

    def with_options(self, **options):
        return dataclasses.replace(self, options=self.options | options)

    def new_out(self):
        shape = (*self.q.shape[:-1], self.v.shape[-1])
        return memory.allocate(shape, self.q.dtype, self.q.device, self.style)

    def __str__(self):
        def show(value):
            if not isinstance(value, torch.Tensor):
                return repr(value)
            if value.dim() == 1 and len(value) <= 48:
                return f"{value.tolist()} {value.dtype}"
            return f"{list(value.shape)} strides {list(value.stride())} {value.dtype}"

        arguments = {"q": self.q, "k": self.k, "v": self.v} | self.options
        return "\n".join(f"{name} = {show(value)}" for name, value in arguments.items())


def _dense_rows(lengths, starts):
    sequence = [index for index, length in enumerate(lengths) for _ in range(length)]
    token = [s + i for s, length in zip(starts, lengths, strict=True) for i in range(length)]
    return torch.tensor(sequence, dtype=torch.int64), torch.tensor(token, dtype=torch.int64)


def _place_ragged(lengths, spare):
    """Each `_place` gives the leading axes, where the packed rows go, and the index arrays."""
    offsets = [0, *itertools.accumulate(lengths)]
    return (offsets[-1] + spare,), (slice(0, offsets[-1]),), {"cu_seqlens": offsets}


def _place_dense(lengths, spare, left):
    tokens = max(lengths) + spare
    indices = {}
    starts = [0] * len(lengths)
    if left:
        # Without spare rows each sequence ends at the last row, so its start says all.
        starts = indices["seq_starts"] = [tokens - length - spare // 2 for length in lengths]
    if any(start + length != tokens for start, length in zip(starts, lengths, strict=True)):
        indices["seq_lens"] = list(lengths)
    return (len(lengths), tokens), _dense_rows(lengths, starts), indices


def _place_paged(lengths, block_size):
    counts = [-(-length // block_size) for length in lengths]
    unused, *shuffled = torch.randperm(sum(counts) + 1).tolist()
    free = iter(shuffled)
    width = max(counts) + 1
    table = [[*itertools.islice(free, count)] + [unused] * (width - count) for count in counts]
    sequence, key = _dense_rows(lengths, [0] * len(lengths))
    slots = torch.tensor(table)[sequence, key // block_size], key % block_size
    return (sum(counts) + 1, block_size), slots, {"block_table": table, "seq_lens": list(lengths)}


@dataclasses.dataclass
class Sequences:
    """Queries, keys and values packed by token, before any layout or rounding."""

    q_lens: list
    k_lens: list
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor

    def arranged(
        self,
        layout="ragged",
        *,
        dtype=torch.float16,
        kv_dtype=None,
        index_dtype=torch.int32,
        style="contiguous",
        block_size=16,
        spare=0,
        filler=math.nan,
        **options,
    ):
        """The call for these sequences. `spare` adds rows; all unused rows hold `filler`."""
        left = layout == "left_padded"
        if layout in ("ragged", "paged"):
            q_axes, rows, q_indices = _place_ragged(self.q_lens, spare)
        else:
            q_axes, rows, q_indices = _place_dense(self.q_lens, spare, left)
        if layout == "ragged":
            k_axes, slots, indices = _place_ragged(self.k_lens, spare)
            indices = {} if self.k_lens == self.q_lens else {"cu_seqlens_k": indices["cu_seqlens"]}
        elif layout in ("dense", "left_padded"):
            k_axes, slots, indices = _place_dense(self.k_lens, spare, left)
        else:
            k_axes, slots, indices = _place_paged(self.k_lens, block_size)
        indices |= {f"{name}_q": values for name, values in q_indices.items()}
        for name, values in indices.items():
            options[name] = torch.tensor(values, dtype=index_dtype, device=self.q.device)

        def spread(packed, axes, places):
            array = packed.new_full((*axes, *packed.shape[1:]), filler)
            array[places] = packed
            return array

        q = spread(self.q, q_axes, rows)
        k, v = spread(self.k, k_axes, slots), spread(self.v, k_axes, slots)
        return Problem(
            *memory.store(q, k, v, dtype, kv_dtype or dtype, style), options, rows, style
        )


def normal(device, q_lens, k_lens=None, *, heads=2, kv_heads=None, size=64, value_size=None):
    """Unit-normal values."""
    k_lens = q_lens if k_lens is None else k_lens
    kv_heads = kv_heads or heads
    return Sequences(
        list(q_lens),
        list(k_lens),
        torch.randn(sum(q_lens), heads, size, device=device),
        torch.randn(sum(k_lens), kv_heads, size, device=device),
        torch.randn(sum(k_lens), kv_heads, value_size or size, device=device),
    )


def ramp(device, q_lens, k_lens=None, *, size=64):
    """All scores are 0 and key j has the value j: a row is the mean of the positions it sees."""
    sequences = normal(device, q_lens, k_lens, heads=1, size=size)
    sequences.q.zero_()
    sequences.k.zero_()
    sequences.v[:] = torch.cat([torch.arange(n) for n in sequences.k_lens])[:, None, None]
    return sequences


def pair(device, query, key, *, size=64, channel=0):
    """One query and two keys, with dot products 0 and query × key: a row is the second's weight."""
    sequences = ramp(device, [1], [2], size=size)
    sequences.q[0, 0, channel] = query
    sequences.k[1, 0, channel] = key
    return sequences
