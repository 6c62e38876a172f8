"""Turns the calls that were seen into kinds of layer."""

import inspect
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import nn

from regard._core import Config
from regard._enable import enable
from regard._models.layers import (
    Layer,
    State,
    chunk_detail,
    has_cache,
    latent_layers,
    merged,
    windows_detail,
)
from regard._watch.calls import Call
from regard._watch.watcher import Watcher

_CACHE = re.compile("past|cache")


class Role(NamedTuple):
    """Attributes:
    attn_type: If the layer is not causal.
    masks_known: It did not run in a part whose caller would have passed it a mask.
    alone: It ran by itself, so nothing told it what to attend to.
    """

    part: str
    attn_type: str
    vision: bool
    masks_known: bool
    alone: bool


def _kind(call: Call, role: Role, keeps_keys: bool) -> tuple[str, Any]:
    """The kind, and its `attn_type`."""
    if call.causal:
        return "chunked" if call.chunk else "sliding" if call.window else "full", "decoder"
    if role.vision:
        return "vision_windows" if call.pieces else "vision", "encoder"
    if call.queries != call.keys or role.attn_type == "encoder_decoder":
        return "cross", "encoder_decoder" if keeps_keys else role.attn_type
    return role.attn_type + ("_sliding" if call.window else ""), role.attn_type


def _detail(call: Call, kind: str) -> str:
    if call.chunk:
        return chunk_detail(call.chunk)
    if kind == "vision_windows":
        return windows_detail(call.queries)
    if call.causal and call.keys > call.queries:
        return "the layer adds keys of its own to those of the tokens"
    return ""


def _layers(module: nn.Module, call: Call, role: Role) -> list[Layer]:
    keeps = any(map(_CACHE.search, inspect.signature(module.forward).parameters))
    kind, attn_type = _kind(call, role, keeps)
    config = Config(
        head_size=call.head_size,
        value_size=call.value_size,
        num_heads=call.heads,
        num_kv_heads=call.kv_heads,
        attn_type=attn_type,
        vision=role.vision,
        has_window=call.window is not None,
        has_mask=call.masked,
        has_block_mask=call.blocks,
        has_alibi=call.alibi,
        has_softcap=call.capped,
        has_sink=call.sink,
        use_mm_prefix=call.prefix,
        use_sparse=call.top_k > 0,
    )
    cached = keeps and has_cache(config)
    detail = _detail(call, kind)
    # Only among one sequence of tokens can a mask mean more than padding.
    guessed = role.alone or not (role.masks_known or role.vision or kind == "cross")
    layer = Layer(role.part, kind, 1, config, call.window, cached, detail, guessed=guessed)
    top_k = (
        getattr(getattr(module, "config", None), "index_topk", call.top_k) if call.top_k else None
    )
    layer = replace(layer, piece=call.queries if kind == "vision_windows" else None, top_k=top_k)
    rank, rotary = (getattr(module, name, None) for name in ("kv_lora_rank", "qk_rope_head_dim"))
    return latent_layers(layer, rank, rotary, top_k) if rank and rotary is not None else [layer]


@dataclass
class Watched:
    """A model, and what its layers did."""

    model: nn.Module
    watcher: Watcher
    roles: dict[nn.Module, Role]
    state: State | None = None
    notes: Sequence[str] = ()

    def missed(self) -> str:
        """The attention layers that did not run, or in which no attention could be told."""
        counts = Counter(type(layer).__name__ for layer in self.watcher.missed())
        return ", ".join(f"{count} of {name}" for name, count in counts.items())

    def report(self) -> tuple[list[Layer], list[str]]:
        """Its kinds of layer, and what else a user should know."""
        layers, left_out = [], {}
        for module, role in self.roles.items():
            for call in self.watcher.seen[module]:
                if call.queries == 1:  # A pooling head.
                    continue
                try:
                    layers += _layers(module, call, role)
                except ValueError as error:
                    left_out[type(module).__name__] = str(error)
        if left_out and not layers:
            raise ValueError(next(iter(left_out.values())))
        notes = [*self.notes, *(f"{name} is left out: {why}" for name, why in left_out.items())]
        stated = (replace(layer, state=self.state if layer.cached else None) for layer in layers)
        return merged(stated), [*notes, *self._notes_of_enable()]

    def _notes_of_enable(self) -> Iterator[str]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                enable(self.model)
            except ValueError as refusal:
                yield f"regard.enable would refuse it: {refusal}"
        yield from (
            f"regard.enable would warn: {x.message}" for x in caught if "Regard" in str(x.message)
        )
