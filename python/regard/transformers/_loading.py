"""Checks and adapts the models that ask for Regard by its name.

transformers accepts a registered name for any model and has no hook for this, so three methods of
`PreTrainedModel` are wrapped. They do nothing more for a model with another implementation.
"""

from functools import wraps
from typing import Any

from transformers import PreTrainedModel

from regard._hosts import layers

from ._layers import NAME, NAMES, PACKED
from ._private import calls_the_interface, implementation, picks_layers_by_name
from ._switch import adapt, reaches_regard


def _refusal(model: PreTrainedModel) -> ValueError:
    return ValueError(
        f'{type(model).__name__} cannot use Regard as attn_implementation="{NAME}": its attention '
        "does not call transformers' AttentionInterface. Load it without that argument and try "
        "regard.enable(model), which reaches more"
    )


def follow_models_that_ask() -> None:
    """Wraps the methods."""
    base: Any = PreTrainedModel
    choose, finish = base.get_correct_attn_implementation, base.post_init
    change = base.set_attn_implementation

    @wraps(choose)
    def checked_choice(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name: str = choose(model, *args, **kwargs)
        if name in NAMES and picks_layers_by_name(type(model)):
            raise _refusal(model)
        # A tower's config can be used again, and transformers would then import FlashAttention.
        return NAME if name == PACKED else name

    @wraps(finish)
    def checked_finish(model: PreTrainedModel) -> None:
        if implementation(model.config) in NAMES:
            if not reaches_regard(model) and layers.own_attention(model, calls_the_interface):
                raise _refusal(model)
            layers.warn_of_own_attention(model, calls_the_interface, stacklevel=2)
            adapt(model)
        finish(model)

    @wraps(change)
    def adapted_change(model: PreTrainedModel, *args: Any, **kwargs: Any) -> None:
        change(model, *args, **kwargs)
        adapt(model)

    base.get_correct_attn_implementation = checked_choice
    base.post_init = checked_finish
    base.set_attn_implementation = adapted_change
