"""Turns q and k in one kernel, in the towers whose layers are written as Qwen3-VL's are."""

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


def _statements(definition: ast.FunctionDef) -> list[str]:
    documented = ast.get_docstring(definition) is not None
    return [ast.dump(statement) for statement in definition.body[documented:]]


@cache
def _recipe(layer_class: type) -> dict[str, list[str]] | None:
    """The code of the layer, of its rotation, and of the tables that hold each angle twice."""
    try:
        file = ast.parse(inspect.getsource(sys.modules[layer_class.__module__]))
    except (KeyError, OSError, TypeError):
        return None
    recipe = {}
    for item in file.body:
        if isinstance(item, ast.FunctionDef):
            if item.name in ("apply_rotary_pos_emb_vision", "rotate_half"):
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


def _is_as_qwen(layer_class: type) -> bool:
    from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionAttention

    recipe = _recipe(layer_class)
    return recipe is not None and recipe == _recipe(Qwen3VLVisionAttention)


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
        cos, sin = (table[:, : q.shape[-1] // 2] for table in position_embeddings)
        q, k = regard.rotary(q, k, cos, sin)
        return layer.proj(attend_packed(layer, q, k, v, cu_seqlens, max_seqlen).flatten(1))


def fuse_rotations(model: nn.Module) -> None:
    """In the packed towers."""
    for layer in model.modules():
        name = implementation_of(layer)
        if name == PACKED and calls_the_interface(layer) and _is_as_qwen(type(layer)):
            _Fused.on(layer)
