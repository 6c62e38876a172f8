"""Builds the model of a transformers config, with blank weights."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from torch import nn
from transformers import CONFIG_NAME, AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from regard._watch.blank import Weightless, blank_parameters
from regard.transformers._private import set_implementation

# With these, transformers would fetch code or weights, or want a GPU.
_NOT_PASSED = re.compile(
    r"auto_map|trust_remote_code|quantization_config|use_pretrained_backbone|\w*_implementation"
    r"|(torch_)?dtype"
)
_NO_PART_IN_ATTENTION = re.compile(
    "^(n|num)_\\w*experts(_per_tok)?$|^top_k_experts$|^moe_intermediate_size$|^vocab_size$"
    "|^(prediction|context)_length$"
)


def _cleaned(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: _cleaned(value[key]) for key in value if not _NOT_PASSED.fullmatch(key)}


def _config(values: Mapping[str, Any]) -> PreTrainedConfig:
    """Through a file, since that is where transformers decodes some values."""
    with TemporaryDirectory() as folder:
        Path(folder, CONFIG_NAME).write_text(json.dumps(_cleaned(values)), encoding="utf-8")
        config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return config


def _takes(kind: Any, config: PreTrainedConfig) -> bool:
    """Whether it is a module that runs, and is made from such a config alone."""
    if not isinstance(kind, type) or not issubclass(kind, nn.Module):
        return False
    _, *taken = inspect.signature(kind.__init__).parameters.values()
    named = str(taken[0].annotation) if taken else ""
    own = getattr(kind, "config_class", None) is type(config) or type(config).__name__ in named
    alone = all(x.default is not x.empty or x.kind > x.POSITIONAL_OR_KEYWORD for x in taken[1:])
    return own and alone and kind.forward is not nn.Module.forward


def _model_class(config: PreTrainedConfig) -> Any:
    """The saved one, the bare one, or else the last in the type's file that takes the config."""
    for name in config.architectures or ():
        saved = getattr(transformers, name, None)
        if isinstance(saved, type) and issubclass(saved, PreTrainedModel):
            return saved
    for mapping in (transformers.MODEL_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        with suppress(KeyError, ValueError):
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    file = import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    fitting = [kind for kind in vars(file).values() if _takes(kind, config)]
    if not fitting:
        raise ValueError("no model takes this config alone")
    return max(reversed(fitting), key=lambda kind: issubclass(kind, PreTrainedModel))


def _complete(config: Any) -> Iterator[str]:
    """Some defaults leave out a size that the model needs. Yields those that shape attention."""
    for nested, _ in config_paths(config):
        given = vars(nested)
        heads = given.get("num_attention_heads")
        for key in [key for key, value in given.items() if value is None]:
            if _NO_PART_IN_ATTENTION.search(key):
                setattr(nested, key, 8)
            elif heads and key in ("num_key_value_heads", "head_dim"):
                size = nested.hidden_size // heads if key == "head_dim" else heads
                setattr(nested, key, size)
                yield f"transformers cannot build it with {key} null, so that is taken as {size}"
        if (given.get("pad_token_id") or 0) >= (given.get("vocab_size") or 1):
            nested.pad_token_id = 0


def _model(config: PreTrainedConfig) -> Any:
    set_implementation(config, "eager", nested=True)
    kind = _model_class(config)
    with Weightless(), no_init_weights():
        model = kind(config)
    blank_parameters(model)
    model.config = getattr(model, "config", config)
    return model.eval()


def build(values: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """The model, and what had to be assumed. Raises whatever the library does."""
    with suppress(TypeError, AssertionError):
        return _model(_config(values)), []
    config = _config(values)
    notes = list(_complete(config))
    return _model(config), notes


def config_paths(config: Any, path: str = "") -> Iterator[tuple[Any, str]]:
    """It and those nested in it, each with the name of its part."""
    yield config, path
    for key in getattr(config, "sub_configs", ()):
        if (nested := getattr(config, key, None)) is not None:
            yield from config_paths(nested, f"{path}.{key.replace('_config', '')}".lstrip("."))
