"""Packs a Qwen vision tower's images or windows into one call a layer."""

import sys
from functools import partial
from typing import Any

from torch import Tensor, nn

import regard

from ._layers import NAME, selection_options
from ._run import refuse_dropout, run, untraced

# Matched exactly, because a subclass may compute something else.
_LAYERS = {
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VLVisionAttention",
    "transformers.models.qwen3_vl.modeling_qwen3_vl.Qwen3VLVisionAttention",
    "transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe.Qwen3VLMoeVisionAttention",
}


class _Plans:
    """One forward pass's plans, one for each set of offsets: whole images, and windows."""

    def __init__(self) -> None:
        # Each entry holds its offsets, so that no other tensor can take their id.
        self._entries: dict[int, tuple[Tensor, regard.Plan[Tensor]]] = {}

    @untraced
    def attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
        if id(offsets) in self._entries:
            return run(q, k, v, {}, self._entries[id(offsets)][1])[0]
        longest = int(offsets.diff().max())  # One synchronisation, so that tiles suit the lengths.
        options = selection_options(layer, causal=False) | {
            "scale": layer.scaling,
            "cu_seqlens_q": offsets.to(q.device),
            "max_seqlen_q": longest,
            "max_seqlen_k": longest,
        }
        out, plan = run(q, k, v, options)
        self._entries[id(offsets)] = offsets, plan
        return out


def _share_plans(
    tower: nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tower hands its keywords to every layer, so the plans live for just this pass."""
    return args, keywords | {"regard_plans": _Plans()}


def _packed_forward(
    layer: Any,
    hidden_states: Tensor,
    cu_seqlens: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    max_seqlen: int | None = None,
    regard_plans: _Plans | None = None,
    **keywords: Any,
) -> Any:
    # With `output_attentions`, the layer's own path reaches the error that explains it.
    if layer.config._attn_implementation != NAME or keywords.get("output_attentions"):
        return type(layer).forward(
            layer, hidden_states, cu_seqlens, position_embeddings, max_seqlen, **keywords
        )
    refuse_dropout(layer.attention_dropout if layer.training else 0)
    q, k, v = layer.qkv(hidden_states).unflatten(-1, (3, layer.num_heads, -1)).unbind(1)
    rotate = sys.modules[type(layer).__module__].apply_rotary_pos_emb_vision
    q, k = rotate(q, k, *position_embeddings)
    out = (regard_plans or _Plans()).attend(layer, q, k, v, cu_seqlens)
    return layer.proj(out.flatten(1))


def _is_packable(layer: object) -> bool:
    return f"{type(layer).__module__}.{type(layer).__name__}" in _LAYERS


def pack_towers(model: nn.Module) -> None:
    """Packs each known tower in the model. A second call changes nothing."""
    for module in model.modules():
        if _is_packable(module):
            # accelerate's device hooks wrap `forward`, and call it under this name.
            name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
            setattr(module, name, partial(_packed_forward, module))
        blocks = getattr(module, "blocks", None)
        if (
            isinstance(blocks, nn.ModuleList)
            and any(_is_packable(getattr(block, "attn", None)) for block in blocks)
            and _share_plans not in module._forward_pre_hooks.values()
        ):
            module.register_forward_pre_hook(_share_plans, with_kwargs=True)
