"""For word timestamps, Whisper's `generate` turns to eager attention and never turns back."""

import inspect
from typing import Any

from torch import nn

from regard._hosts.stand_in import StandIn

from ._layers import NAME
from ._private import implementation, implementation_of, set_implementation


class _Generation(StandIn):
    method = "generate"

    def call(self, *args: Any, **keywords: Any) -> Any:
        config = self.module.config
        before = implementation(config)
        try:
            return self.original(*args, **keywords)
        finally:
            if before == NAME:
                set_implementation(config, before, nested=True)


def outlast_timestamps(model: nn.Module) -> None:
    """Timestamps need the attention weights, so that one call does run without Regard."""
    for module in model.modules():
        generate = getattr(type(module), "generate", None)
        if (
            inspect.isfunction(generate)
            and implementation_of(module) == NAME
            and "return_token_timestamps" in inspect.signature(generate).parameters
        ):
            _Generation.on(module)
