#!/usr/bin/env python3
"""Times what one call from Python costs the host, outside a graph, in microseconds."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

import regard
from harness import own, rows, setting
from harness.case import Case
from harness.table import Table, number

CALLS = 100  # Too few to fill the launch queue, at which the host would wait for the GPU.
ROUNDS = 25


def host_microseconds(call: Callable[[], object]) -> float:
    rounds = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        rounds.append(time.perf_counter() - start)
    return 1e6 * statistics.median(rounds) / CALLS


def cells(case: Case) -> list[str]:
    arrays, options = own.arguments(case)
    plan = regard.plan(*arrays, **options)
    out = plan(*arrays)
    workspace = case.q.new_empty(plan.workspace_bytes, dtype=torch.uint8)
    calls = [
        lambda: plan(*arrays),
        lambda: plan(*arrays, out=out),
        lambda: plan(*arrays, out=out, workspace=workspace),
        lambda: regard.attention(*arrays, **options),
    ]
    return [number(host_microseconds(call), 1) for call in calls]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    rows.add_arguments(parser, ["llama-decode-8x1k", "llama-decode-1x32k", "llama-prefill-small"])
    try:
        workloads = rows.chosen(parser.parse_args())
        if not torch.cuda.is_available():
            raise ValueError("PyTorch finds no GPU")
        print(setting.describe("cuda"))
        calls = [
            "`plan(q, k, v)`",
            "with `out`",
            "with `out` and `workspace`",
            "`regard.attention`",
        ]
        table = Table(["Workload", *calls], [], markdown=True)
        for row in workloads:
            table.add([row.name, *cells(Case(row))])
    except (OSError, TypeError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
