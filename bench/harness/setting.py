"""The machine and the build that a run uses."""

import os

import torch

import regard
from harness.results import AUTO

STEERING_VARIABLES = ("REGARD_BACKEND", "REGARD_VISION_BACKEND", "REGARD_PROFILE")


def require(device: str, backends: list[str]) -> None:
    """Raises `ValueError` unless PyTorch and Regard have the device, and Regard the backends."""
    if device == "cuda" and not torch.cuda.is_available():
        raise ValueError("PyTorch finds no GPU; --device cpu runs without one")
    known = [AUTO, *regard.backends(device)]
    for backend in backends:
        if backend not in known:
            raise ValueError(f"--backends has '{backend}'; known on {device}: {', '.join(known)}")


def describe(device: str) -> str:
    facts = [f"{torch.get_num_threads()} CPU threads"]
    if device == "cuda":
        facts = [torch.cuda.get_device_name(), f"cuDNN {torch.backends.cudnn.version()}"]
    facts += [f"PyTorch {torch.__version__}", f"Regard {regard.__version__}"]
    facts += [f"{name}={os.environ[name]}" for name in STEERING_VARIABLES if os.environ.get(name)]
    return ", ".join(facts)
