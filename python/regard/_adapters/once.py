"""What FlashInfer has to compile or load, done once in a process, even if it fails."""

import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor

from regard._adapters import spans
from regard._backend import explain
from regard._reports import Declined

_Key = TypeVar("_Key", bound=Hashable)
_built: dict[object, Any] = {}
_faults: dict[object, str] = {}
_lock = threading.Lock()


def built(q: Tensor, kernel: Hashable, build: Callable[[_Key], Any], key: _Key) -> Any:
    """Return `build(key)`, on q's device. After a failure, decline all that needs `kernel`."""
    kernel = q.device, kernel
    with _lock, torch.cuda.device(q.get_device()):
        if kernel not in _faults and (kernel, key) not in _built:
            spans.require_no_capture(q)
            try:
                _built[kernel, key] = build(key)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # A compiler or a download fails in many ways.
                _faults[kernel] = f"its kernel could not be built or loaded: {explain(error)}"
                logging.getLogger("regard").warning(
                    "flashinfer is set aside for calls of this kind: %s", _faults[kernel]
                )
        if kernel in _faults:
            raise Declined(_faults[kernel])
        return _built[kernel, key]
