"""The public functions about backends and platforms. The extension does the work."""

from __future__ import annotations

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
) -> Selection:
    """Say which backend would serve `config`, and why not the others.

    Args:
        config: What the call would ask for.
        platform: "cpu", "cuda", "cuda:N", or a described GPU such as "cuda:sm100", which need
            not be present. By default the first GPU, or the CPU if there is none.
        backend: Force this backend. By default `REGARD_BACKEND` does, or for a vision config
            `REGARD_VISION_BACKEND`, if it is set.
        without: Backends and libraries to treat as not installed.

    Raises:
        Unsupported: No backend fits, or the forced one does not.
    """
    return _core.select(config, platform, backend, without)


def backends() -> dict[str, Capabilities]:
    """Return what each known backend declares, whether or not its device is present."""
    return _core.backends()


def platforms() -> list[str]:
    """Return the present platforms' names: "cpu", then each GPU that this build can use."""
    return list(_core.platforms())
