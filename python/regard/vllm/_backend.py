"""What Regard tells vLLM that it can do, and the refusal of all else."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from ._batch import BatchBuilder
from ._layer import FP8_DTYPES, RegardAttention

PATH = f"{__name__}.RegardBackend"


class RegardBackend(AttentionBackend):
    """The base class denies each feature that is not granted here."""

    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar = [torch.float32, torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_DTYPES]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[RegardAttention]:
        return RegardAttention

    @staticmethod
    def get_builder_cls() -> type[BatchBuilder]:
        return BatchBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (
            AttentionType.DECODER,
            AttentionType.ENCODER,
            AttentionType.ENCODER_ONLY,
            AttentionType.ENCODER_DECODER,
        )

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_kv_connector(cls) -> bool:
        # A peer may pack its blocks in another way, as vLLM's own CPU backend does.
        return False


def choose(selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None) -> str:
    """Stand in for `Platform.get_attn_backend_cls`: return Regard's backend, or raise."""
    if selected_backend not in (None, AttentionBackendEnum.CUSTOM):
        raise ValueError(
            f"REGARD_VLLM=1 asks for Regard, but the attention backend is set to "
            f"{selected_backend.name}; unset REGARD_VLLM, or pass --attention-backend CUSTOM"
        )
    reasons = RegardBackend.validate_configuration(
        device_capability=None, **attn_selector_config._asdict()
    )
    if reasons:
        raise ValueError(
            f"Regard cannot serve this model in vLLM: {'; '.join(reasons)}. vLLM asked for "
            f"{attn_selector_config}. Unset REGARD_VLLM to use vLLM's own attention"
        )
    return PATH
