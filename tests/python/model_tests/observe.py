"""What the model that transformers builds from a config.json really asks of attention."""

import inspect
from collections import Counter
from typing import NamedTuple

import torch
import transformers
from transformers import masking_utils

TOKENS = 20
SOURCE_TOKENS = 13  # Of an encoder: cross-attention is told by its keys' number.
IMAGE_TOKENS = slice(2, 4)
SIDE = 6  # An image has SIDE × SIDE patches.
PROBE = "probe"


class Seen(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    causal: bool = False
    window: tuple[int, int] | None = None
    split: int | None = None  # The longest of the pieces that a sequence is cut into.
    traits: frozenset[str] = frozenset()


def _reach(visible):
    """The `Seen` fields for a square boolean mask."""
    visible, found = visible.clone(), {"traits": set()}
    if len(visible) == TOKENS and visible[2, 3] and not visible[0, 1]:
        found["traits"].add("prefix")
        visible[2, 3] = False
    rows, columns = visible.nonzero().T
    left, right = int((rows - columns).max()), int((columns - rows).max())
    found["causal"] = right == 0
    if left < len(visible) - 1:
        if torch.equal(visible[1:, 1:], visible[:-1, :-1]):
            found["window"] = (left, right)
        else:
            found["split"] = left + 1
    return found


def _seen(heads, kv_heads, head_size, value_size, visible, traits):
    queries, keys = visible.shape
    found = _reach(visible) if queries == keys else {"traits": {"cross"}}
    found["traits"] = frozenset(found["traits"] | {name for name in traits if traits[name]})
    return Seen(heads, kv_heads, head_size, value_size, **found)


def _probe(module, query, key, value, attention_mask=None, **keywords):
    batch, heads, queries, size = query.shape
    visible = torch.ones(queries, key.shape[2], dtype=torch.bool)
    if attention_mask is not None:  # As in eager attention, the mask is the whole rule.
        visible &= attention_mask[0, 0] > -1e4
    traits = {
        "softcap": keywords.get("softcap"),
        "sink": keywords.get("s_aux") is not None,
        "sparse": keywords.get("indices") is not None,
        "bias": keywords.get("position_bias") is not None and keywords["position_bias"].any(),
    }
    seen = _seen(heads, key.shape[1], size, value.shape[-1], visible, traits)
    if "seen" in vars(module):  # Qwen2.5-VL calls once for each window.
        seen = seen._replace(split=max(module.longest, queries))
    module.seen, module.longest = seen, max(vars(module).get("longest", 0), queries)
    return query.new_zeros(batch, queries, heads, value.shape[-1]), None


transformers.AttentionInterface.register(PROBE, _probe)
transformers.AttentionMaskInterface.register(PROBE, masking_utils.eager_mask)


def _watch_own_attention(module, arguments, keywords, result):
    """For a layer that computes attention itself, and returns the weights."""
    given = inspect.signature(module.forward).bind(*arguments, **keywords).arguments
    weights = result[1][0]
    size = getattr(module, "attention_head_size", None) or module.head_dim
    kv_heads = getattr(module, "num_kv_heads", len(weights))
    bias = any(given.get(name) is not None for name in ("alibi", "position_bias", "rel_embeddings"))
    module.seen = _seen(len(weights), kv_heads, size, size, weights[0] > 0, {"bias": bias})


def _image(config):
    side = SIDE * config.patch_size
    return torch.zeros(1, 3, side, side)


def _patches(config, frames=1):
    return torch.zeros(SIDE * SIDE, 3 * frames * config.patch_size**2)


def _tower_inputs(tower):
    config, wanted = tower.config, inspect.signature(tower.forward).parameters
    if "grid_thw" in wanted:
        patches = _patches(config, config.temporal_patch_size)
        return {"hidden_states": patches, "grid_thw": torch.tensor([[1, SIDE, SIDE]])}
    if "spatial_shapes" in wanted:
        return {
            "pixel_values": _patches(config)[None],
            "pixel_attention_mask": torch.ones(1, SIDE * SIDE),
            "spatial_shapes": torch.tensor([[SIDE, SIDE]]),
        }
    if "pixel_position_ids" in wanted:
        places = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE))
        return {"pixel_values": _patches(config)[None], "pixel_position_ids": places[None]}
    if "aspect_ratio_ids" in wanted:
        tiles = config.max_num_tiles
        return {
            "pixel_values": _image(config).expand(1, 1, tiles, -1, -1, -1).contiguous(),
            "aspect_ratio_ids": torch.ones(1, 1, dtype=torch.long),
            "aspect_ratio_mask": torch.ones(1, 1, tiles),
        }
    return {"pixel_values": _image(config)}


