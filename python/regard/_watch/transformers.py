"""Builds the model of a transformers config, and watches it."""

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
from transformers import CONFIG_MAPPING, CONFIG_NAME, AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from regard._models.layers import State
from regard._watch import inputs, interface
from regard._watch.blank import Weightless, blank_parameters
from regard._watch.report import Role, Watched
from regard._watch.watcher import Watcher, may_attend
from regard.transformers import _layers, _private, _switch, _towers

# With these, transformers would fetch code or weights, or want a GPU.
_NOT_PASSED = re.compile(
    r"auto_map|trust_remote_code|quantization_config|use_pretrained_backbone|\w*_implementation"
    r"|(torch_)?dtype"
)
_NO_PART_IN_ATTENTION = re.compile(
    "^(n|num)_\\w*experts(_per_tok)?$|^top_k_experts$|^moe_intermediate_size$|^vocab_size$"
    "|^(prediction|context)_length$"
)
_FEW_TOKENS = 20
_MANY_TOKENS = 300  # Enough for compressed keys, and for a window that only a mask's values tell.


def knows(values: Mapping[str, Any]) -> bool:
    """Whether the library has the config's type."""
    return isinstance(values.get("model_type"), str) and values["model_type"] in CONFIG_MAPPING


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


def _complete(config: Any, heads_too: bool) -> Iterator[str]:
    """Some defaults leave out a size that the model needs. Yields those that shape attention."""
    for nested, _ in _config_paths(config):
        given = vars(nested)
        heads = given.get("num_attention_heads") if heads_too else None
        for key in [key for key, value in given.items() if value is None]:
            if _NO_PART_IN_ATTENTION.search(key):
                setattr(nested, key, 8)
            elif heads and key in ("num_key_value_heads", "head_dim"):
                size = nested.hidden_size // heads if key == "head_dim" else heads
                setattr(nested, key, size)
                yield f"transformers cannot build it with {key} null, so that is taken as {size}"
        if (given.get("pad_token_id") or 0) >= (given.get("vocab_size") or 1):
            nested.pad_token_id = 0


def _build(values: Mapping[str, Any], heads_too: bool) -> tuple[Any, list[str]]:
    config = _config(values)
    notes = list(_complete(config, heads_too))
    _private.set_implementation(config, "eager", nested=True)
    kind = _model_class(config)
    with Weightless(), no_init_weights():
        model = kind(config)
    blank_parameters(model)
    model.config = getattr(model, "config", config)
    return model.eval(), notes


def _config_paths(config: Any, path: str = "") -> Iterator[tuple[Any, str]]:
    yield config, path
    for key in getattr(config, "sub_configs", ()):
        if (nested := getattr(config, key, None)) is not None:
            yield from _config_paths(nested, f"{path}.{key.replace('_config', '')}".lstrip("."))


def _holders(module: nn.Module, holder: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """Each module, and the nearest around it that has a config."""
    holder = module if isinstance(getattr(module, "config", None), PreTrainedConfig) else holder
    yield module, holder
    for child in module.children():
        yield from _holders(child, holder)


def _part(config: Any, top: Any, name: str) -> str:
    paths = list(_config_paths(top))
    same = [path for one, path in paths if one is config]
    path = (same or [path for one, path in paths if type(one) is type(config)] or [""])[0]
    halves = [word for word in name.split(".") if word in ("encoder", "decoder")]
    has_halves = top.is_encoder_decoder or hasattr(top, "decoder_layers")
    return path or (halves[0] if halves and has_halves else "")


def _takes_only_images(layer: nn.Module, config: Any) -> bool:
    """For a layer that attends by itself, and so has no role from Regard."""
    pictures = hasattr(config, "num_channels") and not hasattr(config, "vocab_size")
    return pictures and not config.is_encoder_decoder and not _private.calls_the_interface(layer)


def _state(results: list[Any], config: Any) -> State | None:
    caches = (getattr(result, "past_key_values", None) for result in results)
    for layer in (layer for cache in caches for layer in getattr(cache, "layers", ())):
        if (convolved := (getattr(layer, "conv_states", None) or {}).get(0)) is not None:
            recurrent = layer.recurrent_states[0]
            names = (getattr(config, f"mamba_ssm_{key}", None) for key in ("cache_dtype", "dtype"))
            dtype = next((str(name) for name in names if name not in (None, "auto")), "")
            # transformers keeps a whole kernel's width, whose oldest column is never read again.
            sizes = convolved[..., 1:].numel(), 0 if recurrent is None else recurrent.numel()
            return State(*sizes, dtype.removeprefix("torch."))
    return None


def watch(values: Mapping[str, Any]) -> Watched:
    """Raises whatever the library does, if it cannot build the model."""
    try:
        model, notes = _build(values, heads_too=False)
    except TypeError:
        model, notes = _build(values, heads_too=True)
    _switch.name_served_parts(model, interface.NAME)
    for tower, _ in _towers.packable(model, [interface.NAME]):
        _private.set_implementation(tower[0].config, interface.PACKED, nested=False)
    holders = dict(_holders(model, model))
    watcher = Watcher(model, lambda x: _private.calls_the_interface(x) or may_attend(x))

    steps_through_tokens = any("Mamba" in type(module).__name__ for module in holders)

    def trials(part: nn.Module) -> Iterator[dict[str, Any]]:
        config, whole = holders.get(part, model).config, isinstance(part, PreTrainedModel)
        most = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        if most > _MANY_TOKENS + 2 and not steps_through_tokens:
            yield from inputs.trials(part, config, _MANY_TOKENS, whole)
        yield from inputs.trials(part, config, _FEW_TOKENS, whole)

    state = _state(watcher.explore(trials), model.config.get_text_config())
    roles, holders = {}, dict(_holders(model, model))  # BigBird replaces its layers as it runs.
    for name, layer in model.named_modules():
        if layer in watcher.seen:
            holder, entry = holders[layer], watcher.entries[layer]
            takes_a_mask = any("mask" in name for name in inputs.parameters(entry)[0])
            roles[layer] = Role(
                _part(holder.config, model.config, name),
                _layers.attn_type(layer if hasattr(layer, "config") else holder),
                _layers.is_vision(holder) or _takes_only_images(layer, holder.config),
                masks_known=entry is model
                or isinstance(entry, PreTrainedModel)
                or not takes_a_mask,
                alone=entry is layer and len(inputs.parameters(entry)[0]) > 1,
            )
    for config, _ in _config_paths(model.config):  # `enable` is tried on it next.
        _private.set_implementation(config, "eager", nested=False)
    return Watched(model, watcher, roles, state, notes)
