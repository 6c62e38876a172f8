"""Builds a model with no weights, runs it, and notes the attention that it performs.

PyTorch and the model's library are imported only once a config asks for them.
"""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib import import_module
from io import StringIO
from typing import Any, NamedTuple
from unittest.mock import patch

from regard._models.layers import Layer


class Sighting(NamedTuple):
    """What came of watching."""

    library: str  # With its version.
    failure: str  # Why some layers, or all, were not seen. Empty if all were.
    layers: Sequence[Layer] = ()
    notes: Sequence[str] = ()
    built: str = ""  # The model's class.


@contextmanager
def _quiet_and_offline() -> Iterator[None]:
    """Some models would fetch a backbone's config, or kernels, as they are built."""
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, USE_HUB_KERNELS="0"))
        stack.enter_context(patch("huggingface_hub.constants.HF_HUB_OFFLINE", True))
        stack.enter_context(redirect_stdout(StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield


def _in_a_line(error: Exception) -> str:
    """Escaped, as it may quote the config."""
    return ascii(" ".join(f"{type(error).__name__}: {error}".split())[:200])[1:-1]


def watch(values: Mapping[str, Any]) -> Sighting | None:
    """None if no installed library knows the config's type."""
    name = "diffusers" if "_class_name" in values and "model_type" not in values else "transformers"
    with ExitStack() as stack:
        try:
            stack.enter_context(_quiet_and_offline())
            library = f"{name} {import_module(name).__version__}"
            host = import_module(f"{__name__}.{name}")
        except ImportError:
            return None
        if not host.knows(values):
            return None
        try:
            watched = host.watch(values)
            layers, notes = watched.report()
        except Exception as error:  # A model's constructor may raise anything.
            return Sighting(library, f"it could not be watched in {library}: {_in_a_line(error)}")
        failure = ""
        if missed := watched.missed():
            why = watched.watcher.failure
            failure = f"in {library} these layers were not seen at work: {missed}"
            failure += f" ({_in_a_line(why)})" if why else ""
        return Sighting(library, failure, layers, notes, type(watched.model).__name__)
