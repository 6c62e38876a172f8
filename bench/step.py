#!/usr/bin/env python3
"""Times what a decoding step adds to attention: its preparation, and storing its new tokens."""

import argparse
from collections.abc import Callable
from typing import Any

import torch

import regard
from harness import own, setting, timing
from harness.call import Call
from harness.case import Case
from harness.table import Table, number
from regard._workloads import Workload
from regard.flash_attn import flash_attn_with_kvcache

HEADS, KV_HEADS, SIZE, BLOCK_SIZE = 32, 8, 128, 16
PREFIX, OWN_KEYS = 2048, 256
CACHED = 1023


def decoding(batch: int, keys: int, **fields: Any) -> Workload:
    shape = HEADS, KV_HEADS, SIZE, [[batch, 1, keys]]
    return Workload("step", "decode", "decoder", *shape, block_size=BLOCK_SIZE, **fields)


def preparation(batch: int, groups: int | None, device: str) -> list[str]:
    row = decoding(batch, PREFIX + OWN_KEYS, shared_prefix=groups and (groups, PREFIX))
    arrays, options = own.arguments(Case(row, device))
    plan = regard.plan(*arrays, **options)
    return [microseconds(plan.prepare, device), number(plan.workspace_bytes / 1e6, 0)]


def storing(batch: int, device: str) -> list[str]:
    case = Case(decoding(batch, CACHED + 1), device)
    assert case.block_table is not None
    q, cached = case.q[:, None], case.seq_lens - 1
    new = torch.randn(2, batch, 1, KV_HEADS, SIZE, dtype=case.dtype, device=device)
    angles = torch.rand(case.block_table.shape[1] * BLOCK_SIZE, SIZE // 2, device=device)
    cos, sin = angles.cos().to(case.dtype), angles.sin().to(case.dtype)
    caches, table = (case.k, case.v), case.block_table
    plan = regard.plan(q, *caches, block_table=table, seq_lens=case.seq_lens, causal=True)
    plan.prepare()
    slots = table[:, CACHED // BLOCK_SIZE] * BLOCK_SIZE + CACHED % BLOCK_SIZE
    calls: list[Callable[[], Any]] = [
        lambda: plan(q, *caches),
        lambda: (regard.write_kv(new[0, :, 0], new[1, :, 0], *caches, slots), plan(q, *caches)),
        lambda: plan.step(q, *caches, new[0], new[1], cos=cos, sin=sin),
        lambda: flash_attn_with_kvcache(q, *caches, cache_seqlens=case.seq_lens, block_table=table),
        lambda: flash_attn_with_kvcache(
            q, *caches, new[0], new[1], cos, sin, cached, block_table=table
        ),
    ]
    return [microseconds(call, device) for call in calls]


def microseconds(work: Callable[[], Any], device: str) -> str:
    return number(timing.microseconds([Call(work)], device=device), 1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--prepared", type=int, nargs="+", default=[256, 2560], metavar="BATCH")
    parser.add_argument("--stored", type=int, nargs="+", default=[1, 8, 32], metavar="BATCH")
    arguments = parser.parse_args(argv)
    device = arguments.device
    if min(*arguments.prepared, *arguments.stored) < 1:
        parser.error("a batch has at least one sequence")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    print(setting.describe(device))

    table = Table(["Sequences", "Groups", "`prepare`", "Workspace, MB"], [], markdown=True)
    for batch in arguments.prepared:
        for groups in (None, 1, max(batch // 8, 1)):
            table.add([str(batch), str(groups or "none"), *preparation(batch, groups, device)])
    calls = ["Prepared plan", "After `write_kv`", "Its `step`"]
    calls += ["Drop-in", "With new keys and rotary tables"]
    table = Table(["Sequences", *calls], [], markdown=True)
    for batch in arguments.stored:
        table.add([str(batch), *storing(batch, device)])


if __name__ == "__main__":
    main()
