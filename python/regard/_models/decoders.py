"""The rule for decoders."""

from collections import ChainMap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from regard._models import layouts
from regard._models.layers import Layer, State, chunk_detail, head_fields, latent_layers, make_layer
from regard._models.layouts import CHUNKED, CROSS, FULL, SLIDING, Layout
from regard._models.section import Section

Traits = Callable[[Section, str], dict[str, Any]]


def always(**fields: Any) -> Traits:
    """Every layer has these fields."""
    return lambda section, layer_type: fields


def multi_query(section: Section, layer_type: str) -> dict[str, Any]:
    """`multi_query` means one key head, except in Falcon's later architecture."""
    shared = section.flag("multi_query") and not section.flag("new_decoder_architecture")
    return {"has_alibi": section.flag("alibi"), **({"num_kv_heads": 1} if shared else {})}


def gemma4(section: Section, layer_type: str) -> dict[str, Any]:
    """Image tokens see each other in sliding layers, and full layers have their own heads."""
    if layer_type == SLIDING:
        return {"use_mm_prefix": section.get("use_bidirectional_attention") == "vision"}
    if "per_layer_config" in section.values:
        return {}
    heads = section.optional_size("num_global_key_value_heads")
    grouped = {"num_kv_heads": heads} if heads and section.flag("attention_k_eq_v") else {}
    return {"head_size": section.size("global_head_dim"), **grouped}


_ALL_FULL = layouts.every(FULL)
_NO_TRAITS = always()


@dataclass(frozen=True)
class Decoder:
    """Reads a stack of causal layers.

    Attributes:
        layout: The layers' types, when the config does not list them.
        traits: The family's own `Config` fields for a type of layer.
        state: What one of a hybrid family's recurrent layers keeps.
    """

    layout: Layout = _ALL_FULL
    traits: Traits = _NO_TRAITS
    state: Callable[[Section], State] | None = None

    def __call__(self, section: Section) -> list[Layer]:
        """Return the layers that attend."""
        types = layouts.layer_types(section, self.layout)
        layers = [
            replace(layer, count=count)
            for own, layer_type, count in _groups(section, types)
            if layer_type not in (layouts.RECURRENT, layouts.FEED_FORWARD)
            for layer in self._read_layer(own, layer_type)
        ]
        if section.flag("add_cross_attention"):
            layers.append(cross(section, len(types), head_fields(section)))
        if not {layouts.RECURRENT, layouts.FULL_AND_RECURRENT} & set(types):
            return layers
        if self.state is None:
            section.note("its recurrent layers may force a block size: give --block-size")
            return layers
        state = self.state(section)
        return [replace(layer, state=state) for layer in layers]

    def _read_layer(self, section: Section, layer_type: str) -> list[Layer]:
        causal = _bidirectional_key(section) is None
        fields: dict[str, Any] = {"attn_type": "decoder" if causal else "encoder_only"}
        if section.optional_size("kv_lora_rank"):
            return _latent(section, fields)
        fields |= head_fields(section)
        fields |= {"has_softcap": _has_softcap(section), **self.traits(section, layer_type)}
        if layer_type == CROSS:  # Each token sees the images that came before it.
            return [cross(section, 1, {**fields, "has_mask": True})]
        if layer_type == CHUNKED and (chunk := section.optional_size("attention_chunk_size")):
            require_causal(section)
            return [make_layer(section, "chunked", 1, fields, detail=chunk_detail(chunk))]

        width = _sliding_window(section) if layer_type == SLIDING else None
        if not width:
            return [make_layer(section, "full" if causal else "encoder_only", 1, fields)]
        if causal:
            return [make_layer(section, "sliding", 1, fields, (width - 1, 0))]
        # Gemma 3 says true and Gemma 4 says "all", and each halves its window in its own way.
        both_ways = section.get("use_bidirectional_attention")
        reach = width // 2 + (both_ways == "all") if both_ways in (True, "all") else width
        return [make_layer(section, "encoder_only_sliding", 1, fields, (reach, reach))]


def cross(section: Section, count: int, fields: dict[str, Any]) -> Layer:
    """Make the layers in which a decoder attends to an encoder's output."""
    return make_layer(section, "cross", count, {**fields, "attn_type": "encoder_decoder"})


def require_causal(section: Section) -> None:
    """Refuse a decoder that was made bidirectional, where its rule cannot follow that."""
    if key := _bidirectional_key(section):
        raise section.error(key, "these layers are understood only when they are causal")


def _bidirectional_key(section: Section) -> str | None:
    """The key, if any, that makes a decoder into an embedding model."""
    if section.get("use_bidirectional_attention") in (True, "all"):
        return "use_bidirectional_attention"
    return "is_causal" if section.has("is_causal") and not section.flag("is_causal") else None


def _groups(section: Section, types: list[str]) -> Iterator[tuple[Section, str, int]]:
    """Yield layers that are alike: the section as they see it, their type and their number."""
    table = section.child("per_layer_config")
    keys = {key.lstrip("0") or "0": key for key in table.values}
    if keys.keys() - set(map(str, range(len(types)))):
        raise section.error("per_layer_config", f"its keys must be layers, 0 to {len(types) - 1}")
    plain = [layer_type for index, layer_type in enumerate(types) if str(index) not in keys]
    for layer_type in dict.fromkeys(plain):
        yield section, layer_type, plain.count(layer_type)
    for index, key in keys.items():
        entry = table.child(key)
        if entry.get("skip"):
            raise entry.error("skip", "layers that leave parts out are not understood")
        for name in ("head_dim", "num_attention_heads", "num_key_value_heads", "sliding_window"):
            entry.optional_size(name, least=0)  # Checked here, where an error names the entry.
        values = ChainMap(dict(entry.values), section.values)  # type: ignore[arg-type]
        yield replace(section, values=values), types[int(index)], 1


def _has_softcap(section: Section) -> bool:
    cap = section.get("attn_logit_softcapping")
    if cap is not None and (type(cap) not in (int, float) or not cap >= 0):
        raise section.error("attn_logit_softcapping", "it must be a positive number or null")
    return bool(cap)


def _sliding_window(section: Section) -> int | None:
    """The keys that a sliding layer sees, its own included; None if the window is switched off."""
    if "use_sliding_window" in section.defaults and not section.flag("use_sliding_window"):
        return None
    return section.optional_size("sliding_window", least=0)


def _latent(section: Section, fields: dict[str, Any]) -> list[Layer]:
    rotary = section.size("qk_rope_head_dim", least=0)
    top_k = section.optional_size("index_topk")
    expanded = {
        "num_heads": section.size("num_attention_heads"),
        "head_size": section.size("qk_nope_head_dim", least=0) + rotary,
        "value_size": section.size("v_head_dim"),
        "use_sparse": top_k is not None,
    }
    layer = make_layer(section, "latent_prefill", 1, fields | expanded)
    try:
        return latent_layers(layer, section.size("kv_lora_rank"), rotary, top_k)
    except ValueError as error:
        raise section.error("kv_lora_rank", str(error)) from None
