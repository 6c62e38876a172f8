"""A kind of attention layer, and what the rules share in making one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from regard._core import Config
from regard._models.section import Section

Window = tuple[int, int]


@dataclass(frozen=True)
class State:
    """The elements that a hybrid model's recurrent layer keeps for one sequence."""

    convolution: int
    recurrent: int
    recurrent_dtype: str = ""  # Empty: the model's.


@dataclass(frozen=True)
class Layer:
    """All of a model's layers that ask for the same attention.

    Attributes:
        part: Where in the model, such as "text" or "encoder"; empty if it has one part.
        kind: docs/cli.md lists them.
        window: As `regard.attention` takes it.
        cached: Its keys live in a KV cache, so a block size and a cache dtype apply.
        detail: What the config does not tell.
        state: Of the recurrent layers whose pages its cache shares.
        guessed: It was not seen at work in its model, and has no rule, so any of this may be wrong.
        piece: The most tokens in one of a tower's windows.
        top_k: The keys that a sparse layer chooses for each query.
    """

    part: str
    kind: str
    count: int
    config: Config
    window: Window | None = None
    cached: bool = False
    detail: str = ""
    state: State | None = None
    guessed: bool = False
    piece: int | None = None
    top_k: int | None = None

    @property
    def name(self) -> str:
        """The part and the kind, without saying a word twice."""
        return self.kind if self.kind.startswith(self.part) else f"{self.part} {self.kind}"


def has_cache(config: Config) -> bool:
    """Whether layers of this type keep their keys from step to step."""
    return config.attn_type in ("decoder", "encoder_decoder")


def chunk_detail(tokens: int) -> str:
    """The remark on `chunked` layers."""
    return f"each chunk of {tokens} tokens is passed as a sequence"


def windows_detail(patches: int) -> str:
    """The remark on `vision_windows` layers."""
    return f"each window of up to {patches} patches is passed as a sequence"


def make_layer(
    section: Section,
    kind: str,
    count: int,
    fields: Mapping[str, Any],
    window: Window | None = None,
    detail: str = "",
) -> Layer:
    """Make a layer of `section` from `Config` fields."""
    try:
        config = Config(**fields, has_window=window is not None)
    except ValueError as error:
        where = f" in {section.place()}" if section.path else ""
        raise ValueError(f"{section.file}: for the {kind} layers{where}, {error}") from None
    part = section.place().replace("_config", "")
    return Layer(part, kind, count, config, window, has_cache(config), detail)


def latent_layers(expanded: Layer, rank: int, rotary: int, top_k: int | None) -> list[Layer]:
    """Decoding attends to the compressed cache; a prefill expands it into a key for each head."""
    sparse = f"; each query sees {top_k} chosen keys" if top_k else ""
    detail = f"the latent layers, on keys expanded for each head{sparse}"
    expanded = replace(expanded, top_k=top_k)
    prefill = replace(expanded, kind="latent_prefill", cached=False, detail=detail)
    if not expanded.cached:
        return [prefill]
    sizes = {"head_size": rank + rotary, "value_size": rank, "num_kv_heads": 1}
    config = with_fields(expanded.config, **sizes, use_mla=True)
    detail = f"decoding, on the compressed cache{sparse}"
    return [replace(expanded, kind="latent", config=config, detail=detail), prefill]


def merged(layers: Iterable[Layer]) -> list[Layer]:
    """Add up the layers that differ only in their count."""
    counts: Counter[Layer] = Counter()
    for layer in layers:
        counts[replace(layer, count=0)] += layer.count
    return [replace(layer, count=count) for layer, count in counts.items() if count]


def head_fields(
    section: Section, heads_key: str = "num_attention_heads", width_key: str = "hidden_size"
) -> dict[str, int]:
    """Return the numbers of heads, and their size: `head_dim`, or else a share of the width."""
    heads = section.size(heads_key)
    kv_heads = section.optional_size("num_key_value_heads") or heads
    if heads % kv_heads:
        default = "" if section.has("num_key_value_heads") else f" (by default {kv_heads})"
        raise section.error("num_key_value_heads", f"it{default} must divide the {heads} heads")
    size = section.optional_size("head_dim")
    if size is None:
        width = section.size(width_key)
        size = width // heads
        if width % heads:
            section.note(
                f"{section.place(heads_key)}, {heads}, does not divide {section.place(width_key)}, "
                f"{width}, and no head_dim is given; the head size is rounded down to {size}"
            )
        if section.defaults.get("head_dim"):
            section.note(f"{section.place('head_dim')} is null, so it is taken as {width}/{heads}")
    return {"num_heads": heads, "num_kv_heads": kv_heads, "head_size": size}


def fields_of(config: Config) -> dict[str, Any]:
    """Return every field of `config`, by name."""
    return dict(cast(Any, config).__getstate__())


def with_fields(config: Config, **changes: Any) -> Config:
    """Return `config` with some fields changed."""
    return Config(**{**fields_of(config), **changes})
