"""MPNet, which computes its attention by itself, with one bias for all layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from regard._hosts.stand_in import StandIn

from ._attention import refuse_the_unserved
from ._layers import selection_options
from ._lengths import Extent, Options, lengths_for, outline_now
from ._operator import run_traced
from ._pattern import Pattern
from ._run import Plans, refuse_dropout, run

_FILE = "transformers.models.mpnet.modeling_mpnet"


def _is(module: nn.Module, name: str) -> bool:
    """Exactly, because a subclass may compute something else."""
    return (type(module).__module__, type(module).__name__) == (_FILE, name)


def is_layer(module: nn.Module) -> bool:
    """Whether it is one of MPNet's attention layers."""
    return _is(module, "MPNetSelfAttention")


def _attend(lengths: Options, plans: Plans, layer: nn.Module, *qkv: Tensor) -> Tensor:
    q, k, v = qkv
    options = selection_options(layer, causal=False) | lengths
    if torch.compiler.is_compiling():
        return run_traced(q, k, v, options)
    return run(q, k, v, options, plans)


def _hiding_padding(bias: Tensor, mask: Tensor | None) -> Options:
    if mask is None:
        return {"mask": bias}
    if mask.ndim == 2 and not torch.compiler.is_compiling():
        extent = Extent(len(mask), mask.shape[1], mask.shape[1], 0, bias.device)
        lengths = lengths_for(Pattern(), outline_now(mask.bool()), extent)
        # The bias counts from the start of the row.
        if lengths is not None and "seq_starts" not in lengths:
            return {"mask": bias, **lengths}
    if mask.ndim == 2:
        mask = mask[:, None, None].bool()
    return {"mask": bias + mask if mask.is_floating_point() else bias.where(mask, -torch.inf)}


class _Layer(StandIn):
    def call(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | Callable[..., Tensor] | None = None,
        *args: Any,
        **keywords: Any,
    ) -> Any:
        """The blocks pass on whatever stands for the mask, which is how to attend."""
        if not callable(attention_mask):
            return self.original(hidden_states, attention_mask, *args, **keywords)
        layer = self.module
        refuse_dropout(layer.dropout.p if layer.training else 0)
        q, k, v = (
            project(hidden_states).unflatten(-1, (-1, layer.attention_head_size))
            for project in (layer.q, layer.k, layer.v)
        )
        return (layer.o(attention_mask(layer, q, k, v).flatten(2)),)


class _Model(StandIn):
    def call(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        cu_seq_lens_q: Tensor | None = None,
        max_length_q: int | None = None,
        **keywords: Any,
    ) -> Any:
        model, config = self.module, self.module.config
        if not self.active or (input_ids is None) == (inputs_embeds is None):
            inputs = input_ids, attention_mask, position_ids, inputs_embeds
            flags = output_attentions, output_hidden_states, return_dict
            return self.original(*inputs, *flags, **keywords)

        def setting(given: bool | None, name: str) -> bool:
            return bool(getattr(config, name) if given is None else given)

        refuse_the_unserved(
            model, {"output_attentions": setting(output_attentions, "output_attentions")}
        )
        hidden = model.embeddings(
            input_ids=input_ids, position_ids=position_ids, inputs_embeds=inputs_embeds
        )
        bias = model.encoder.compute_position_bias(hidden[:1, :max_length_q])
        lengths = _hiding_padding(bias, attention_mask)
        if cu_seq_lens_q is not None:
            bounds = dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max_length_q)
            lengths |= {"cu_seqlens_q": cu_seq_lens_q, **bounds}
        attend = partial(_attend, lengths, Plans())
        states = [hidden] if setting(output_hidden_states, "output_hidden_states") else []
        for block in model.encoder.layer:
            hidden = block(hidden, attend)[0]
            states += [hidden] if states else []
        result: Any = BaseModelOutputWithPooling(
            last_hidden_state=hidden,
            pooler_output=None if model.pooler is None else model.pooler(hidden),
            hidden_states=tuple(states) or None,
        )
        if setting(return_dict, "return_dict"):
            return result
        return hidden, result.pooler_output, *([tuple(states)] if states else [])


def serve(model: nn.Module) -> None:
    """Every MPNet in it."""
    for module in model.modules():
        if is_layer(module):
            _Layer.on(module)
        elif _is(module, "MPNetModel"):
            _Model.on(module)
