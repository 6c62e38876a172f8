"""The known model types that are made of nested configs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Part:
    """One nested config.

    Attributes:
        model_type: Its type. Empty: it must name its own.
        swappable: A `model_type` in the nested config wins. Otherwise that one is not read: older
            files repeat the whole model's there.
        absent: What stands for it when it is missing or null. None: the model then lacks the part.
        flat: Older files keep its keys at the top level.
        image_tokens_see_each_other: Its causal layers need `prefix_ranges`.
        unread: Keys that mean something else here than in the part alone.
    """

    model_type: str
    swappable: bool = False
    absent: Mapping[str, Any] | None = field(default_factory=dict)
    flat: bool = False
    image_tokens_see_each_other: bool = False
    unread: tuple[str, ...] = ()


def _sizes(layers: int, width: int, heads: int, **more: Any) -> dict[str, Any]:
    return {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads, **more}


def _pair(text: Part, vision: Part) -> dict[str, Part]:
    return {"vision_config": vision, "text_config": text}


def _named(name: str, suffix: str = "", flat: bool = False) -> dict[str, Part]:
    return _pair(Part(f"{name}_text{suffix}", flat=flat), Part(f"{name}_vision{suffix}"))


_LLAVA = _pair(
    Part("llama", swappable=True),
    Part("clip_vision_model", swappable=True, absent=_sizes(24, 1024, 16)),
)

COMPOSITES = {
    "clip": _named("clip", "_model"),
    "gemma3": _pair(
        Part("gemma3_text", image_tokens_see_each_other=True), Part("siglip_vision_model")
    ),
    "gemma4": _pair(Part("gemma4_text"), Part("gemma4_vision", absent=None)),
    "llama4": _pair(Part("llama4_text"), Part("llama4_vision_model")),
    "llava": _LLAVA,
    "llava_next": _LLAVA,
    "llava_onevision": _pair(
        Part("qwen2", swappable=True),
        Part("siglip_vision_model", swappable=True, absent=_sizes(26, 1152, 16)),
    ),
    "mistral3": _pair(
        Part(
            "mistral",
            swappable=True,
            absent=_sizes(40, 5120, 32, head_dim=128, sliding_window=None),
        ),
        Part("pixtral", swappable=True),
    ),
    "mllama": _named("mllama", "_model"),
    "paligemma": _pair(
        Part(
            "gemma",
            swappable=True,
            absent=_sizes(18, 2048, 8, num_key_value_heads=1),
            image_tokens_see_each_other=True,
            unread=("use_bidirectional_attention",),
        ),
        Part("siglip_vision_model", swappable=True, absent=_sizes(27, 1152, 16)),
    ),
    "qwen2_5_vl": _named("qwen2_5_vl", flat=True),
    "qwen2_vl": _named("qwen2_vl", flat=True),
    "qwen3_5": _named("qwen3_5"),
    "qwen3_5_moe": _named("qwen3_5_moe"),
    "qwen3_vl": _named("qwen3_vl"),
    "qwen3_vl_moe": _named("qwen3_vl_moe"),
    "siglip": _named("siglip", "_model"),
    "siglip2": _named("siglip2", "_model"),
    **{
        f"{prefix}encoder-decoder": dict.fromkeys(("encoder", "decoder"), Part("", swappable=True))
        for prefix in ("", "speech-", "vision-")
    },
}
