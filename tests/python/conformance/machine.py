"""What this machine can test."""

import regard


def why_no_gpu():
    """Why GPU tests cannot run here, or None if they can."""
    if "cuda:0" not in regard.platforms():
        return "no GPU is present, or Regard was built without CUDA"
    import torch

    return None if torch.cuda.is_available() else "this PyTorch cannot use the GPU"
