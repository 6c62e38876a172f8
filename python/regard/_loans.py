"""A call's memory as NumPy or PyTorch arrays, for a backend that is written in Python."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from regard._reports import Declined

if TYPE_CHECKING:
    from torch import Tensor

_LIBRARY_NAMES = {"float8_e4m3": "float8_e4m3fn"}
_DLPACK_CUDA = 2


class Loan(NamedTuple):
    """A view of `memory`, a DLPack array of bytes. `strides` and `offset` count elements."""

    memory: Any
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class NumPyArrays:
    """Lends arrays on the CPU."""

    def read(self, loan: Loan) -> NDArray[Any]:
        """Return the values."""
        array = self._view(loan)
        array.flags.writeable = False
        return array

    def hold(self, name: str, loan: Loan) -> NDArray[Any]:
        """Return an array that also shows later changes."""
        return self.read(loan)

    def write(self, loan: Loan, values: Any) -> None:
        """Store values of the loan's shape."""
        self._view(loan)[...] = values

    def running(self, loan: Loan, stream: int) -> contextlib.AbstractContextManager[None]:
        """Return the context that a run needs."""
        return contextlib.nullcontext()

    def _view(self, loan: Loan) -> NDArray[Any]:
        dtype = _numpy_dtype(loan.dtype)
        if 0 in loan.shape:
            return np.empty(loan.shape, dtype)
        strides = [stride * dtype.itemsize for stride in loan.strides]
        memory = np.frombuffer(loan.memory, np.uint8)
        return np.ndarray(loan.shape, dtype, memory, loan.offset * dtype.itemsize, strides)


def _numpy_dtype(name: str) -> np.dtype[Any]:
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise Declined(f"NumPy has {name} only with ml_dtypes, which is not installed") from None
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, _LIBRARY_NAMES.get(name, name)))
    return dtype


class TorchArrays:
    """Lends tensors, with `NumPyArrays`' methods. PyTorch has no negative strides."""

    def read(self, loan: Loan) -> Tensor:
        """Return the values."""
        tensor, backwards = self._forwards(loan)
        return _flipped(tensor, backwards)

    def hold(self, name: str, loan: Loan) -> Tensor:
        """Return a tensor that also shows later changes."""
        tensor, backwards = self._forwards(loan)
        if backwards:
            raise Declined(f"{name} has a negative stride, which PyTorch cannot view")
        return tensor

    def write(self, loan: Loan, values: Tensor) -> None:
        """Store values of the loan's shape."""
        tensor, backwards = self._forwards(loan)
        tensor.copy_(_flipped(values, backwards))

    @contextlib.contextmanager
    def running(self, loan: Loan, stream: int) -> Iterator[None]:
        """Use the caller's stream, and keep the caller's autocast from changing any dtype."""
        import torch

        kind, index = loan.memory.__dlpack_device__()
        on_gpu = kind == _DLPACK_CUDA
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(torch.autocast("cuda" if on_gpu else "cpu", enabled=False))
            if on_gpu and torch.cuda.current_stream(index).cuda_stream != stream:
                # PyTorch 2.6 has only the class, which takes a handle of 0 for a new stream.
                wrap = getattr(torch.cuda, "get_stream_from_external", torch.cuda.ExternalStream)
                own = wrap(stream, index) if stream else torch.cuda.default_stream(index)
                stack.enter_context(torch.cuda.stream(own))
            yield

    def _forwards(self, loan: Loan) -> tuple[Tensor, list[int]]:
        """Return a view whose axes all run forwards, and the axes that this has reversed."""
        import torch

        dtype = getattr(torch, _LIBRARY_NAMES.get(loan.dtype, loan.dtype))
        memory = torch.utils.dlpack.from_dlpack(loan.memory)
        if 0 in loan.shape:
            return memory.new_empty(loan.shape, dtype=dtype), []
        axes = enumerate(zip(loan.shape, loan.strides, strict=True))
        backwards = [axis for axis, (extent, stride) in axes if extent > 1 and stride < 0]
        strides = [abs(stride) for stride in loan.strides]
        return memory.view(dtype).as_strided(loan.shape, strides), backwards


def adopt(spare: Tensor | None, result: Tensor) -> bool:
    """Give `spare` the memory of a fresh `result` in place of a copy, if the two are alike."""
    if spare is None or result.dtype != spare.dtype or not result.is_contiguous():
        return False
    spare.set_(result.untyped_storage(), result.storage_offset(), spare.shape, spare.stride())
    return True


def _flipped(tensor: Tensor, axes: list[int]) -> Tensor:
    return tensor.flip(axes) if axes else tensor
