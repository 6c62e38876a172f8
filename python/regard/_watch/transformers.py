"""Watches a transformers model, and says what part each of its layers plays."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from regard._models.layers import State
from regard._watch import inputs, interface
from regard._watch.report import Role, Watched
from regard._watch.transformers_model import build, config_paths
from regard._watch.watcher import Watcher, may_attend
from regard.transformers import _layers, _private, _switch, _towers

_FEW_TOKENS = 20
_MANY_TOKENS = 300  # Enough for compressed keys, and for a window that only a mask's values tell.


def knows(values: Mapping[str, Any]) -> bool:
    """Whether the library has the config's type."""
    return isinstance(values.get("model_type"), str) and values["model_type"] in CONFIG_MAPPING


def _holders(module: nn.Module, holder: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """Each module, and the nearest around it that has a config."""
    holder = module if isinstance(getattr(module, "config", None), PreTrainedConfig) else holder
    yield module, holder
    for child in module.children():
        yield from _holders(child, holder)


def _part(config: Any, top: Any, name: str) -> str:
    paths = list(config_paths(top))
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
    model, notes = build(values)
    _switch.name_served_parts(model, interface.NAME)
    for tower, _ in _towers.packable(model, [interface.NAME]):
        _private.set_implementation(tower[0].config, interface.PACKED, nested=False)
    holders = dict(_holders(model, model))
    watcher = Watcher(model, lambda x: _private.calls_the_interface(x) or may_attend(x))

    compresses = any("Compress" in type(module).__name__ for module in holders)

    def trials(part: nn.Module) -> Iterator[dict[str, Any]]:
        config, whole = holders.get(part, model).config, isinstance(part, PreTrainedModel)
        most = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        by_itself = not all(map(_private.calls_the_interface, watcher.unreached(part)))
        if most > _MANY_TOKENS + 2 and (compresses or by_itself):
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
    for config, _ in config_paths(model.config):  # `enable` is tried on it next.
        _private.set_implementation(config, "eager", nested=False)
    return Watched(model, watcher, roles, state, notes)
