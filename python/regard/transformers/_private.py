"""All that Regard uses of transformers beyond its public interface, so that a test can check it."""

import inspect
import sys
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

# Names in a model's file.
INTERFACE = "ALL_ATTENTION_FUNCTIONS"
FLASH_TEST = "is_flash_attention_requested"
EAGER = "eager_attention_forward"


def implementation(config: Any) -> str | None:
    """The name of the config's attention function."""
    name: str | None = config._attn_implementation
    return name


def implementation_of(module: nn.Module) -> str | None:
    """The same for a module's config, if it has one."""
    return getattr(getattr(module, "config", None), "_attn_implementation", None)


def set_implementation(config: PreTrainedConfig, name: str | None, *, nested: bool) -> None:
    """With no checks. `nested` sets its sub-configs too."""
    setattr(config, "_attn_implementation" if nested else "_attn_implementation_internal", name)


def default_implementation(model: PreTrainedModel) -> str:
    """What it is loaded with if nothing is asked for."""
    return "sdpa" if model._supports_sdpa else "eager"


def picks_layers_by_name(model_class: type) -> bool:
    """Whether the class's file has a table of layer classes, where Regard's name is a KeyError."""
    names = dir(sys.modules.get(model_class.__module__))
    return any(name.endswith("_ATTENTION_CLASSES") for name in names)


@cache
def _class_calls_the_interface(layer_class: type) -> bool:
    methods = [
        inspect.unwrap(member)
        for base in layer_class.__mro__
        if base not in PreTrainedModel.__mro__
        for member in vars(base).values()
        if inspect.isfunction(member)
    ]
    return any(inspect.isfunction(m) and INTERFACE in m.__code__.co_names for m in methods)


def calls_the_interface(layer: nn.Module) -> bool:
    """Whether a method of its class, its own or inherited, looks up an attention function."""
    layer_class: type = type(layer)
    return _class_calls_the_interface(layer_class)


class CacheLayer(NamedTuple):
    """A layer's part of the cache of continuous batching."""

    group: int  # Its layers share their slots.
    is_first: bool  # In the group.
    window: int | None  # It counts the query.
    keys: Tensor  # [blocks, block_size, kv_heads, size]
    values: Tensor

    @staticmethod
    def of(cache: Any, layer: int) -> "CacheLayer":
        """From a `PagedAttentionCache`."""
        group, place = cache.layer_index_to_group_indices[layer]
        window = cache.sliding_windows[layer]
        keys, values = (
            side[place].unflatten(0, (-1, cache.block_size))
            for side in (cache.key_cache, cache.value_cache)
        )
        return CacheLayer(group, place == 0, None if window == 1 else window, keys, values)
