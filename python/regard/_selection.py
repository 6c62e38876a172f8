"""The public functions about backends and platforms. The extension does the work."""

from __future__ import annotations

import os
from collections.abc import Iterable

from regard import _core
from regard._core import Config
from regard._reports import Capabilities, Selection


def select(
    config: Config,
    platform: str | None = None,
    *,
    backend: str | None = None,
    without: Iterable[str] | None = None,
    profile: str | os.PathLike[str] | None = None,
) -> Selection:
    """Say which backend would serve `config`, and why not the others.

    Args:
        config: What the call would ask for.
        platform: "cpu", "cuda", "cuda:N", or a described GPU such as "cuda:sm100", which need
            not be present, or a plugin's platform. By default the first GPU, else the CPU.
        backend: Force this backend, by its name or vLLM's, in any letter case. By default
            `REGARD_BACKEND` does, or for a vision config `REGARD_VISION_BACKEND`, if it is set.
        without: Backends and libraries to treat as not installed.
        profile: A file from `regard tune` to follow, in place of the one in force.

    Raises:
        Unsupported: No backend fits, or the forced one does not.
    """
    return _core.select(config, platform, backend, without, profile)


def use_profile(path: str | os.PathLike[str] | None) -> None:
    """Have all later calls follow a file from `regard tune`; with None, `REGARD_PROFILE`'s.

    A profile that is missing, damaged, or from another device or version is set aside with a
    notice.
    """
    _core.use_profile(path)


def backends(platform: str | None = None) -> dict[str, Capabilities]:
    """Return what each known backend declares, whether or not its device is present.

    With a `platform`, only the backends for its kind of device, and what they declare for that.
    """
    return _core.backends(platform)


def platforms() -> list[str]:
    """Return the present platforms' names: "cpu", then each usable GPU, then plugins'."""
    return list(_core.platforms())
