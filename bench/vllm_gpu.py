"""Times vLLM engines on a GPU, with the stock attention and with Regard's, in turns.

Each engine has its own process, and vLLM's default compilation and CUDA graphs. The models that are
named are loaded together: llama needs 52 GB, llama-fp8 42, latent 18 and tower 8.
"""

import argparse
import contextlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from engines import work
from engines.environment import ENVIRONMENT
from engines.models import MODELS
from harness.table import Table, number

STEPS = [work.Decoding(1, 960), work.Decoding(64, 960), work.Decoding(8, 7900)]
ROWS: dict[str, list[work.Decoding | work.FirstToken]] = {
    "llama": [*STEPS, work.Decoding(64, 256, shared=8192), work.FirstToken(words=8000)],
    "llama-fp8": [*STEPS],
    "latent": [*STEPS],
    "tower": [work.FirstToken(side=2048)],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    names = dict.fromkeys(parser.parse_args().models)
    os.environ.update(ENVIRONMENT, NCCL_SOCKET_IFNAME="lo")
    spawning = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        folders = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sides, starting = {}, []
        for name in names:
            arguments = MODELS[name](folders / name)
            sides[name] = [stack.enter_context(ProcessPoolExecutor(1, spawning)) for _ in range(2)]
            for side, ours in zip(sides[name], (False, True), strict=True):
                starting.append(side.submit(work.start, str(folders / name), arguments, ours))
                stack.callback(side.submit, work.stop)
        for engine in starting:
            engine.result()
        rows = [(name, row) for name in names for row in ROWS[name]]
        # The profiler comes last, since it slows every later launch.
        for heading, profiled in (("Work", False), ("Its attention", True)):
            table = Table(["Model", heading, "Stock, ms", "Regard, ms", "Ratio"], [], markdown=True)
            for name, row in rows:
                stock, ours = (side.submit(row.measure, profiled).result() for side in sides[name])
                table.add([name, str(row), *(number(x, 2) for x in (stock, ours, stock / ours))])


if __name__ == "__main__":
    main()
