"""Arguments to try a model or a part of it with, from the names that its `forward` takes."""

import inspect
import re
from collections.abc import Callable, Iterator
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn

Arguments = dict[str, Any]

SOURCE_TOKENS = 13  # Not as many as the queries, by which cross-attention is told.
_GRID = 48  # Patches to a side: several of any tower's windows.
_MOST_TRIALS = 24
_PICTURE = re.compile("pixel_values|^images?$")
_SOUND = re.compile("input_(values|features)$|^audio(_mel)?$|^inputs$")
_SOURCE = re.compile("(encoder_hidden|cross_attention|key_value|context_hidden)_states|context")


def filled(*shape: int) -> Tensor:
    """Ones that take no memory."""
    return torch.ones(()).expand(shape)


def tokens_of(*shape: int) -> Tensor:
    """No model gives this token a meaning that matters here."""
    return torch.full(shape, 5)


def parameters(part: nn.Module) -> tuple[list[str], list[str]]:
    """The names that its `forward` takes, and those that it requires."""
    taken = inspect.signature(part.forward).parameters.values()
    named = [x for x in taken if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    return [x.name for x in named], [x.name for x in named if x.default is x.empty]


def _size(config: Any, *names: str, default: int) -> int:
    """The first of these that the config, or one nested in it, has."""
    nested = (getattr(config, key, None) for key in getattr(config, "sub_configs", ()))
    for holder, name in product((config, *nested), names):
        value = getattr(holder, name, None)
        value = value[-1] if isinstance(value, list | tuple) and value else value
        if isinstance(value, int) and value > 0:
            return value
    return default


def _widths(part: nn.Module, config: Any) -> list[int]:
    """The config's, and its first layer's."""
    first = next((x for x in part.modules() if isinstance(x, nn.Linear | nn.LayerNorm)), None)
    own = first.weight.shape[-1:] if first is not None and first.weight is not None else ()
    return [*dict.fromkeys([_size(config, "hidden_size", "d_model", default=64), *own])]


def _pictures(config: Any) -> list[Tensor]:
    side = _size(config, "image_size", "img_size", "input_size", default=224)
    shape = getattr(config, "image_size", None)
    sides = tuple(shape) if isinstance(shape, list | tuple) and len(shape) == 2 else (side, side)
    channels = _size(config, "num_channels", "in_channels", default=3)
    frames = _size(config, "num_frames", "frames_per_clip", "max_num_tiles", default=1)
    patch = _size(config, "patch_size", default=16)
    return [
        filled(1, channels, *sides),
        filled(1, frames, channels, *sides),
        filled(1, 1, frames, channels, *sides),
        filled(1, 2, channels, *sides),
        filled(1, channels, 1536, 1536),
        filled(1, 16 * 16, channels * patch * patch),
    ]


def _patches(config: Any, first: str, grid: str) -> list[Arguments]:
    patch = _size(config, "patch_size", default=14)
    frames = _size(config, "temporal_patch_size", default=1)
    channels = _size(config, "in_channels", "num_channels", default=3)
    flat, square = (channels * frames * patch * patch,), (channels, patch, patch)
    shapes = [(*batch, _GRID**2, *one) for batch in ((), (1,)) for one in (flat, square)]
    shapes.append((1, channels, patch, _GRID**2 * patch))
    axes = torch.tensor([[1, _GRID, _GRID] if "thw" in grid else [_GRID, _GRID]])
    return [{first: filled(*shape), grid: axes} for shape in shapes]


def _sounds(config: Any) -> list[Tensor]:
    names = "num_mel_bins", "feature_size", "input_feat_per_channel", "input_dim", "input_size"
    features = _size(config, *names, "feature_projection_input_dim", default=128)
    frames = min(2 * _size(config, "max_source_positions", default=200), 3000)
    length = min(_size(config, "max_length", default=400), 1024)
    shapes = [(1, features, frames), (1, length, features), (1, 4000), (1, 1, 4000)]
    return [torch.ones(shape) for shape in (*shapes, (1, 1, length, features), (features, 400))]


def _main_inputs(part: nn.Module, config: Any, names: list[str], tokens: int) -> list[Arguments]:
    """Ways to give the input that a part cannot do without."""
    grids = [name for name in names[1:3] if re.search("grid_|target_sizes", name)]
    if grids and "input_ids" not in names:
        return _patches(config, names[0], grids[0])
    codebooks = _size(config, "num_codebooks", "num_channels", default=2)
    ids = (tokens_of(1, tokens), tokens_of(1, tokens, codebooks)) if "input_ids" in names else ()
    texts = [{"input_ids": x} for x in ids]
    pictures = [{name: x} for name in filter(_PICTURE.search, names[:4]) for x in _pictures(config)]
    sounds = [{name: x} for name in filter(_SOUND.search, names[:2]) for x in _sounds(config)]
    states = [torch.ones(1, tokens, width) for width in _widths(part, config)]
    if not (texts or pictures or sounds):
        others = torch.ones(1, 512), torch.ones(1, states[-1].shape[-1], 16, 16)
        return [{names[0]: x} for x in (*states, *others)]
    both = [text | other for text in texts[:1] for other in (*pictures[:2], *sounds[:3])]
    embedded = [{"inputs_embeds": x} for x in states if "inputs_embeds" in names]
    return [*texts[:1], *both, *pictures, *sounds, *texts[1:], *embedded]


def _mask(name: str, main: Tensor, whole: bool) -> Tensor | None:
    """Within a model a mask has a form of the model's own, so a part of one is given none."""
    if name == "aspect_ratio_mask":
        return torch.ones(main.shape[:3])
    if name == "cross_attention_mask":
        return torch.ones(*main.shape[:2], 1, 1)
    if name == "input_features_mask":
        return torch.ones(1, max(main.shape), dtype=torch.long)
    if name == "audio_mel_mask":  # True is padding.
        return torch.zeros(1, max(main.shape), dtype=torch.bool)
    if whole and re.fullmatch("(pixel_)?attention_mask", name) and main.dim() in (2, 3):
        return torch.ones(main.shape[:2], dtype=torch.long)
    return None


def _companion(name: str, main: Tensor, config: Any, width: int) -> Any:
    """A value for an argument that goes with the main input, or None."""
    length = main.shape[min(1, main.dim() - 1)]
    side = int(length**0.5)
    if name.endswith("_input_ids"):
        return tokens_of(1, SOURCE_TOKENS + 1)
    if _SOURCE.fullmatch(name):
        return torch.ones(1, SOURCE_TOKENS, width)
    if name.endswith("token_type_ids") and getattr(config, "sub_configs", None):
        return (torch.arange(length) // 2 == 1).long()[None]  # Two tokens of an image.
    known: dict[str, Callable[[], Any]] = {
        "spatial_shapes": lambda: torch.tensor([[side, side]]),
        "pixel_position_ids": lambda: torch.cartesian_prod(*[torch.arange(side)] * 2)[None],
        "image_sizes": lambda: torch.tensor([main.shape[-2:]]),
        "aspect_ratio_ids": lambda: torch.ones(1, 1, dtype=torch.long),
        "feature_lens": lambda: torch.tensor([main.shape[-1]]),
        "merge_sizes": lambda: torch.tensor([2]),
        "bbox": lambda: torch.zeros(1, length, 4, dtype=torch.long),
        "task_inputs": lambda: tokens_of(1, 77),
        "position_embeddings": lambda: (filled(1, length, 2),) * 2,
    }
    return known[name]() if name in known else None


def trials(part: nn.Module, config: Any, tokens: int, whole: bool) -> Iterator[Arguments]:
    """The likeliest come first. A `whole` part is a model of its own."""
    names, required = parameters(part)
    if not names:
        return
    width = _widths(part, config)[0]
    mains = _main_inputs(part, config, names, tokens)
    for fully, main in islice(product((True, False), mains), _MOST_TRIALS):
        first, more = next(iter(main.values())), dict.fromkeys(required)
        for name in names:
            if fully or name in (*required, "decoder_input_ids"):
                is_mask = name.endswith("mask")
                value = (
                    _mask(name, first, whole) if is_mask else _companion(name, first, config, width)
                )
                more |= {} if value is None else {name: value}
        yield more | main
