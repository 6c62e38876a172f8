"""Runs a whole encoder on real tokens alone, packed into one row. Results at padding are zeros."""

import logging
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

from regard._hosts.stand_in import StandIn
from regard._record import unrecorded

from ._lengths import outline_now, real_spans, upload

_PER_TOKEN = "input_ids", "token_type_ids", "position_ids"
# With these the caller wants more than the states, or has packed the batch already.
_RULING_OUT = "past_key_values", "use_cache", "output_attentions", "cu_seq_lens_q"
# Less padding than this does not pay for the copies.
_LEAST_PADDING = 1 / 16


def _positions(model: Any, ids: Tensor) -> Tensor:
    """Those that the model gives a padded batch. RoBERTa's count from its padding token."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if (padding := getattr(table, "padding_idx", None)) is None:
        return torch.arange(ids.shape[1], device=ids.device)
    real = ids != padding
    positions: Tensor = real.cumsum(1) * real + padding
    return positions


def _can_pack(model: Any, keywords: dict[str, Any]) -> bool:
    ids, mask = keywords.get("input_ids"), keywords.get("attention_mask")
    if not (isinstance(ids, Tensor) and isinstance(mask, Tensor) and ids.shape == mask.shape):
        return False
    if torch.compiler.is_compiling() or (ids.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    wants_a_dict = keywords.get("return_dict")
    return bool(model.config.return_dict if wants_a_dict is None else wants_a_dict) and not any(
        (name in _RULING_OUT and value is not None and value is not False)
        or (getattr(value, "ndim", 0) > 1 and name not in (*_PER_TOKEN, "attention_mask"))
        for name, value in keywords.items()
    )


class _Unpadded(StandIn):
    def call(self, *args: Any, **keywords: Any) -> Any:
        named = keywords | {"input_ids": args[0]} if len(args) == 1 else keywords
        if self.active and len(args) <= 1 and _can_pack(self.module, named):
            mask = named["attention_mask"].bool()
            lengths = [len(span) for span in real_spans(outline_now(mask)) or ()]
            if 0 < sum(lengths) <= (1 - _LEAST_PADDING) * mask.numel():
                return self.packed(named, mask, lengths)
        return self.original(*args, **keywords)

    def packed(self, keywords: dict[str, Any], mask: Tensor, lengths: list[int]) -> ModelOutput:
        """`lengths` are those of the mask's rows, which have no holes."""
        model, ids = self.module, keywords["input_ids"]
        rows = mask.to(ids.device).flatten().nonzero()[:, 0]
        given = {name: keywords.get(name) for name in _PER_TOKEN}
        if given["position_ids"] is None:
            given["position_ids"] = _positions(model, ids)
        packing: dict[str, Any] = {
            name: tokens.expand_as(ids).flatten()[rows][None]
            for name, tokens in given.items()
            if tokens is not None
        }
        offsets = upload([0, *accumulate(lengths)], ids.device)
        packing |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        packing |= {"max_length_q": max(lengths), "max_length_k": max(lengths)}
        result = self.original(**keywords | packing | {"attention_mask": None, "use_cache": False})

        def padded(states: Tensor) -> Tensor:
            zeros = states.new_zeros(ids.numel(), states.shape[-1])
            return zeros.index_copy_(0, rows.to(states.device), states[0]).view(
                *ids.shape, *zeros.shape[1:]
            )

        fields = {"last_hidden_state": padded(result["last_hidden_state"])}
        if "hidden_states" in result:
            fields["hidden_states"] = tuple(map(padded, result["hidden_states"]))  # type: ignore[assignment]
        if "pooler_output" in result:
            fields["pooler_output"] = _pool(model, fields["last_hidden_state"])
        unpacked: ModelOutput = type(result)(**fields)
        return unpacked


def _pool(model: Any, states: Tensor) -> Tensor:
    """ALBERT picks the first token itself."""
    if isinstance(model.pooler, nn.Linear):
        return model.pooler_activation(model.pooler(states[:, 0]))  # type: ignore[no-any-return]
    return model.pooler(states)  # type: ignore[no-any-return]


def _agrees(stand_in: _Unpadded) -> bool:
    """Packing is wrong for a model that mixes tokens outside attention, or drops the offsets."""
    model, lengths = stand_in.module, [7, 3, 5]
    table = model.get_input_embeddings().weight
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(table.device)
    ids = (torch.arange(mask.numel(), device=table.device) * 37 + 1000).view_as(mask) % len(table)
    keywords = {"input_ids": ids, "attention_mask": mask.long(), "return_dict": True}
    expected = stand_in.original(**keywords, use_cache=False)
    actual = stand_in.packed(keywords, mask, lengths)
    tolerance = max(2e-3, 4 * torch.finfo(expected["last_hidden_state"].dtype).eps)

    def is_close(name: str, rows: Any) -> bool:
        exact, found = (result[name][rows].float() for result in (expected, actual))
        return bool((found - exact).norm() <= tolerance * exact.norm())

    return (
        actual.keys() == expected.keys()
        and is_close("last_hidden_state", mask)
        and ("pooler_output" not in actual or is_close("pooler_output", ...))
    )


def unpad(model: nn.Module) -> None:
    """Its base model, if a trial on three short texts gives what the padded batch gives."""
    parts = (part for part in model.modules() if isinstance(part, PreTrainedModel))
    base = next((part for part in parts if part.base_model is part), None)
    if base is None or base.main_input_name != "input_ids":
        return
    stand_in = _Unpadded(base)
    training = {module: module.training for module in base.modules()}
    try:
        with torch.no_grad(), unrecorded():
            base.train(False)
            why = None if _agrees(stand_in) else "packing would change its results"
    except Exception as error:  # Whatever the model makes of packed rows, padded ones still work.
        why = f"a trial with packed rows raised {type(error).__name__}: {error}"
    finally:
        for module, flag in training.items():
            module.training = flag
    if why is not None:
        stand_in.leave()
        logging.getLogger("regard").warning("%s keeps its padding: %s", type(base).__name__, why)
