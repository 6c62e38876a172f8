"""Puts Regard in the place of vLLM's own choice of attention."""

from typing import Any

import vllm
from vllm import envs
from vllm.platforms import current_platform

from ._report import logger

TESTED_RELEASE = (0, 33)


def install() -> None:
    """Take over this process's attention."""
    _check_host()

    # These import parts of vLLM that an older release lacks.
    from vllm.model_executor.layers.attention import MMEncoderAttention
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from . import _backend, _encoder

    register_backend(AttentionBackendEnum.CUSTOM, _backend.PATH)

    # Registering is not enough: the CPU platform passes over CUSTOM, and checks no backend against
    # the model.
    current_platform.get_attn_backend_cls = _backend.choose
    current_platform.get_vit_attn_backend = _encoder.choose

    # `CustomOp.register_oot` would miss subclasses, such as Whisper's encoder.
    layer: Any = MMEncoderAttention
    layer.forward_native = layer.forward_cpu = layer.forward_cuda = _encoder.forward

    # vLLM keys its compiled graphs by these variables, and an encoder's graph holds its attention.
    envs.environment_variables["REGARD_VLLM"] = lambda: True


def _check_host() -> None:
    release = tuple(vllm.__version_tuple__[:2])
    tested = ".".join(map(str, TESTED_RELEASE))
    if release < TESTED_RELEASE:
        raise RuntimeError(
            f"REGARD_VLLM=1 needs vLLM {tested} or later; this is {vllm.__version__}"
        )
    if not (current_platform.is_cpu() or current_platform.is_cuda()):
        raise RuntimeError(
            f"REGARD_VLLM=1 needs vLLM's CPU or CUDA platform; this is "
            f"{type(current_platform).__name__}"
        )
    if release > TESTED_RELEASE or not current_platform.is_cpu():
        logger.warning_once(
            "Regard's plugin is tested with vLLM %s on the CPU only; this is %s on %s.",
            tested,
            vllm.__version__,
            current_platform.device_type,
        )
