"""Puts Regard in the place of vLLM's own choice of attention."""

import functools
from collections.abc import Callable
from typing import Any

import vllm
from vllm import envs
from vllm.platforms import current_platform

from ._report import logger

OLDEST_RELEASE = (0, 33)
NEWEST_TESTED_RELEASE = (0, 36)


@functools.cache
def install() -> None:
    """Take over this process's attention, or say why not and leave all of it to vLLM."""
    try:
        changes = _changes()
    except (AttributeError, ImportError, NotImplementedError) as misfit:
        logger.warning_once(
            "REGARD_VLLM=1, but Regard's plugin does not fit vLLM %s, which keeps its own "
            "attention: %s",
            vllm.__version__,
            str(misfit),
        )
        return
    for change in changes:
        change()


def _changes() -> list[Callable[[], object]]:
    """Look up all that is to change, and change nothing yet."""
    _check_host()

    from vllm.model_executor.layers.attention import MMEncoderAttention
    from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb
    from vllm.model_executor.models.config import Gemma4Config
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from . import _choice, _encoder
    from ._backend import RegardBackend

    def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> Callable[[], None]:
        """`wrapper` gets what it replaces as its first argument."""
        stock = getattr(owner, name)

        @functools.wraps(stock)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(stock, *args, **kwargs)

        return lambda: setattr(owner, name, wrapped)

    custom = AttentionBackendEnum.CUSTOM
    return [
        lambda: register_backend(custom, _choice.path_of(RegardBackend)),
        # A registered backend runs only if it is named, has no fallback, and is one class.
        around(current_platform, "get_attn_backend_cls", _choice.decoder),
        around(current_platform, "get_mla_prefill_backend_cls", _choice.latent_prefill),
        around(current_platform, "get_vit_attn_backend", _choice.encoder_layout),
        around(Gemma4Config, "verify_and_update_config", _choice.keep_backend_open),
        # `CustomOp.register_oot` would miss subclasses, such as Whisper's encoder.
        around(MMEncoderAttention, "__init__", _encoder.adopt),
        *(
            around(MMEncoderAttention, f"forward_{kind}", _encoder.forward)
            for kind in ("native", "cpu", "cuda")
        ),
        around(ApplyRotaryEmb, "forward_cuda", _encoder.turn),
        # vLLM keys its compiled graphs by these variables, and an encoder's holds its attention.
        lambda: envs.environment_variables.update(REGARD_VLLM=lambda: True),
    ]


def _check_host() -> None:
    release = tuple(vllm.__version_tuple__[:2])
    if release < OLDEST_RELEASE:
        raise NotImplementedError("it needs vLLM {}.{} or later".format(*OLDEST_RELEASE))
    if not (current_platform.is_cpu() or current_platform.is_cuda()):
        raise NotImplementedError(
            f"it needs the CPU or CUDA platform, not {type(current_platform).__name__}"
        )
    if release > NEWEST_TESTED_RELEASE:
        logger.warning_once(
            "Regard's plugin is tested with vLLM up to %d.%d; this is %s.",
            *NEWEST_TESTED_RELEASE,
            vllm.__version__,
        )
