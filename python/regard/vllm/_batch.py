"""One engine step's sequences, in the form that Regard takes them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionMetadataBuilder


@dataclass
class Batch:
    """vLLM's attention metadata, which all the layers of a group share."""

    tokens: int
    causal: bool
    cu_seqlens_q: Tensor
    max_seqlen_q: int
    seq_lens: Tensor
    max_seqlen_k: int
    block_table: Tensor
    prefix_ranges: Tensor | None
    slot_mapping: Tensor  # vLLM's cross attention replaces and reads it, by this name.


class BatchBuilder(AttentionMetadataBuilder):
    """Makes a `Batch` for each step."""

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if vllm_config.model_config.is_mm_prefix_lm:
            _check_images(vllm_config, layer_names)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Batch:
        step = common_attn_metadata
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
            prefix_ranges=_prefix_ranges(step.mm_req_doc_ranges, step.seq_lens),
            slot_mapping=step.slot_mapping,
        )


def _check_images(vllm_config: Any, layer_names: list[str]) -> None:
    """Refuse a model whose image tokens would not see what they should of each other."""
    scheduler = vllm_config.scheduler_config
    if scheduler.enable_chunked_prefill and not scheduler.disable_chunked_mm_input:
        raise ValueError(
            "This model's image tokens all see each other, which Regard cannot honour if chunked "
            "prefill splits an image; pass --disable-chunked-mm-input"
        )
    layers = vllm_config.compilation_config.static_forward_context
    for name in layer_names:
        if layers[name].mm_prefix_clamp_sliding_window:
            raise ValueError(
                f"{name} sets mm_prefix_clamp_sliding_window, but in Regard the window does not "
                "apply within an image; pass --language-model-only, or unset REGARD_VLLM"
            )


def _prefix_ranges(
    images: dict[int, list[tuple[int, int]]] | None, seq_lens: Tensor
) -> Tensor | None:
    """Turn each request's ranges, which include both ends, into `[batch, n, 2]` half-open ones."""
    if not images or not any(images.values()):
        return None
    most = max(map(len, images.values()))
    rows = [[(0, 0)] * most for _ in range(len(seq_lens))]
    for request, ranges in images.items():
        rows[request][: len(ranges)] = [(first, last + 1) for first, last in ranges]
    return seq_lens.new_tensor(rows)
