"""Selection at start-up, so that a layer is refused while the model loads."""

from functools import cache

from vllm.logger import init_logger
from vllm.platforms import current_platform

import regard

# vLLM prints only the loggers under its own.
logger = init_logger("vllm.regard")


@cache
def check_and_report(config: regard.Config) -> None:
    """Log the backend for a kind of layer, or raise `regard.Unsupported` with the report."""
    choice = regard.select(config, current_platform.device_type)
    kind = (
        "multimodal encoder" if config.vision else "latent" if config.use_mla else config.attn_type
    )
    logger.info(
        "Using Regard's %s backend for %s attention (head size %d, %s).",
        choice.backend,
        kind,
        config.head_size,
        config.dtype,
    )
