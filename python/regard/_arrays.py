"""What the extension asks of NumPy and of DLPack producers."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_DLPACK_GPUS = (2, 13)  # CUDA and CUDA managed memory.
_DEFAULT_STREAM = 1  # DLPack's number for the null stream.


def dtype_name(dtype: Any) -> str | None:
    """Return the name of a dtype given in any form, or None if it is not one."""
    if isinstance(dtype, str):
        return dtype
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.") if type(dtype).__name__ == "dtype" else None
    if not isinstance(dtype, np.dtype | type):
        return None
    try:
        found = np.dtype(dtype)
    except TypeError:
        return None
    # ml_dtypes' float8_e4m3 has infinities; Regard's is the one that it calls float8_e4m3fn.
    if found.name == "float8_e4m3":
        return "ml_dtypes.float8_e4m3"
    return found.name if found.isnative else found.str


def from_list(name: str, values: Sequence[Any], kinds: str) -> NDArray[Any]:
    """Convert nested lists to integers ("i"), floats ("f"), or floats or booleans ("fb")."""
    try:
        array = np.asarray(values)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a rectangular list of numbers: {error}") from None
    if kinds == "i" and (array.dtype.kind == "i" or array.size == 0):
        return array.astype(np.int64)
    if kinds == "fb" and array.dtype.kind == "b":
        return array
    # A mask of ones and zeros could be meant either way, so it takes no integers.
    if kinds != "i" and array.dtype.kind in ("f" if kinds == "fb" else "fi"):
        return array.astype(np.float64)
    wanted = {"i": "integers", "f": "numbers", "fb": "booleans or floats"}[kinds]
    raise TypeError(f"{name} is a list of {array.dtype.name}; expected {wanted}")


def export_capsule(name: str, array: Any, stream: int) -> object:
    """Return the DLPack capsule of `array`, ready for work on `stream` if it is on a GPU."""
    on_gpu = hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_GPUS
    order = {"stream": stream or _DEFAULT_STREAM} if on_gpu else {}
    try:
        try:
            return array.__dlpack__(max_version=(1, 1), **order)
        except TypeError:  # A producer from before DLPack 1.0.
            return array.__dlpack__(**order)
    except (BufferError, RuntimeError, TypeError) as error:
        raise TypeError(f"{name} cannot be exported through DLPack: {error}") from error


def stream_handle(stream: Any) -> int:
    """Return the address of a CUDA stream, which is given as one or as an object that has one."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:  # PyTorch's name for it, and CuPy's.
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or isinstance(handle, bool) or not 0 <= handle < 2**64:
        raise TypeError(f"stream is {stream!r}; expected a CUDA stream or its handle")
    return handle


def _cupy_of(array: object) -> Any:
    cupy = sys.modules.get("cupy")
    return cupy if isinstance(array, getattr(cupy, "ndarray", ())) else None


def capturing_stream(array: Any) -> object:
    """Return the current stream of the array's library, if it is known to be capturing a graph."""
    if (cupy := _cupy_of(array)) is None:
        return None
    stream = cupy.cuda.get_current_stream(array.device.id)
    return stream if stream.ptr != 0 and stream.is_capturing() else None


def empty_on_gpu(like: Any, shape: tuple[int, ...], dtype: str | None) -> object:
    """Allocate from the pool of `like`'s library, if it is known to have one."""
    if (cupy := _cupy_of(like)) is None:
        return None
    with like.device:
        return cupy.empty(shape, dtype or like.dtype)


def adopt(like: Any, result: object) -> object:
    """Return `result`, a bare DLPack array, as an array of `like`'s library if it has one."""
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules.get(type(like).__module__.partition(".")[0])
    convert = getattr(type(like), "from_dlpack", None) or getattr(library, "from_dlpack", None)
    return result if convert is None else convert(result)
