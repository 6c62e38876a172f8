"""Latent attention, over the cache itself: all of its keys, or those that an indexer picks."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, MultipleOf

import regard

from ._batch import Batch
from ._builder import batch_of
from ._layer import FP8_DTYPES, is_scaled
from ._report import check_and_report

# Beyond this many queries, expanding a request's keys costs less than attending over latent ones.
MOST_LATENT_QUERIES = 128
TILE_KEYS = 64


@dataclass
class Decoding(MLACommonDecodeMetadata):
    batch: Batch
    rows: Tensor  # 0, 1, 2 and so on, for as long as a graph may read them.

    def joined(self, left: Tensor, right: Tensor) -> Tensor:
        """Concatenate channels. Unlike `torch.cat`, it lets attention set itself up meanwhile."""
        tokens, heads, sizes = len(left), left.shape[1], [left.shape[2], right.shape[2]]
        whole = left.new_empty(tokens, 1, heads, sum(sizes))
        first, second = torch.split(whole, sizes, 3)
        regard.write_kv(left, right, first, second, self.rows[:tokens])
        return whole[:, 0]


@functools.cache
def counting(device: torch.device, count: int) -> Tensor:
    return torch.arange(count, device=device)


def decoding(batch: Batch) -> Decoding:
    rows = counting(batch.seq_lens.device, 1 << batch.tokens.bit_length())
    return Decoding(batch.block_table, batch.seq_lens, None, batch, rows)


class LatentBuilder(MLACommonMetadataBuilder):
    """vLLM sorts short requests to the front, and expands the keys of the rest."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    # The kernels that gather keys for expansion run only on a GPU.
    reorder_batch_threshold = 2**30 if current_platform.is_cpu() else MOST_LATENT_QUERIES

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> Decoding:
        longest = int(query_start_loc_cpu.diff().max())
        places = query_start_loc_device, longest, seq_lens_device, max_seq_len, block_table_tensor
        return decoding(Batch(num_decode_tokens, True, *places))


class SparseLatentBuilder(AttentionMetadataBuilder):
    """Each query has its own keys, so prompts go the way of decoding."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        step = common_attn_metadata
        return MLACommonMetadata(
            num_reqs=step.num_reqs,
            max_query_len=step.max_query_len,
            max_seq_len=step.max_seq_len,
            num_actual_tokens=step.num_actual_tokens,
            query_start_loc=step.query_start_loc,
            slot_mapping=step.slot_mapping,
            num_decodes=step.num_reqs,
            num_decode_tokens=step.num_actual_tokens,
            num_prefills=0,
            decode=decoding(batch_of(step)),
        )


class LatentAttention(MLACommonImpl):
    """vLLM's layer absorbs the projections into the queries, and out of the result."""

    topk_indices_buffer: Tensor | None = None

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.supports_quant_query_input = False
        self.fp8_dtype = FP8_DTYPES.get(self.kv_cache_dtype)
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        dtype = torch.get_default_dtype()
        check_and_report(
            regard.Config(
                head_size=self.head_size,
                value_size=self.kv_lora_rank,
                num_heads=self.num_heads,
                num_kv_heads=1,
                dtype=dtype,
                kv_cache_dtype=self.fp8_dtype or dtype,
                block_size=TILE_KEYS,
                use_mla=self.kv_lora_rank < self.head_size,
                use_sparse=self.is_sparse,
                batch_invariant=self.batch_invariant,
            )
        )

    def do_kv_cache_update(
        self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *more: Any
    ) -> None:
        if kv_cache.is_cuda or kv_cache.numel() == 0:
            super().do_kv_cache_update(kv_c_normed, k_pe, kv_cache, slot_mapping, *more)
            return
        _, scale, *_ = more
        scales: Any = dict.fromkeys(("k_scale", "v_scale"), scale.view(1)) if self.fp8_dtype else {}
        tokens = len(slot_mapping)
        pages = self._pages(kv_cache)
        parts = pages[..., : self.kv_lora_rank], pages[..., self.kv_lora_rank :]
        regard.write_kv(kv_c_normed[:tokens, None], k_pe[:tokens], *parts, slot_mapping, **scales)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        layer: Any,
    ) -> tuple[Tensor, None]:
        batch: Batch = attn_metadata.decode.batch
        query = attn_metadata.decode.joined(*q) if isinstance(q, tuple) else q
        key = self._pages(kv_c_and_k_pe_cache)
        arrays = query, key, key[..., : self.kv_lora_rank]
        own: dict[str, Any] = {"scale": self.scale}
        if self.fp8_dtype is not None:
            own["k_scale"] = own["v_scale"] = layer._k_scale_float
        picks = self.topk_indices_buffer

        def common() -> regard.Options:
            return batch.paged() | {
                "attn_type": "decoder",
                "causal": batch.causal,
                "indices": None if picks is None else picks[: len(query)],
                "batch_invariant": self.batch_invariant,
            }

        kind = query.shape, key.shape, key.dtype, is_scaled(own), id(picks)
        return batch.plan(self, kind, own, arrays, common)(*arrays), None

    def _pages(self, cache: Tensor) -> Tensor:
        """`[blocks, block_size, size]`, given an axis for its one head."""
        return (cache if self.fp8_dtype is None else cache.view(self.fp8_dtype)).unsqueeze(2)


class SparseLatentAttention(LatentAttention):
    """The indexer leaves each query's keys in a buffer, counted from its request's start."""

    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(
        self, topk_indices_buffer: Tensor | None, index_group_builder: Any = None, **arguments: Any
    ) -> None:
        # The group turns indices into slots, which Regard does not need. vLLM binds a shared cache.
        super().__init__(**arguments | {"kv_sharing_target_layer_name": None})
        if topk_indices_buffer is None:
            topk_indices_buffer = self.indexer.topk_indices_buffer
        self.topk_indices_buffer = topk_indices_buffer

    def record_logical_topk_ready(self) -> None:
        """vLLM says that the indices are made. They are read on the same stream."""


class LatentBackend(MLACommonBackend):
    supported_dtypes: ClassVar = [torch.float32, torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[LatentAttention]:
        return LatentAttention

    @staticmethod
    def get_builder_cls() -> type[Any]:
        return LatentBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return max(default_block_size, TILE_KEYS)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class SparseLatentBackend(LatentBackend):
    @staticmethod
    def get_impl_cls() -> type[LatentAttention]:
        return SparseLatentAttention

    @staticmethod
    def get_builder_cls() -> type[Any]:
        return SparseLatentBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(TILE_KEYS)]  # The indexer's.

    @classmethod
    def is_sparse(cls) -> bool:
        return True
