"""What the extension asks of PyTorch. It is imported only once a tensor has been passed in."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from numpy.typing import NDArray
from torch import Tensor

mark_written = torch._C._increment_version
is_deterministic = torch._C._get_deterministic_algorithms

# The raw form builds no Stream object, which takes several microseconds.
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
current_gpu: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)

# These take a shape, strides and a dtype. They go round the dispatcher, in half the time.
_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
empty_on_host = getattr(_guards, "_empty_strided_cpu", None)
empty_on_current_gpu = getattr(_guards, "_empty_strided_cuda", None)

# Bare addresses from the caching allocator.
allocate_on_current_gpu = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", None)
release_on_gpu = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", None)


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Allocate on `like`'s device."""
    return like.new_empty(size=shape, dtype=dtype)


def bytes_on_gpu(gpu: int, count: int) -> Tensor:
    """Allocate on that GPU's current stream."""
    return torch.empty(count, dtype=torch.uint8, device=torch.device("cuda", gpu))


def upload(name: str, array: NDArray[Any], like: Tensor) -> Tensor:
    """Copy what was given as a list to `like`'s GPU."""
    if torch.cuda.is_current_stream_capturing():
        raise TypeError(f"{name} is a list, which a CUDA graph cannot capture; pass a tensor")
    return torch.from_numpy(array).to(like.device)


def describe(name: str, tensor: Tensor) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
    """Return a tensor's address, GPU (-1 on the host), shape and strides."""
    if tensor.is_nested or tensor.layout != torch.strided:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} has layout {layout}; expected a plain, strided tensor")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}; Regard runs on the CPU and on CUDA GPUs")
    try:
        address, storage = tensor.data_ptr(), tensor.untyped_storage().data_ptr()
    except RuntimeError:
        address = storage = 0
    if storage == 0 and tensor.numel() != 0:
        raise TypeError(f"{name} is a {type(tensor).__name__} with no memory of its own")
    return address, tensor.get_device(), tuple(tensor.shape), tensor.stride()


def refuse_backward() -> NoReturn:
    """Raise what a backward pass through Regard raises."""
    raise RuntimeError(
        "Regard is for inference and has no backward pass; train with another attention, or "
        "call it under torch.no_grad() if no gradient should flow through it"
    )


class _NoBackward(torch.autograd.Function):
    """Joins a result to its inputs, so that a backward pass fails where it would lose them."""

    @staticmethod
    def forward(context: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        context.mark_dirty(result)
        return result

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        refuse_backward()


def forbid_backward(result: Tensor, inputs: list[Tensor]) -> None:
    """Make a backward pass through `result` raise, if autograd is recording."""
    if torch.is_grad_enabled():
        others = [tensor for tensor in inputs if tensor is not result]
        _NoBackward.apply(result, *others)  # type: ignore[no-untyped-call]
