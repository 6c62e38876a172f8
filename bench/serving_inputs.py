"""One layer of a serving step: a workload with a cache format and the options that models add."""

import dataclasses
import functools
import math
from typing import Any

import torch
from gpu_inputs import Inputs, Workload, shuffled_table

LAYOUTS = ("token-major", "head-major", "K/V-interleaved")
OPTIONS = ("sinks", "softcap", "alibi_slopes", "prefix_ranges", "batch_invariant")

FP8_SCALE = 0.25  # A power of two, so that dividing by it rounds nothing.
SOFTCAP = 5.0  # Below any model's, so that the check would notice its absence.
IMAGES = 4  # Each is a sixteenth of its sequence.


@dataclasses.dataclass(frozen=True)
class Case:
    """A workload with no window, and how the case departs from it. `option` is one of `OPTIONS`."""

    workload: Workload
    option: str | None = None
    fp8: bool = False
    layout: str = LAYOUTS[0]
    top_k: int | None = None

    def resized(self, **fields: Any) -> "Case":
        return dataclasses.replace(self, workload=dataclasses.replace(self.workload, **fields))

    @property
    def flops(self) -> int:
        row = self.workload
        if self.top_k is None:
            return row.flops
        pairs = sum(
            min(self.top_k, len(row.keys_seen(sequence, query)))
            for sequence, q_len in enumerate(row.q_lens)
            for query in range(q_len)
        )
        return 2 * pairs * row.heads * (row.head_size + row.value_size)

    @property
    def bytes(self) -> int:
        """Each query, output and key and value that is seen moves once."""
        row = self.workload
        keys = sum(
            min(k_len, q_len * (self.top_k or k_len))
            for q_len, k_len in zip(row.q_lens, row.k_lens, strict=True)
        )
        per_query = row.heads * (row.head_size + row.value_size)
        per_key = row.kv_heads * (row.head_size + (0 if row.mla else row.value_size))
        return 2 * sum(row.q_lens) * per_query + (1 if self.fp8 else 2) * keys * per_key


class Layer(Inputs):
    """The arguments of one call. Where the workload is paged, `k` and `v` are the caches."""

    def __init__(self, case: Case, device: str = "cuda") -> None:
        self.case = case
        super().__init__(case.workload, device)

    @functools.cached_property
    def blocks(self) -> tuple[torch.Tensor, int]:
        return shuffled_table(self.workload, self.device)

    def arrays(self) -> tuple[torch.Tensor, ...]:
        row = self.workload
        q = self.normal(self.q_offsets[-1], row.heads, row.head_size)
        slots = (self.blocks[1], row.block_size) if row.block_size else (self.k_offsets[-1],)

        def cache(size: int) -> torch.Tensor:
            if self.case.layout == "head-major":
                return self.stored(*slots[:-1], row.kv_heads, slots[-1], size).transpose(-3, -2)
            return self.stored(*slots, row.kv_heads, size)

        if row.mla:
            latent = cache(row.head_size)
            return q, latent, latent[..., : row.value_size]
        if self.case.layout == "K/V-interleaved":
            both = cache(row.head_size + row.value_size)
            return q, *both.split([row.head_size, row.value_size], dim=-1)
        return q, cache(row.head_size), cache(row.value_size)

    def stored(self, *shape: int) -> torch.Tensor:
        values = self.normal(*shape)
        return values.div_(FP8_SCALE).to(torch.float8_e4m3fn) if self.case.fp8 else values

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        case, row = self.case, self.workload
        options: dict[str, Any] = {
            "attn_type": row.attn_type,
            "scale": row.scale,
            "cu_seqlens_q": self.cu_seqlens_q,
            "max_seqlen_q": max(row.q_lens),
            "max_seqlen_k": max(row.k_lens),
        }
        if row.block_size is None:
            options["cu_seqlens_k"] = self.cu_seqlens_k
        else:
            options |= {"block_table": self.blocks[0], "seq_lens": self.integers(row.k_lens)}
        if case.fp8:
            options |= {"k_scale": FP8_SCALE, "v_scale": FP8_SCALE}
        if case.top_k is not None:
            options["indices"] = self.indices(case.top_k)
        if case.option is not None:
            options[case.option] = self.value_of(case.option)
        return options

    def value_of(self, option: str) -> Any:
        row = self.workload
        fractions = torch.arange(1, row.heads + 1, device=self.device) / row.heads
        starts = torch.arange(IMAGES, device=self.device) * 4 + 1
        sixteenths = torch.stack([starts, starts + 1], dim=-1)
        return {
            # About as heavy as all the keys together, so that the check would notice its absence.
            "sinks": math.log(max(row.k_lens)) - fractions,
            "softcap": SOFTCAP,
            "alibi_slopes": 2 ** (-8 * fractions),
            "prefix_ranges": (self.integers(row.k_lens)[:, None, None] * sixteenths // 16).int(),
            "batch_invariant": True,
        }[option]

    def indices(self, top_k: int) -> torch.Tensor:
        """For each query, distinct earlier keys in no order, then -1 if there are too few."""
        lists = []
        for q_len, k_len in zip(self.workload.q_lens, self.workload.k_lens, strict=True):
            ranks = torch.rand(q_len, max(k_len, top_k), device=self.device).add_(1)
            best = ranks.tril_(k_len - q_len).topk(top_k)
            lists.append(best.indices.masked_fill(best.values == 0, -1))
        return torch.cat(lists).int()

    def keys_seen(self, sequence: int, query: int) -> torch.Tensor:
        if "indices" in self.options:
            listed = self.options["indices"][self.q_offsets[sequence] + query]
            return listed[listed >= 0]
        end = self.workload.keys_seen(sequence, query).stop
        if "prefix_ranges" in self.options:
            for first, last in self.options["prefix_ranges"][sequence].tolist():
                end = last if first < end <= last else end
        return torch.arange(end, device=self.device)

    def exact(self, sequence: int, query: int) -> torch.Tensor:
        row, options = self.workload, self.options
        keys = self.keys_seen(sequence, query)
        if row.block_size is None:
            slots: tuple[torch.Tensor, ...] = (self.k_offsets[sequence] + keys,)
        else:
            slots = self.blocks[0][sequence, keys // row.block_size], keys % row.block_size
        k, v = (x[slots].double().mul_(options.get("k_scale", 1)) for x in (self.k, self.v))
        scores = self.scores(self.q_offsets[sequence] + query, k)
        if "softcap" in options:
            scores = SOFTCAP * torch.tanh(scores / SOFTCAP)
        if "alibi_slopes" in options:
            position = row.k_lens[sequence] - row.q_lens[sequence] + query
            scores -= options["alibi_slopes"].view(row.kv_heads, -1, 1) * (position - keys).abs()
        total = scores.logsumexp(-1, keepdim=True)
        if "sinks" in options:
            total = torch.logaddexp(total, options["sinks"].double().view_as(total))
        return ((scores - total).exp() @ v.transpose(0, 1)).flatten(0, 1)
