"""What this machine can test."""

import regard


def why_no_gpu():
    """Why GPU tests cannot run here, or None if they can."""
    if "cuda:0" not in regard.platforms():
        return "no GPU is present, or Regard was built without CUDA"
    import torch

    return None if torch.cuda.is_available() else "this PyTorch cannot use the GPU"


def why_unavailable(name):
    """Why a GPU backend cannot start here, such as a missing library, or None if it can."""
    try:
        regard.select(regard.Config(head_size=64, dtype="float16"), "cuda", backend=name)
    except regard.Unsupported as refusal:
        reasons = refusal.selection.rejected[name]
        return next((reason for reason in reasons if reason.code == "unavailable"), None)
    return None
