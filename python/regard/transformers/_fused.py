"""Turns q and k in one kernel, in tower layers that are written as Qwen3-VL's or Pixtral's."""

import ast
import inspect
import sys
from functools import cache
from typing import Any

from torch import Tensor, nn

import regard
from regard._hosts.stand_in import StandIn

from ._attention import attend_packed
from ._layers import PACKED
from ._private import calls_the_interface, implementation, implementation_of
from ._run import refuse_dropout
from ._towers import packed_attention_forward


def _statements(definition: ast.FunctionDef) -> list[str]:
    documented = ast.get_docstring(definition) is not None
    return [ast.dump(statement) for statement in definition.body[documented:]]


@cache
def _recipe(layer_class: type, rotation: str) -> dict[str, list[str]] | None:
    """The code of the layer, of its rotation, and of the tables that hold each angle twice."""
    try:
        file = ast.parse(inspect.getsource(sys.modules[layer_class.__module__]))
    except (KeyError, OSError, TypeError):
        return None
    recipe = {}
    for item in file.body:
        if isinstance(item, ast.FunctionDef):
            if item.name in (rotation, "rotate_half"):
                recipe[item.name] = _statements(item)
        elif isinstance(item, ast.ClassDef):
            methods = [x for x in item.body if isinstance(x, ast.FunctionDef)]
            if item.name == layer_class.__name__:
                recipe |= {
                    f"layer.{x.name}": _statements(x) for x in methods if x.name == "forward"
                }
            elif item.name.endswith("VisionRotaryEmbedding"):
                running = (x for x in methods if not x.name.startswith(("_", "compute_")))
                recipe |= {x.name: _statements(x) for x in running}
    return recipe


def _is_as(layer_class: type, known_class: type, rotation: str) -> bool:
    recipe = _recipe(layer_class, rotation)
    return recipe is not None and recipe == _recipe(known_class, rotation)


def _turned(q: Tensor, k: Tensor, tables: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    cos, sin = (table[:, : q.shape[-1] // 2] for table in tables)
    return regard.rotary(q, k, cos, sin)


class _Fused(StandIn):
    def call(
        self,
        hidden_states: Tensor,
        cu_seqlens: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        max_seqlen: int | None = None,
        **keywords: Any,
    ) -> Any:
        layer = self.module
        # With `output_attentions`, the layer's own path reaches the error that explains it.
        if implementation(layer.config) != PACKED or keywords.get("output_attentions"):
            return self.original(
                hidden_states, cu_seqlens, position_embeddings, max_seqlen, **keywords
            )
        refuse_dropout(layer.attention_dropout if layer.training else 0)
        q, k, v = layer.qkv(hidden_states).unflatten(-1, (3, layer.num_heads, -1)).unbind(1)
        q, k = _turned(q, k, position_embeddings)
        return layer.proj(attend_packed(layer, q, k, v, cu_seqlens, max_seqlen).flatten(1))


class _AsPixtral(StandIn):
    def call(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_embeddings: Any = None,
        **keywords: Any,
    ) -> Any:
        layer = self.module
        if implementation(layer.config) != PACKED or keywords.get("output_attentions"):
            return self.original(hidden_states, attention_mask, position_embeddings, **keywords)
        q, k, v = (
            project(hidden_states).unflatten(-1, (layer.num_heads, -1))
            for project in (layer.q_proj, layer.k_proj, layer.v_proj)
        )
        heads_first = (x.transpose(1, 2) for x in (*_turned(q, k, position_embeddings), v))
        keywords |= {"dropout": layer.dropout if layer.training else 0, "scaling": layer.scaling}
        out, _ = packed_attention_forward(layer, *heads_first, attention_mask, **keywords)
        return layer.o_proj(out.flatten(2)), None


def fuse_rotations(model: nn.Module) -> None:
    """In the packed towers."""
    for layer in model.modules():
        if implementation_of(layer) != PACKED or not calls_the_interface(layer):
            continue
        from transformers.models.pixtral.modeling_pixtral import PixtralAttention
        from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionAttention

        if _is_as(type(layer), Qwen3VLVisionAttention, "apply_rotary_pos_emb_vision"):
            _Fused.on(layer)
        elif _is_as(type(layer), PixtralAttention, "apply_rotary_pos_emb"):
            _AsPixtral.on(layer)
