"""A latent layer's prompts, over keys and values that vLLM has expanded."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import regard


class LatentPrefill(MLAPrefillBackend):
    """vLLM calls it on the new tokens and on each chunk of cached ones, and joins the results."""

    supported_dtypes: ClassVar = [torch.float32, torch.float16, torch.bfloat16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if output_scale is not None:
            raise ValueError("Regard does not quantise its output, but vLLM gave an output scale")
        step = self._prefill_metadata
        options = self._options(step, step.max_query_len, out) | {"causal": True}
        if return_softmax_lse:
            return _with_lse(q, k, v, options)
        return regard.attention(q, k, v, **options)

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        options = self._options(chunk, chunk.max_seq_len, out)
        return _with_lse(q, k, v, options | {"cu_seqlens_k": chunk.cu_seq_lens, "causal": False})

    def _options(self, queries: Any, most_keys: int, out: Tensor | None) -> regard.Options:
        return {
            "attn_type": "decoder",
            "cu_seqlens_q": queries.query_start_loc,
            "max_seqlen_q": queries.max_query_len,
            "max_seqlen_k": most_keys,
            "scale": self.scale,
            "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT),
            "out": out,
        }


def _with_lse(q: Tensor, k: Tensor, v: Tensor, options: regard.Options) -> tuple[Tensor, Tensor]:
    """vLLM wants the log-sum-exp as `[heads, tokens]`."""
    out, lse = regard.attention(q, k, v, return_lse=True, **options)
    return out, lse.T.contiguous()
