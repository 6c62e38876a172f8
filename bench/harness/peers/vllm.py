"""FlashAttention-3 and FlashMLA from vLLM's wheel, called as vLLM calls them."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch

from harness.call import Call, Library, Refused, accept_only
from harness.case import FP8, Case

FP8_QUERY_TOLERANCE = 0.2
GRAPH_TOKENS = 512  # vLLM captures steps up to this size,
GRAPH_SPLITS = 32  # and lets those split their keys this many ways.
FLASHMLA_BLOCK_SIZE = 64


def load_fa3(package: str | None) -> Library:
    module = _import(package or "vllm.vllm_flash_attn", "flash_attn_interface")
    if not module.FA3_AVAILABLE:
        raise ImportError(module.FA3_UNAVAILABLE_REASON)
    return functools.partial(fa3, module)


def load_flashmla(package: str | None) -> Library:
    module = _import(package or "vllm.third_party.flashmla", "flash_mla_interface")
    return functools.partial(flashmla, module)


def _import(package: str, name: str) -> ModuleType:
    module = importlib.import_module(f"{package}.{name}")
    if torch.cuda.get_device_capability()[0] != 9:
        raise ImportError("it needs a GPU of SM 9.0")
    return module


def fa3(module: ModuleType, case: Case) -> Call:
    """A paged row has its schedule made ahead, as vLLM makes one for all the layers of a step."""
    row, (q, k, v) = case.row, (case.q, case.k, case.v)
    accept_only(case, "fp8", "softcap", "sinks")
    shared: dict[str, Any] = {
        "cu_seqlens_q": case.cu_seqlens_q,
        "max_seqlen_q": case.max_q,
        "max_seqlen_k": case.max_k,
        "causal": case.causal,
        "window_size": list(row.window),
    }
    options: dict[str, Any] = {
        "fa_version": 3,
        "softmax_scale": case.scale,
        "softcap": row.softcap or 0.0,
        "s_aux": None if case.sinks is None else case.sinks.to(case.dtype),
        "out": q.new_empty(len(q), row.heads, case.value_size),
    }
    if row.fp8:  # It needs fp8 queries too. Rounding them is not timed.
        q, ones = q.to(FP8), torch.ones(case.batch, row.kv_heads, device=case.device)
        options |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), ones)
    if row.mla:  # It takes the channels that keys share with values apart from the rotary ones.
        options["q_v"], q = q[..., : case.value_size], q[..., case.value_size :]
        k = k[..., case.value_size :]

    if case.block_table is None:
        options["cu_seqlens_k"] = case.cu_seqlens_k
    else:
        outside_a_graph = 1 if row.mla else 0  # With 0 it chooses.
        shared["num_splits"] = GRAPH_SPLITS if len(q) <= GRAPH_TOKENS else outside_a_graph
        options |= {"block_table": case.block_table, "seqused_k": case.seq_lens}
        options["scheduler_metadata"] = module.get_scheduler_metadata(
            batch_size=case.batch,
            num_heads_q=row.heads,
            num_heads_kv=row.kv_heads,
            headdim=q.shape[-1],
            headdim_v=case.value_size,
            cache_seqlens=case.seq_lens,
            qkv_dtype=q.dtype,
            page_size=row.block_size,
            has_softcap=row.softcap is not None,
            **shared,
        )
    return Call(
        lambda: module.flash_attn_varlen_func(q, k, v, **shared, **options),
        tolerance=FP8_QUERY_TOLERANCE if row.fp8 else None,
    )


def flashmla(module: ModuleType, case: Case) -> Call:
    """Its dense decoding. The first call, which is not timed, makes the schedule."""
    row = case.row
    accept_only(case)
    is_step = row.mla and len(set(case.q_lens)) == 1 and max(row.window) < 0
    if not is_step or row.block_size != FLASHMLA_BLOCK_SIZE:
        raise Refused(f"it only decodes from a latent cache in blocks of {FLASHMLA_BLOCK_SIZE}")
    q, (schedule, _) = case.q.unflatten(0, (case.batch, -1)), module.get_mla_metadata()
    arguments = q, case.k, case.block_table, case.seq_lens, case.value_size, schedule
    options = {"softmax_scale": case.scale, "causal": case.causal}
    return Call(lambda: module.flash_mla_with_kvcache(*arguments, **options)[0])
