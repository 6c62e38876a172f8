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
_CHANGES_ATTENTION = re.compile(
    "alibi|attention_(chunk|type|layer)|attn_(config|layer|logit|type)|bidirectional|cross_att"
    "|hybrid|kv_head|layer_type|linear_|local_att|mamba|relative_|rel_pos|sink|sparse_att"
    "|sparse_config|ssm|swa_|v_head|window"
)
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
    section.note(f"{subject}; it is read as {reading}")
    unread = [
        key
        for key, value in section.values.items()
        if value and key not in section.used and _CHANGES_ATTENTION.search(key)
    ]
    if unread:
        keys = ", ".join(map(section.place, unread[:20]))
        section.note(f"not read, though they may change the attention: {keys}")
    return layers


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
