"""The workloads that `regard bench` makes of a model's layers."""

import argparse
import os
from collections.abc import Iterator
from typing import Any

from regard._cli import shape
from regard._models import Layer, Model, load_model
from regard._workloads import Workload

_SERVING = ("block_size", "fp8", "batch_invariant", "context")
_LATENT_BLOCK_SIZE = 64
# Gemma 2's. A layer says only whether it has a cap.
_SOFTCAP = 50.0


def names_a_model(text: str | None) -> bool:
    """No workload has a slash in its name."""
    return text is not None and (
        "/" in text or text.endswith(".json") or os.path.isfile(f"{text}/config.json")
    )


def _lengths(layer: Layer) -> dict[str, list[tuple[int, int, int]]]:
    prompt, step = [(1, 2048, 2048)], [(16, 1, 2048)]
    if layer.kind in ("latent", "cross") and layer.cached:
        return {"step": step}
    if layer.kind == "cross":
        return {"batch": [(1, 2048, 256)]}
    if layer.config.causal:
        return {"prompt": prompt, "step": step} if layer.cached else {"prompt": prompt}
    length = layer.piece or (1024 if layer.config.vision else 512)
    return {"batch": [(max(4096 // length, 1), length, length)]}


def _rows(layer: Layer, seqs: Any, serving: dict[str, Any]) -> Iterator[Workload]:
    config = layer.config
    block_size = config.block_size or (_LATENT_BLOCK_SIZE if config.use_mla else None)
    mask = "blocks" if config.has_block_mask else "bias" if config.has_mask else None
    for name, lengths in ({"custom": seqs} if seqs else _lengths(layer)).items():
        yield Workload(
            name=f"{layer.name} {name}",
            group="model",
            type=config.attn_type,
            heads=config.num_heads,
            kv_heads=config.num_kv_heads,
            head_size=config.head_size,
            value_size=None if config.value_size == config.head_size else config.value_size,
            seqs=lengths,
            window=layer.window or (-1, -1),
            block_size=block_size,
            mla=config.use_mla,
            vision=config.vision,
            dtype=config.dtype,
            fp8=layer.cached and "fp8" in serving,
            softcap=_SOFTCAP if config.has_softcap else None,
            mask=mask,
            context=serving.get("context") if block_size else None,
            sinks=config.has_sink,
            alibi=config.has_alibi,
            top_k=layer.top_k,
            batch_invariant="batch_invariant" in serving,
        )


def workloads(arguments: argparse.Namespace) -> tuple[Model, list[Workload]]:
    """A prompt and a decoding step for a decoder's layers, and a batch for an encoder's."""
    serving = shape.values(arguments)
    seqs = shape.take_lengths(serving)
    for flag, field in shape.fields().items():
        if field in serving and field not in _SERVING:
            raise ValueError(f"{flag} describes a layer, as the model does; give only one")
    chosen = {"dtype": arguments.dtype, "block_size": arguments.block_size}
    chosen["kv_cache_dtype"] = "fp8" if arguments.fp8 else None
    model = load_model(arguments.workload, {k: x for k, x in chosen.items() if x is not None})
    rows = [row for layer in model.layers for row in _rows(layer, seqs, serving)]
    for flag, field in shape.fields().items():
        if field in serving and not any(
            getattr(row, field) is not None and getattr(row, field) is not False for row in rows
        ):
            raise ValueError(f"{flag} is given, but no layer of {model.file} has a cache for it")
    return model, rows
