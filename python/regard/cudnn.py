"""The `cudnn` backend's plans, which take a while to build and are then shared by all calls."""

from __future__ import annotations

import importlib.util
import os
from typing import TYPE_CHECKING

from regard import _core
from regard._options import Array, Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["plans_built", "warm"]


def warm(
    q: Array,
    k: Array,
    v: Array,
    *,
    max_batch: int = 64,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> None:
    """Build the plans for every call like this one with up to `max_batch` sequences.

    It takes the arguments of `regard.attention` and reads no array, so a few tokens will do.
    What counts is the device, dtype, heads, head size, token and head strides, and options.

    Raises:
        Unsupported: The `cudnn` backend cannot serve the call.
    """
    _core.cudnn_warm(q, k, v, max_batch, {**options, "return_lse": return_lse})


def plans_built() -> int:
    """Return how many cuDNN plans this process has built."""
    return _core.cudnn_plans_built()


def _point_to_packages() -> None:
    """Say where NVIDIA's pip packages keep cuDNN. It is loaded only once a GPU call needs it."""
    try:
        namespace = importlib.util.find_spec("nvidia")
    except ValueError:  # A stand-in module without a spec.
        return
    for root in (namespace and namespace.submodule_search_locations) or ():
        _core.cudnn_add_library_directory(os.fsencode(os.path.join(root, "cudnn", "lib")))


_point_to_packages()
