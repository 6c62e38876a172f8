"""One decoder, encoder-only or cross attention layer."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import regard

from ._batch import Batch
from ._report import check_and_report

# vLLM holds an fp8 cache as bytes.
FP8_DTYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def cache_scale(layer: Any, side: str) -> Tensor | float:
    """A checkpoint's scale for "k" or "v": one for each head, or one number."""
    for_heads: Tensor = getattr(layer, f"_{side}_scale")
    return for_heads if for_heads.numel() > 1 else float(getattr(layer, f"_{side}_scale_float"))


def is_scaled(own: dict[str, Any]) -> bool:
    scales = own.get("k_scale", 1.0), own.get("v_scale", 1.0)
    return any(isinstance(scale, Tensor) or scale != 1 for scale in scales)


class RegardAttention(AttentionImpl):
    """vLLM makes one for each layer, with these arguments in this order."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,  # vLLM binds that cache, and skips the write.
        sinks: Tensor | None = None,
        **unknown: Any,
    ) -> None:
        if asked := {name: value for name, value in unknown.items() if value is not None}:
            raise ValueError(f"Regard cannot honour these attention arguments: {asked}")
        self.attn_type = AttentionType(attn_type).value
        if self.attn_type == "encoder_decoder" and (sliding_window or alibi_slopes is not None):
            raise ValueError(
                "Regard has no positions for a window or ALiBi in cross attention, but "
                f"sliding_window is {sliding_window} and alibi_slopes is {alibi_slopes}"
            )
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        self.sinks = sinks  # A parameter, whose values are loaded later.
        self.softcap = logits_soft_cap or None
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.has_cache = self.attn_type in ("decoder", "encoder_decoder")
        self.fp8_dtype = FP8_DTYPES.get(kv_cache_dtype) if self.has_cache else None
        # vLLM's window counts the query itself. In a causal layer its right half hides nothing.
        self.window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        )

        dtype = torch.get_default_dtype()  # The model's, while vLLM builds it.
        check_and_report(
            regard.Config(
                head_size=head_size,
                num_heads=num_heads,
                num_kv_heads=num_kv_heads,
                dtype=dtype,
                kv_cache_dtype=self.fp8_dtype or dtype,
                attn_type=self.attn_type,
                has_sink=sinks is not None,
                has_window=self.window is not None,
                has_softcap=self.softcap is not None,
                has_alibi=alibi_slopes is not None,
                has_kv_scale=self.fp8_dtype is not None,
                batch_invariant=self.batch_invariant,
            )
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.has_cache:
            tokens = len(slot_mapping)  # Later rows are padding.
            k_cache, v_cache = self._split(kv_cache)
            regard.write_kv(
                key[:tokens], value[:tokens], k_cache, v_cache, slot_mapping, **self._scales(layer)
            )

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("Regard does not quantise its output, but vLLM gave an output scale")
        batch = attn_metadata
        if batch is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()

        query, out = query[: batch.tokens], output[: batch.tokens]
        if self.has_cache:
            key, value = self._split(kv_cache)
        else:
            key, value = key[: batch.tokens], value[: batch.tokens]
        if self.alibi_slopes is not None and self.alibi_slopes.device != query.device:
            self.alibi_slopes = self.alibi_slopes.to(query.device)

        own = {
            "scale": self.scale,
            "softcap": self.softcap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
            **self._scales(layer),
        }
        images = batch.mm_prefix_range if getattr(layer, "use_mm_prefix", True) else None
        clamps = bool(images and self.window and layer.mm_prefix_clamp_sliding_window)
        kind = (
            (query.shape, key.shape, value.shape, key.dtype, self.attn_type, self.window),
            (images is None, clamps, is_scaled(own), *(each is None for each in own.values())),
        )

        def common() -> regard.Options:
            options: regard.Options = {
                "attn_type": self.attn_type,
                "causal": batch.causal and self.attn_type == "decoder",
                "window": self.window,
                "batch_invariant": self.batch_invariant,
            }
            if not self.has_cache:
                bound = batch.max_seqlen_q
                return options | {
                    "cu_seqlens_q": batch.cu_seqlens_q,
                    "max_seqlen_q": bound,
                    "max_seqlen_k": bound,
                }
            if images is not None:
                options["prefix_ranges"] = images.from_queries if clamps else images.whole
            return options | batch.paged()

        batch.plan(self, kind, own, (query, key, value), common)(query, key, value, out=out)
        if clamps:
            self._redo_long_images(batch, (query, key, value), out, own)
        return output

    def _redo_long_images(
        self, batch: Batch, arrays: tuple[Tensor, Tensor, Tensor], out: Tensor, own: dict[str, Any]
    ) -> None:
        """An image's token sees on to the image's end, and back only as far as its window."""
        assert batch.mm_prefix_range is not None
        assert self.window is not None
        query, key, value = arrays
        for image in batch.mm_prefix_range.listed:
            if image.rows.stop - image.rows.start > self.window[0] + 1:
                regard.attention(
                    query[None, image.rows],
                    key,
                    value,
                    out=out[None, image.rows],
                    block_table=batch.block_table[None, image.request],
                    seq_lens=batch.seq_lens.new_full((1,), image.end),
                    max_seqlen_k=image.end,
                    attn_type="decoder",
                    causal=False,
                    window=(self.window[0], -1),
                    batch_invariant=self.batch_invariant,
                    **own,
                )

    def _split(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """View `[blocks, kv_heads, block_size, key then value]` as Regard's two paged arrays."""
        pages = kv_cache if self.fp8_dtype is None else kv_cache.view(self.fp8_dtype)
        pages = pages.transpose(1, 2)
        return pages[..., : self.head_size], pages[..., self.head_size :]

    def _scales(self, layer: Any) -> dict[str, Any]:
        if self.fp8_dtype is None:
            return {}
        return {"k_scale": cache_scale(layer, "k"), "v_scale": cache_scale(layer, "v")}