def _inputs(model):
    config, wanted = model.config, inspect.signature(model.forward).parameters
    if hasattr(config, "patch_size") and "input_ids" not in wanted:
        return _tower_inputs(model)
    tokens = torch.full((1, TOKENS), 5)
    inputs = {"input_ids": tokens}
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.zeros(1, config.num_mel_bins, 2 * SOURCE_TOKENS)}
    elif model.main_input_name in ("input_values", "inputs"):
        inputs = {model.main_input_name: torch.zeros(1, 4000)}
    elif model.main_input_name == "pixel_values":
        inputs = {"pixel_values": _image(config.encoder)}
    elif "decoder_input_ids" in wanted:
        inputs = {"input_ids": tokens[:, :SOURCE_TOKENS]}
    if "decoder_input_ids" in wanted:
        return {**inputs, "decoder_input_ids": tokens}

    text = config.get_text_config()
    source = torch.zeros(1, SOURCE_TOKENS, text.hidden_size)
    if "cross_attention_states" in wanted:
        inputs["cross_attention_states"] = source
    if "encoder_hidden_states" in wanted and getattr(config, "add_cross_attention", False):
        inputs["encoder_hidden_states"] = source
    if text is not config:
        is_image = torch.zeros_like(tokens)
        is_image[:, IMAGE_TOKENS] = 1
        if config.model_type == "paligemma":  # It marks the text that follows the prefix.
            is_image = 1 - is_image
        inputs |= {name: is_image for name in wanted if name.endswith("token_type_ids")}
    return inputs


def _model_class(config):
    names = config.architectures or ()
    if names and hasattr(transformers, names[0]):
        return getattr(transformers, names[0])
    found = transformers.MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple) else found


def _build(config):
    model_class = _model_class(config)
    if model_class._can_set_attn_implementation() or config.sub_configs.keys() - {"attn_config"}:
        model = model_class._from_config(config, attn_implementation=PROBE, dtype=torch.float32)
    else:
        model = model_class._from_config(config, attn_implementation="eager", dtype=torch.float32)
    own = [
        module
        for module in model.modules()
        if type(module).__name__.endswith("Attention")
        and "output_attentions" in inspect.signature(module.forward).parameters
        and "ALL_ATTENTION_FUNCTIONS" not in inspect.unwrap(module.forward).__code__.co_names
        and (hasattr(module, "head_dim") or hasattr(module, "attention_head_size"))
    ]
    for module in own:
        module.register_forward_hook(_watch_own_attention, with_kwargs=True)
    return model.eval(), {"output_attentions": True} if own else {}


@torch.no_grad()
def recurrent_state(folder):
    """The elements that one recurrent layer needs from its past: convolved, and recurrent."""
    model, _ = _build(transformers.AutoConfig.from_pretrained(folder))
    cache = model(**_inputs(model), use_cache=True).past_key_values
    layer = next(one for one in cache.layers if getattr(one, "conv_states", {}).get(0) is not None)
    convolved, recurrent = layer.conv_states[0], layer.recurrent_states[0]
    # transformers keeps a whole kernel's width, of which the oldest column is never read again.
    return convolved[..., 1:].numel(), 0 if recurrent is None else recurrent.numel()


@torch.no_grad()
def observe(folder):
    """Run the model with random weights, and count its attention layers by what they ask for."""
    model, options = _build(transformers.AutoConfig.from_pretrained(folder))
    parts = [model]
    if vision := getattr(model.config, "vision_config", None):
        base = model.base_model
        tower = next(part for part in base.modules() if getattr(part, "config", None) is vision)
        parts = [tower, getattr(base, "text_model", base)]
    for part in parts:
        part(**_inputs(part), **options)

    found = Counter(module.seen for module in model.modules() if "seen" in vars(module))
    for module in model.modules():
        # What a server caches for a latent layer.
        if hasattr(module, "kv_a_proj_with_mqa") and module.seen.causal:
            size = module.kv_a_proj_with_mqa.out_features
            traits = module.seen.traits | {"mla"}
            sizes = {"kv_heads": 1, "head_size": size, "value_size": module.kv_b_proj.in_features}
            found[module.seen._replace(**sizes, traits=traits)] += 1
    return found
