"""Packs a Qwen vision tower's images or windows into one call a layer."""

from typing import Any

import torch
from torch import Tensor, nn

import regard

from ._layers import NAME, selection_options
from ._operator import run_traced
from ._run import Plans, refuse_dropout, run

# Matched exactly, because a subclass may compute something else.
_LAYERS = {
    "transformers.models.qwen2_5_vl.modeling_qwen2_5_vl.Qwen2_5_VLVisionAttention",
    "transformers.models.qwen3_vl.modeling_qwen3_vl.Qwen3VLVisionAttention",
    "transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe.Qwen3VLMoeVisionAttention",
}


class _Pass:
    """What one forward pass's layers share: a plan for whole images, and one for windows."""

    def __init__(self) -> None:
        self.plans = Plans()
        # Each entry holds the original, so that no other tensor can take its id.
        self._offsets: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def offsets_on(self, device: torch.device, offsets: Tensor) -> Tensor:
        """Layers may lie on different devices."""
        key = id(offsets), device
        if key not in self._offsets:
            self._offsets[key] = offsets, offsets.to(device, non_blocking=device.type == "cuda")
        return self._offsets[key][1]


def _attend(
    layer: Any,
    qkv: Tensor,
    tables: tuple[Tensor, Tensor],
    offsets: Tensor,
    longest: int | None,
    shared: _Pass | None,
) -> Tensor:
    """`qkv` is `[tokens, 3, heads, size]`, and each table holds every angle twice."""
    q, k, v = qkv.unbind(1)
    pairs = q.shape[-1] // 2
    q, k = regard.rotary(q, k, tables[0][:, :pairs], tables[1][:, :pairs])

    options = selection_options(layer, causal=False)
    options |= {"scale": layer.scaling, "max_seqlen_q": longest, "max_seqlen_k": longest}
    if torch.compiler.is_compiling():
        return run_traced(q, k, v, options | {"cu_seqlens_q": offsets.to(q.device)})
    shared = shared or _Pass()
    options["cu_seqlens_q"] = shared.offsets_on(q.device, offsets)
    return run(q, k, v, options, shared.plans)


def _length_bounds(tower: Any, grid: Tensor | None, keywords: dict[str, Any]) -> dict[str, int]:
    """The tower's keywords for its longest frame and window, so that tiles suit the lengths.

    Offsets that the caller made need not follow the grid, and get no bound from it.
    """
    bounds = {}
    if grid is not None and all(keywords.get(x) is None for x in ("cu_seqlens", "max_seqlen")):
        # The tower is about to read the grid on the host too, and nothing is queued yet.
        bounds["max_seqlen"] = max((h * w for _, h, w in grid.tolist()), default=0)
    if hasattr(tower, "window_size") and all(
        keywords.get(x) is None for x in ("cu_window_seqlens", "max_window_seqlen")
    ):
        merge = tower.spatial_merge_size
        bounds["max_window_seqlen"] = (tower.window_size // merge // tower.patch_size * merge) ** 2
    return bounds


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _begin_pass(
    tower: Any, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tower hands its keywords to every layer, so the plans live for just this pass."""
    if tower.config._attn_implementation != NAME:
        return args, keywords
    grid = args[1] if len(args) > 1 else keywords.get("grid_thw")
    return args, keywords | _length_bounds(tower, grid, keywords) | {"regard_plans": _Pass()}


class _Packed:
    """A layer's stand-in. With a `partial` for `forward`, each block would be compiled anew."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def forward(
        self,
        hidden_states: Tensor,
        cu_seqlens: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        max_seqlen: int | None = None,
        regard_plans: _Pass | None = None,
        **keywords: Any,
    ) -> Any:
        """Takes the place of the layer's own."""
        layer = self.layer
        # With `output_attentions`, the layer's own path reaches the error that explains it.
        if layer.config._attn_implementation != NAME or keywords.get("output_attentions"):
            return type(layer).forward(
                layer, hidden_states, cu_seqlens, position_embeddings, max_seqlen, **keywords
            )
        refuse_dropout(layer.attention_dropout if layer.training else 0)
        qkv = layer.qkv(hidden_states).unflatten(-1, (3, layer.num_heads, -1))
        out = _attend(layer, qkv, position_embeddings, cu_seqlens, max_seqlen, regard_plans)
        return layer.proj(out.flatten(1))


def _is_packable(layer: object) -> bool:
    return f"{type(layer).__module__}.{type(layer).__name__}" in _LAYERS


def pack_towers(model: nn.Module) -> None:
    """Packs each known tower in the model. A second call changes nothing."""
    for module in model.modules():
        if _is_packable(module):
            # accelerate's device hooks wrap `forward`, and call it under this name.
            name = "_old_forward" if hasattr(module, "_old_forward") else "forward"
            setattr(module, name, _Packed(module).forward)
        blocks = getattr(module, "blocks", None)
        if (
            isinstance(blocks, nn.ModuleList)
            and any(_is_packable(getattr(block, "attn", None)) for block in blocks)
            and _begin_pass not in module._forward_pre_hooks.values()
        ):
            module.register_forward_pre_hook(_begin_pass, with_kwargs=True)
