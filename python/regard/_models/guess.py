"""Reads a model type that is not known from its keys alone, and says on what evidence."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from regard._models import decoders, encoders, layouts
from regard._models.decoders import Decoder
from regard._models.families import Rule
from regard._models.layers import Layer
from regard._models.section import Section, shown, spellings

_GENERATES = ("CausalLM", "LMHeadModel")
_ENCODES = ("MaskedLM", "ForCTC")
_HEAD_COUNTS = frozenset(
    spellings("num_attention_heads", "encoder_attention_heads", "decoder_attention_heads")
)
_SHAPES_ATTENTION = re.compile(
    "alibi|attention_(chunk|layer)|attn_(config|layer|logit)|bidirectional|cross_att|hybrid|kv_head"
    "|layer_(type|pattern)|local_(att|layer)|relative_|rel_pos|single_layers|sinks?(_|$)|sparse_att"
    "|sparse_config|swa_|v_head|window"
)
_MAY_SHAPE_IT = re.compile("att(entio)?n_type|linear_|mamba|ssm")
_LEAVES_IT = re.compile(
    "^(mlp|moe|ffn)_|hidden_size$|max_relative|_max_distance|^(n|context)_window"
)
_LAYS_OUT = re.compile("_pattern$|max_window_layers|attn_layer|^sliding_window$")
_ADVICE = "describe a layer with --head-size and other fields, in place of the model"


def has_heads(values: Mapping[str, Any]) -> bool:
    """Whether a JSON object describes attention layers itself."""
    return not _HEAD_COUNTS.isdisjoint(values)


def unknown(section: Section, model_type: str) -> str:
    """Say that the section's type is not known."""
    key = section.place("model_type")
    return f"{key} {shown(model_type)} is not known" if model_type else f"there is no {key}"


def read_stack(section: Section, model_type: str) -> list[Layer]:
    """Return the layers that the section most likely has."""
    subject = unknown(section, model_type)
    if not has_heads(section.values):
        raise ValueError(f"{section.file}: {subject}, and no key counts attention heads; {_ADVICE}")
    choice = _choose(section)
    if choice is None:
        raise ValueError(f"{section.file}: {subject}, and no key tells its attention; {_ADVICE}")
    rule, reading = choice
    section = replace(section, defaults={"use_sliding_window": True}, used=set())
    layers = rule(section)
    unread = {key: x for key, x in section.values.items() if x and key not in section.used}
    shaping = [key for key in unread if _SHAPES_ATTENTION.search(key)]
    if ignored := [key for key in shaping if not _agrees(key, section, layers)]:
        keys = ", ".join(map(section.place, ignored[:20]))
        raise ValueError(
            f"{section.file}: {subject}, and these keys shape its attention but are not "
            f"understood: {keys}; {_ADVICE}"
        )
    section.note(f"{subject}; it is read as {reading}")
    if doubtful := [key for key in unread if key in shaping or _MAY_SHAPE_IT.search(key)]:
        keys = ", ".join(map(section.place, doubtful[:20]))
        section.note(f"not read, though they may change the attention: {keys}")
    return layers


def _agrees(key: str, section: Section, layers: list[Layer]) -> bool:
    """Whether the guess can stand though this key was not read."""
    value = section.values[key]
    if _LEAVES_IT.search(key) or (_LAYS_OUT.search(key) and section.has("layer_types")):
        return True
    if "relative_" in key:
        return any(layer.config.has_mask for layer in layers)
    if all(layer.config.vision for layer in layers):  # Its windows are short sequences.
        return "window" in key or key == "layer_types"
    if isinstance(value, list):  # One entry for each layer, and all alike.
        return "window" not in key and all(entry in (0, layouts.FULL) for entry in value)
    if "window" in key:
        unused = section.values.get("use_sliding_window") is False
        return unused or any(x.window and x.window[0] + 1 == value for x in layers)
    field = "num_kv_heads" if "kv_head" in key else "value_size" if "v_head" in key else None
    return field is not None and all(getattr(x.config, field) == value for x in layers)


def _choose(section: Section) -> tuple[Rule, str] | None:
    key = section.path[-1] if section.path else ""
    if section.has("decoder_attention_heads") and section.has("encoder_attention_heads"):
        return encoders.bart, "an encoder-decoder, since it has heads for each half"
    if section.has("encoder_attention_heads"):
        return encoders.bart_encoder, "an encoder, since it has encoder heads only"
    if section.has("relative_attention_num_buckets") and section.has("d_kv"):
        return encoders.t5, "an encoder-decoder like T5, since it has d_kv and relative positions"
    if re.search("vision|visual|image", key):
        return encoders.vision, "a vision tower, by its name"
    if re.search("audio|speech|encoder", key):
        return encoders.encoder, "an encoder, by its name"
    if section.has("patch_size") and not section.has("vocab_size"):
        return encoders.vision, "a vision tower, since it has a patch_size and no vocabulary"

    decoder = Decoder(_layout, decoders.multi_query)
    for name in section.names("architectures"):
        if name.endswith(_GENERATES):
            return decoder, f"a decoder, by its architecture, {shown(name)}"
        if name.endswith(_ENCODES):
            return encoders.encoder_only, f"an encoder, by its architecture, {shown(name)}"
    if section.has("type_vocab_size"):
        return encoders.encoder_only, "an encoder, since it has token types, as BERT does"
    if section.has("num_key_value_heads"):
        return decoder, "a decoder, since it counts its key heads"
    return None


def _layout(section: Section) -> list[str]:
    if section.has("sliding_window_pattern"):
        return layouts.full_every("sliding_window_pattern")(section)
    if section.has("max_window_layers"):
        return layouts.qwen(section)
    return layouts.every(layouts.SLIDING)(section)
