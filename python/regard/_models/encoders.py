"""The rules for encoders, vision towers and encoder-decoders."""

from dataclasses import replace
from typing import Any

from regard._models import layouts
from regard._models.decoders import Decoder, cross, require_causal
from regard._models.layers import Layer, head_fields, make_layer, windows_detail
from regard._models.section import Section

_VISION = {"attn_type": "encoder", "vision": True}


def _stack(section: Section, kind: str, **fields: Any) -> list[Layer]:
    return [make_layer(section, kind, section.layer_count(), {**head_fields(section), **fields})]


def encoder_only(section: Section) -> list[Layer]:
    """BERT and its kin. A learnt bias on relative positions is an additive mask."""
    if section.flag("is_decoder"):
        return Decoder()(section)
    positions = section.text("position_embedding_type")
    biased = section.flag("relative_attention") or positions.startswith("relative_key")
    fields = {"has_mask": biased, "has_alibi": positions == "alibi"}
    return _stack(section, "encoder_only", attn_type="encoder_only", **fields)


def modernbert(section: Section) -> list[Layer]:
    """Local layers see half of `local_attention` on each side."""
    types = layouts.layer_types(section, layouts.modernbert)
    if set(types) - {layouts.FULL, layouts.SLIDING}:
        raise section.error("layer_types", f"each must be {layouts.FULL} or {layouts.SLIDING}")
    fields = {**head_fields(section), "attn_type": "encoder_only"}
    half = section.optional_size("sliding_window") or section.size("local_attention") // 2
    local = types.count(layouts.SLIDING)
    return [
        make_layer(section, "encoder_only", len(types) - local, fields),
        make_layer(section, "encoder_only_sliding", local, fields, (half, half)),
    ]


def encoder(section: Section) -> list[Layer]:
    """An encoder that feeds another part, such as an audio tower."""
    return _stack(section, "encoder", attn_type="encoder")


def causal_encoder(section: Section) -> list[Layer]:
    """CLIP's text tower, which is causal but generates nothing, and so has no cache."""
    require_causal(section)
    return [replace(layer, cached=False) for layer in _stack(section, "full")]


def vision(section: Section) -> list[Layer]:
    """A tower in which each patch sees its whole image."""
    return _stack(section, "vision", **_VISION)


def qwen2_vision(section: Section) -> list[Layer]:
    """Here `hidden_size` is the language model's width, and `embed_dim` the tower's."""
    fields = {**head_fields(section, width_key="embed_dim"), **_VISION}
    return [make_layer(section, "vision", section.layer_count(), fields)]


def windowed_vision(section: Section) -> list[Layer]:
    """Qwen2.5-VL's windows do not overlap, so they are short sequences, not a `window`."""
    (whole,) = vision(section)
    count = len(set(section.integers("fullatt_block_indexes")) & set(range(whole.count)))
    merge = section.size("spatial_merge_size")
    side = section.size("window_size") // merge // section.size("patch_size") * merge
    detail = windows_detail(side * side)
    windows = replace(whole, kind="vision_windows", detail=detail, piece=side * side)
    return [replace(windows, count=whole.count - count), replace(whole, count=count)]


def mllama_vision(section: Section) -> list[Layer]:
    """Two stacks of one shape, with a mask over the padding of an image's tiles."""
    (local,) = _stack(section, "vision", **_VISION, has_mask=True)
    return [replace(local, count=local.count + section.layer_count("num_global_layers"))]


def _in_part(part: str, layers: list[Layer]) -> list[Layer]:
    return [replace(layer, part=layer.part or part) for layer in layers]


def _is_saved_as(section: Section, *endings: str) -> bool:
    return any(name.endswith(endings) for name in section.names("architectures"))


def bart_encoder(section: Section) -> list[Layer]:
    """The encoder of BART, Whisper and their kin."""
    fields = {**head_fields(section, "encoder_attention_heads"), "attn_type": "encoder"}
    return [make_layer(section, "encoder", section.layer_count("encoder_layers"), fields)]


def bart_decoder(section: Section) -> list[Layer]:
    """Their decoder, each of whose layers attends twice."""
    require_causal(section)
    fields = head_fields(section, "decoder_attention_heads")
    count = section.layer_count("decoder_layers")
    layers = [make_layer(section, "full", count, fields), cross(section, count, fields)]
    return _in_part("decoder", layers)


def bart(section: Section) -> list[Layer]:
    """Both halves, unless the config is of one alone."""
    if section.flag("is_decoder") and not section.flag("is_encoder_decoder"):
        return bart_decoder(section)
    layers = _in_part("encoder", bart_encoder(section))
    return (
        layers
        if _is_saved_as(section, "ForAudioClassification")
        else layers + bart_decoder(section)
    )


def t5(section: Section) -> list[Layer]:
    """Self-attention adds a learnt bias on relative positions, as a mask."""
    layers = _in_part("encoder", _stack(section, "encoder", attn_type="encoder", has_mask=True))
    if _is_saved_as(section, "EncoderModel", "ForTokenClassification"):
        return layers
    require_causal(section)
    fields = head_fields(section)
    key = "num_decoder_layers" if section.has("num_decoder_layers") else "num_hidden_layers"
    count = section.layer_count(key)
    own = make_layer(section, "full", count, {**fields, "has_mask": True})
    return layers + _in_part("decoder", [own, cross(section, count, fields)])
