"""Which layers Regard takes. Each function stands in for one of vLLM's, which it is given."""

import os
from collections.abc import Callable
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import regard

from ._backend import RegardBackend
from ._latent import LatentBackend, SparseLatentBackend
from ._latent_prefill import LatentPrefill
from ._report import logger

CUSTOM = AttentionBackendEnum.CUSTOM

# The others wrap libraries that vLLM calls better itself.
OWN_KERNELS = ("cpu", "cuda", "cudnn", "hopper")

# vLLM has kernels for these generations' tensor cores, and Regard has only the older instructions.
GENERATIONS_BEHIND = (10, 11)

# They take the plain token offsets that Regard does.
PLAIN_ENCODER_LAYOUTS = ("FLASH_ATTN", "TRITON_ATTN", "TORCH_SDPA")


def path_of(backend: type) -> str:
    return f"{backend.__module__}.{backend.__name__}"


def decoder(
    stock: Callable[..., str], selected_backend: Any, attn_selector_config: Any, **more: Any
) -> str:
    """Return the path of the backend for a kind of language-model layer."""
    asked = attn_selector_config
    own = (
        RegardBackend
        if not asked.use_mla
        else SparseLatentBackend
        if asked.use_sparse
        else LatentBackend
    )
    name = "latent" if asked.use_mla else AttentionType(asked.attn_type).value
    kind = f"{name} attention (head size {asked.head_size})"
    if selected_backend not in (None, CUSTOM):
        _leave(kind, f"the backend is set to {selected_backend.name}")
        return stock(selected_backend, attn_selector_config=asked, **more)
    reasons = own.validate_configuration(device_capability=None, **asked._asdict())
    reasons = "; ".join(reasons or _against_the_engine(asked))
    if selected_backend is CUSTOM:
        if reasons:
            raise ValueError(
                f"--attention-backend is CUSTOM, but Regard cannot serve {kind}: {reasons}. "
                "Without that flag such a layer goes to vLLM's own backend"
            )
        return path_of(own)
    config = {"head_size": asked.head_size, "dtype": asked.dtype, "block_size": 16}
    if not (why := reasons or _why_slower(config)):
        return path_of(own)
    try:
        path = stock(None, attn_selector_config=asked, **more)
    except ValueError:
        if reasons:
            raise
        return path_of(own)  # Slow is better than nothing.
    _leave(kind, why)
    return path


def latent_prefill(stock: Callable[..., type], mla_selector_config: Any) -> type:
    """Return what attends over a latent layer's expanded keys."""
    sizes = mla_selector_config.mla_dimensions
    size = sizes.qk_nope_head_dim + sizes.qk_rope_head_dim
    engine = get_current_vllm_config_or_none()
    named = engine and engine.attention_config.backend
    # On the CPU only vLLM's own backend expands them.
    if current_platform.is_cpu() or size == 0 or named not in (None, CUSTOM):
        return stock(mla_selector_config)
    config = {"head_size": size, "value_size": sizes.v_head_dim, "dtype": mla_selector_config.dtype}
    if named is None and (why := _why_slower(config)):
        _leave("latent prefill", why)
        return stock(mla_selector_config)
    return LatentPrefill


def encoder_layout(
    stock: Callable[..., Any], head_size: int, dtype: torch.dtype, backend: Any = None
) -> Any:
    """Models lay out their offsets by this name, so it stays vLLM's own even where Regard runs."""
    return stock(head_size, dtype, backend=None if backend is CUSTOM else backend)


def takes_encoder(layer: Any) -> bool:
    """Whether Regard serves this `MMEncoderAttention`."""
    engine = get_current_vllm_config_or_none()
    media = engine and engine.model_config and engine.model_config.multimodal_config
    named = media.mm_encoder_attn_backend if media else None
    why = None
    if named not in (None, CUSTOM):
        why = f"its backend is set to {named.name}"
    elif layer.fp8_enabled:
        why = "it attends in fp8"
    elif layer.attn_backend.name not in PLAIN_ENCODER_LAYOUTS:
        why = f"its offsets are laid out for {layer.attn_backend.name}"
    elif named is None:
        why = _why_slower({"head_size": layer.head_size, "dtype": layer.dtype, "vision": True})
    if why and named is CUSTOM:
        raise ValueError(f"--mm-encoder-attn-backend is CUSTOM, but Regard cannot serve it: {why}")
    if why:
        _leave(f"multimodal encoder attention (head size {layer.head_size})", why)
    return not why


def keep_backend_open(stock: Callable[[Any], None], vllm_config: Any) -> None:
    """Gemma 4 names Triton's backend, to have one for both of its head sizes. So has Regard."""
    attention = vllm_config.attention_config
    was_open = attention.backend is None
    stock(vllm_config)
    if was_open and not vllm_config.model_config.is_diffusion:
        attention.backend = None


def _against_the_engine(asked: Any) -> list[str]:
    """The reasons that vLLM's own validation does not ask about."""
    reasons = []
    if asked.attn_type == "encoder_decoder" and asked.has_sliding_window:
        reasons.append("cross attention has no positions for a window")
    if (engine := get_current_vllm_config_or_none()) is None or engine.model_config is None:
        return reasons
    if engine.model_config.is_diffusion:
        reasons.append("a batch may mix causal requests with others")
    scheduler = engine.scheduler_config
    splits_images = scheduler.enable_chunked_prefill and not scheduler.disable_chunked_mm_input
    if asked.use_mm_prefix and splits_images:
        reasons.append("chunked prefill may split an image; pass --disable-chunked-mm-input")
    return reasons


def _why_slower(fields: dict[str, Any]) -> str | None:
    """Why vLLM's own kernels should be faster on this device. A backend that is forced stands."""
    forcing = "REGARD_VISION_BACKEND" if fields.get("vision") else "REGARD_BACKEND"
    if os.environ.get(forcing):
        return None
    try:
        backend = regard.select(regard.Config(**fields), current_platform.device_type).backend
    except (regard.Unsupported, ValueError) as refusal:
        return str(refusal).partition("\n")[0]
    if backend not in OWN_KERNELS:
        return f"Regard would only pass it on to {backend}"
    card = current_platform.get_device_capability() if current_platform.is_cuda() else None
    if card is not None and card.major in GENERATIONS_BEHIND and backend != "cudnn":
        return f"Regard has no kernels for the tensor cores of SM {card.major}.{card.minor}"
    return None


def _leave(kind: str, why: str) -> None:
    logger.info_once("Regard leaves %s to vLLM: %s.", kind, why)
