"""From vLLM's description of a step to a `Batch`."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from ._batch import Batch
from ._images import ImageBuffer, Images


def batch_of(step: Any, images: Images | None = None) -> Batch:
    if isinstance(step.causal, Tensor):
        raise ValueError(
            "Regard takes one value of causal for a batch, but vLLM gave one for each request"
        )
    return Batch(
        tokens=step.num_actual_tokens,
        causal=step.causal,
        cu_seqlens_q=step.query_start_loc,
        max_seqlen_q=step.max_query_len,
        seq_lens=step.seq_lens,
        max_seqlen_k=step.max_seq_len,
        block_table=step.block_table_tensor,
        mm_prefix_range=images,
        slot_mapping=step.slot_mapping,
    )


class BatchBuilder(AttentionMetadataBuilder):
    """It launches nothing but a copy of image ranges: the layers plan and prepare."""

    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._images = None
        if vllm_config.model_config.is_mm_prefix_lm:
            captured = vllm_config.compilation_config.max_cudagraph_capture_size or 0
            requests = max(vllm_config.scheduler_config.max_num_seqs, captured)
            self._images = ImageBuffer(requests, 1 + vllm_config.num_speculative_tokens, device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> Any:
        # A prompt may hold any number of images, and a graph only the number that it was made for.
        has_images = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_BATCH if has_images else AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        step = common_attn_metadata
        return batch_of(step, self._images.fill(step) if self._images else None)

    def update_draft_decode_metadata(self, metadata: Batch) -> None:
        metadata.forget_plans()
        # The lengths now pass the bound that was given.
        metadata.max_seqlen_k = self.vllm_config.model_config.max_model_len
