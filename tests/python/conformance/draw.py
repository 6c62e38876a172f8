"""Seeded random problems that lie within a backend's capabilities."""

import math
import random

import torch

from . import memory, problems
from .harness import DTYPES
from .limits import NOT_FOR_VISION

_HEAD_SIZES = (
    1,
    3,
    8,
    16,
    24,
    32,
    40,
    50,
    64,
    64,
    72,
    72,
    80,
    80,
    96,
    112,
    128,
    128,
    192,
    256,
    576,
)
_BLOCK_SIZES = (1, 3, 16, 16, 48, 64, 256)
_TILE_EDGES = (1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257, 385)
_WINDOWS = ((0, 0), (-1, 0), (0, -1), (-1, 9), (70, -1), (5, 3), (64, 64), (127, 0), (1, 200))


class Draw:
    """`demand` names one feature, or "paged" or "fp8", to use even if it is not offered."""

    def __init__(self, backend, seed, demand=None):
        self.backend, self.offered, self.demand = backend, backend.capabilities, demand
        self.random = random.Random(f"{seed} {demand}")
        self.choice = self.random.choice
        torch.manual_seed(seed)

    def chance(self, probability):
        return self.random.random() < probability

    def uses(self, feature, probability=0.2):
        offered = feature in self.offered.features
        return feature == self.demand or (offered and self.chance(probability))

    def rand(self, *shape):
        return torch.rand(*shape, device=self.backend.device)

    def layout(self, latent):
        pages = any(size in self.offered.block_sizes for size in _BLOCK_SIZES)
        if latent or self.demand == "paged" or (pages and self.chance(0.3)):
            return self.choice(["paged", "paged_dense"])
        return "left_padded" if self.uses("padding") else self.choice(["ragged", "ragged", "dense"])

    def lengths(self, equal_queries):
        def length():
            return self.choice([0, self.choice(_TILE_EDGES), *self.random.sample(range(1, 300), 4)])

        k_lens = [length() for _ in range(self.choice([1, 2, 3, 5, 9]))]
        if equal_queries:
            q_lens = [self.choice([1, 4, max(k_lens), length()])] * len(k_lens)
            return q_lens, q_lens if self.chance(0.4) else k_lens
        if self.chance(0.5):
            return k_lens, k_lens
        return [self.choice([1, length(), length()]) for _ in k_lens], k_lens

    def head_size(self, kv_dtype, latent=False):
        step = 1 if "unaligned" in self.offered.features else 16 // kv_dtype.itemsize
        sizes = [size for size in _HEAD_SIZES if size in self.offered.head_sizes]
        if latent:
            sizes += [size for size in (320, 512, 576) if size in self.offered.latent_head_sizes]
            sizes = [size for size in sizes if size >= 32]
        return self.choice([size for size in sizes if size % step == 0])

    def problem(self):
        dtype = kv_dtype = DTYPES[self.choice(sorted(self.offered.dtypes))]
        if self.demand == "fp8" or (self.offered.kv_cache_dtypes and self.chance(0.2)):
            kv_dtype = DTYPES[self.choice(sorted(self.offered.kv_cache_dtypes) or ["float8_e4m3"])]
        latent = self.uses("mla", 0.05) and self.demand != "padding"
        size = value_size = self.head_size(kv_dtype, latent)
        while not latent and value_size == size and self.uses("value_size"):
            value_size = self.head_size(kv_dtype)
        kv_heads = self.choice([1, 1, 2, 3])
        heads = kv_heads * self.choice([1, 1, 2, 4, 7])

        layout = "left_padded" if self.demand == "padding" else self.layout(latent)
        pads = layout in ("ragged", "paged", "left_padded") or self.uses("padding", 0.5)
        q_lens, k_lens = self.backend.fit(
            *self.lengths(equal_queries=not pads), heads=heads, size=max(size, value_size)
        )
        sequences = problems.normal(
            self.backend.device, q_lens, k_lens,
            heads=heads, kv_heads=kv_heads, size=size, value_size=value_size,
        )  # fmt: skip
        styles = (
            memory.UNALIGNED if self.uses("unaligned") else 3 * memory.ALIGNED + memory.EXPANDED
        )
        block_sizes = [size for size in _BLOCK_SIZES if size in self.offered.block_sizes]
        problem = sequences.arranged(
            layout,
            dtype=dtype,
            kv_dtype=kv_dtype,
            index_dtype=self.choice([torch.int32, torch.int64]),
            style=self.choice(styles),
            block_size=self.choice(block_sizes or [16]),
            spare=self.choice([0, 0, 5, 140]) if pads else 0,
            filler=self.choice([math.nan, math.inf]),
        )
        if latent:
            problem.v = problem.k[..., : min(size - 16, 512)]
        problem.options |= self.plain_options(sequences) | self.array_options(sequences, problem)
        if self.chance(0.2):
            problem.options = {name: _strided(value) for name, value in problem.options.items()}
        return problem

    def plain_options(self, sequences):
        options = {"attn_type": self.choice(sorted(self.offered.attn_types))}
        options["return_lse"] = self.uses("lse", 0.7)
        if self.uses("causal_override"):
            options["causal"] = options["attn_type"] != "decoder"
        if self.uses("window", 0.35):
            options["window"] = self.choice(_WINDOWS)
        if self.uses("softcap"):
            options["softcap"] = self.choice([0.5, 5.0, 50.0])
        if self.uses("batch_invariant"):
            options["batch_invariant"] = True
        if self.chance(0.3):
            options["scale"] = self.random.uniform(0.3, 1.5) / math.sqrt(sequences.q.shape[-1])
        if self.chance(0.4):
            options["max_seqlen_q"] = max(sequences.q_lens) + self.choice([0, 0, 1000])
            options["max_seqlen_k"] = max(sequences.k_lens) + self.choice([0, 0, 1000])
        options |= {flag: True for flag in ("vision", "validate") if self.chance(0.15)}
        if self.backend.name in NOT_FOR_VISION:
            options.pop("vision", None)
        return options

    def array_options(self, sequences, problem):
        heads, kv_heads = problem.q.shape[-2], problem.k.shape[-2]
        floats = self.choice([torch.float32, problem.q.dtype])
        integers = self.choice([torch.int32, torch.int64])
        k_lens = torch.tensor(sequences.k_lens, device=self.backend.device)
        options = {}
        if self.uses("alibi"):
            options["alibi_slopes"] = (0.05 * self.rand(heads)).to(floats)
        if self.uses("sequence_alibi", 0.1):
            options["alibi_slopes"] = (0.05 * self.rand(len(k_lens), heads)).to(floats)
        if self.uses("block_mask"):
            size = self.choice([1, 7, 16, 64, 128]), self.choice([1, 5, 48, 64, 128, 1000])
            shape = self.mask_shape(sequences, problem, size)
            options["block_mask"] = self.rand(shape) < self.choice([0.1, 0.5, 0.9])
            options["block_mask_size"] = size
        if self.uses("sink"):
            options["sinks"] = (6 * self.rand(heads) - 3).to(floats)
        if self.uses("kv_scale"):
            options["k_scale"] = self.choice([0.75, 0.5 + self.rand(kv_heads)])
            options["v_scale"] = self.choice([1.25, 0.5 + self.rand(kv_heads)])
        if self.uses("mask"):
            options["mask"] = self.mask(sequences, problem, floats)
        if self.uses("mm_prefix"):
            ends = self.rand(len(k_lens), self.choice([1, 3]), 2) * (k_lens[:, None, None] + 1)
            options["prefix_ranges"] = ends.to(integers).sort().values
        if self.uses("sparse", 0.15):
            top_k = self.choice([1, 7, 40])
            limits = k_lens.repeat_interleave(k_lens.new_tensor(sequences.q_lens))[:, None]
            picks = (self.rand(len(limits), top_k) * limits).long().minimum(limits - 1)
            indices = picks.new_full((*problem.q.shape[:-2], top_k), -1)
            indices[problem.rows] = picks.masked_fill(self.rand(picks.shape) < 0.2, -1)
            options["indices"] = indices.flatten(0, -2).to(integers)
        return options

    def mask_shape(self, sequences, problem, entry=(1, 1)):
        q, k, _ = problem.arrays
        dense_keys = k.dim() == 4 and "block_table" not in problem.options
        full = (
            len(sequences.q_lens),
            q.shape[-2],
            math.ceil((q.shape[1] if q.dim() == 4 else max(sequences.q_lens)) / entry[0]),
            math.ceil((k.shape[1] if dense_keys else max(sequences.k_lens)) / entry[1]),
        )
        return [extent if self.chance(0.7) else 1 for extent in full][self.choice([0, 0, 1, 2]) :]

    def mask(self, sequences, problem, floats):
        shape = self.mask_shape(sequences, problem)
        visible = self.rand(shape) < self.choice([0.1, 0.8])
        if self.chance(0.5):
            return visible
        return (4 * self.rand(shape) - 2).masked_fill(~visible, -math.inf).to(floats)


def _strided(value):
    """An array's values at every other address; anything else as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    return torch.stack([value, torch.ones_like(value)], -1)[..., 0]
