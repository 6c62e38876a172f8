"""What models.py and towers.py share: their flags, their clock and their check against sdpa."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

# Of the output's norm. It leaves room for bfloat16 rounding, which builds up over the layers.
LARGEST_DIFFERENCE = 0.06


def start(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Adds the shared flags, reads the command line and prints the device's name."""
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--runs", type=int, default=5, help="timed runs, after an untimed one")
    parser.add_argument("--tiny", action="store_true", help="narrow models and small inputs")
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error(f"--runs is {arguments.runs}; it must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; try --device cpu --tiny")
    print(torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU", end="\n\n")
    return arguments


def milliseconds(job: Callable[[], object], device: str) -> float:
    """The wall time of one run, host work included."""
    wait = torch.cuda.synchronize if device == "cuda" else torch.cpu.synchronize
    wait()
    began = time.perf_counter()
    job()
    wait()
    return 1e3 * (time.perf_counter() - began)


def relative_difference(actual: Tensor, expected: Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def require_agreement(differences: Iterable[float]) -> None:
    """Exits with 1 if one is too large, or NaN."""
    if not all(difference <= LARGEST_DIFFERENCE for difference in differences):
        sys.exit(f"Regard's output differs from sdpa's by more than {LARGEST_DIFFERENCE}")
