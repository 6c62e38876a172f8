"""Adding backends and platforms: from a library, from Python, or by entry point."""

from __future__ import annotations

import importlib.metadata
import logging
import os
import threading
from types import ModuleType

from regard import _core
from regard._adapters import ADAPTERS
from regard._backend import Backend, Bridge, explain
from regard._reports import Plugin

_registered: set[str] = set()
_discovery = threading.RLock()
_begun = _finished = False


def load_plugin(path: str | os.PathLike[str]) -> Plugin:
    """Add the backends and platforms of a shared library. Loading it again changes nothing.

    Raises:
        ValueError: It is missing, is no plugin, has another major version or failed to start.
            Nothing of it has been added.
    """
    return _core.load_plugin(path)


def register_backend(backend: Backend) -> None:
    """Add a backend. It is tried before the built-in ones, unless a platform's order names it."""
    _core.register_backend(Bridge(backend))
    _registered.add(backend.name)


def unregister_backend(name: str) -> None:
    """Take a backend that is written in Python out of selection. Its plans stay valid."""
    if name not in _registered:
        known = ", ".join(sorted(_registered))
        raise ValueError(f"name is {name!r}; the backends that are written in Python: {known}")
    _core.unregister_backend(name)
    _registered.remove(name)


def discover() -> bool:
    """Load the entry points' plugins once, and return whether that has finished.

    The extension calls this before its first use, not on import: a plugin's module imports Regard,
    and would then be found half made. A plugin may itself use Regard while it loads.
    """
    global _begun, _finished
    with _discovery:
        if not _begun:
            _begun = True
            try:
                for entry in importlib.metadata.entry_points(group="regard.plugins"):
                    _load_entry(entry)
            except Exception as error:  # Some package's metadata is damaged.
                logging.getLogger("regard").warning("no entry point was read: %s", explain(error))
            finally:
                _finished = True
        return _finished


def _load_entry(entry: importlib.metadata.EntryPoint) -> None:
    try:
        found = entry.load()
        if callable(found):
            found = found()
        if isinstance(found, str | os.PathLike):
            load_plugin(found)
        elif found is not None and not isinstance(found, ModuleType):
            register_backend(found)
    except Exception as error:
        logging.getLogger("regard").warning(
            "the plugin %s (%s) was not loaded: %s", entry.name, entry.value, explain(error)
        )


for _adapter in ADAPTERS:
    register_backend(_adapter)
