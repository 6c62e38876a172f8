#!/usr/bin/env python3
"""Fits the constants by which `hopper` and `cuda` choose a tile and whether to split keys.

    fit_costs.py time TIMES.json      times the candidates on random rows; needs the GPU
    fit_costs.py fit TIMES.json...    rewrites each backend's costs.hpp; needs SciPy
    fit_costs.py judge TIMES.json...  says how far this build's choices are from the best

After adding or changing a few tiles, name them with --tiles in `time` and `fit`: that takes far
fewer rows, and keeps all other constants.

The model is `estimate` in src/gpu/host/cost.cpp. The rows are drawn from the sweep's generator, by
seeds that no published figure uses.
"""

import argparse
import json
from pathlib import Path

from costs import timings
from harness import rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    time = commands.add_parser("time")
    time.add_argument("file", type=Path)
    time.add_argument("--seconds", type=float, default=180, help="for all rows (default: 180)")
    time.add_argument("--seed", type=int, default=1000, help="the first one (default: 1000)")
    time.add_argument("--only", nargs="+", metavar="NAME", help="named rows, to judge by")
    fit = commands.add_parser("fit")
    for command in (fit, commands.add_parser("judge")):
        command.add_argument("files", type=Path, nargs="+")
    for command in (time, fit):
        command.add_argument(
            "--tiles", nargs="+", default=[], choices=timings.tile_names(), metavar="TILE"
        )
    arguments = parser.parse_args()
    try:
        if arguments.command == "time":
            some = rows.named(*arguments.only) if arguments.only else timings.drawn(arguments.seed)
            some = timings.for_seconds(some, arguments.seconds)
            if arguments.tiles:
                some = timings.contested(some, arguments.tiles)
            with arguments.file.open("w", encoding="utf-8") as file:
                for record in timings.measure(some):
                    print(json.dumps(record), file=file, flush=True)
            return
        from costs import fitting  # The GPU's machine may lack SciPy.

        for backend, samples in fitting.load(arguments.files).items():
            if arguments.command == "fit":
                fitting.write_header(backend, *fitting.fit(backend, samples, arguments.tiles))
            else:
                fitting.judge(backend, samples)
    except (OSError, TypeError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
