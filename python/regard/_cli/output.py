"""Checks on a file that a command will write, made before its long work."""

import os
from pathlib import Path


def writable(flag: str, name: str) -> Path:
    """Return the path, or raise `ValueError` with the reason that it cannot be written."""
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path) or name.endswith("/"):
        raise ValueError(f"{flag} is '{name}', which is a folder; name a file")
    if not os.path.isdir(path.parent):
        raise ValueError(f"{flag} is '{name}', but there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"{flag} is '{name}', but the folder {path.parent} is not writable")
    return path
