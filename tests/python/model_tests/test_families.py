"""Each family's layers are those of the model that transformers builds from the same file."""

import copy
import json
import re
from collections import Counter

import pytest
import transformers
from transformers.models.auto import modeling_auto

from regard._models import load_model
from regard._models.composites import COMPOSITES
from regard._models.families import FAMILIES

from .observe import Seen, observe, recurrent_state
from .small import small_config

pytestmark = pytest.mark.usefixtures("by_keys")

EVERYDAY = [
    "bamba",
    "bert",
    "deepseek_v3",
    "deepseek_v32",
    "gemma3",
    "gpt_oss",
    "llama",
    "modernbert",
    "qwen2_5_vl",
    "qwen3_vl",
    "whisper",
]
# A type that is only ever nested is run as a part of its composite.
_NESTED = {part.model_type for parts in COMPOSITES.values() for part in parts.values()}
RUNNABLE = [
    name
    for name in (*FAMILIES, *COMPOSITES)
    if name in EVERYDAY
    or name not in _NESTED
    or not re.search("_(text|vision)", name)
    or name == "gemma3_text"
]


def by_cost(names):
    return [
        pytest.param(name, marks=() if name in EVERYDAY else pytest.mark.slow) for name in names
    ]


def predicted(model):
    found = Counter()
    for layer in model.layers:
        config = layer.config
        traits = {
            "cross": config.attn_type == "encoder_decoder",
            "prefix": config.use_mm_prefix,
            "softcap": config.has_softcap,
            "sink": config.has_sink,
            "sparse": config.use_sparse,
            "mla": config.use_mla,
            "bias": config.has_alibi or config.has_mask,
        }
        if model.model_type == "mllama":  # Its masks hide nothing when an image fills its tiles.
            traits["bias"] = False
        split = re.search(r"(\d+) \w+ is passed as a sequence", layer.detail)
        sizes = (config.num_heads, config.num_kv_heads, config.head_size, config.value_size)
        names = frozenset(name for name in traits if traits[name])
        seen = Seen(*sizes, config.causal, layer.window, split and int(split[1]), names)
        found[seen] += layer.count
    return found


@pytest.mark.parametrize("model_type", by_cost(RUNNABLE))
def test_layers_are_those_that_transformers_runs(save, tmp_path, model_type):
    model = load_model(save(small_config(model_type)))
    assert predicted(model) == observe(tmp_path)
    assert not any(layer.guessed for layer in model.layers)

    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    saved_again = load_model(str(tmp_path))
    assert saved_again.layers == model.layers
    assert {note for note in saved_again.notes if "is not read" in note} <= set(model.notes)


@pytest.mark.parametrize("model_type", by_cost([*FAMILIES, *COMPOSITES]))
def test_defaults_are_those_of_transformers(save, tmp_path, model_type):
    given = {"model_type": model_type}
    if model_type.endswith("encoder-decoder"):
        given |= {"encoder": {"model_type": "vit"}, "decoder": {"model_type": "gpt2"}}
    elif model_type == "bamba":
        given["attn_layer_indices"] = [3]
    elif model_type == "granitemoehybrid":
        given["layer_types"] = ["mamba", "attention"] * 16
    bare = load_model(save(given)).layers
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert load_model(str(tmp_path)).layers == bare


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "architecture"),
    [
        ("t5", "T5EncoderModel"),
        ("t5", "T5ForTokenClassification"),
        ("whisper", "WhisperForAudioClassification"),
    ],
)
def test_an_encoder_saved_without_its_decoder(save, tmp_path, model_type, architecture):
    model = load_model(save(small_config(model_type) | {"architectures": [architecture]}))
    assert predicted(model) == observe(tmp_path)


_HYBRIDS = "bamba falcon_h1 granitemoehybrid jamba lfm2 nemotron_h qwen3_5_text qwen3_next"


@pytest.mark.parametrize("model_type", by_cost(_HYBRIDS.split()))
def test_a_hybrids_state_is_what_transformers_caches(save, tmp_path, model_type):
    state = load_model(save(small_config(model_type))).layers[0].state
    assert (state.convolution, state.recurrent) == recurrent_state(tmp_path)


@pytest.mark.slow
def test_every_other_model_type_is_a_marked_guess_or_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    outcomes = Counter()
    for model_type in set(transformers.CONFIG_MAPPING.keys()) - {*FAMILIES, *COMPOSITES}:
        try:
            transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
        except Exception:  # It has no defaults, or needs another library or the hub.
            continue
        saved = json.loads((tmp_path / "config.json").read_text())["model_type"]
        if saved in FAMILIES or saved in COMPOSITES:  # Another name for a known type.
            continue
        try:
            assert all(layer.guessed for layer in load_model(str(tmp_path)).layers), model_type
            outcomes["guessed"] += 1
        except ValueError as error:
            assert str(tmp_path) in str(error)
            outcomes["refused"] += 1
    assert outcomes["guessed"] > outcomes["refused"] > 0, outcomes


ALTERNATING = ["sliding_attention", "full_attention"] * 3 + ["full_attention"]
CHANGES = {
    "head_dim": {"head_dim": 32},
    "no head_dim": {"head_dim": None},
    "key heads": {"num_key_value_heads": 1},
    "no key heads": {"num_key_value_heads": None},
    "window": {"sliding_window": 7},
    "window on": {"sliding_window": 7, "use_sliding_window": True},
    "window off": {"sliding_window": 7, "use_sliding_window": False},
    "no window": {"sliding_window": None},
    "pattern": {"sliding_window": 7, "sliding_window_pattern": 3},
    "listed": {"sliding_window": 7, "use_sliding_window": True, "layer_types": ALTERNATING},
    "softcap": {"attn_logit_softcapping": 30.0},
    "no softcap": {"attn_logit_softcapping": None},
    "not causal": {"is_causal": False},
    "bidirectional": {"use_bidirectional_attention": True},
    "all ways": {"use_bidirectional_attention": "all"},
    "images both ways": {"use_bidirectional_attention": "vision"},
    "shared keys": {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "decoder": {"is_decoder": True},
    "cross": {"is_decoder": True, "add_cross_attention": True},
    "alibi": {"alibi": True},
    "many queries": {"multi_query": False},
    "new falcon": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "relative": {"relative_attention": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", RUNNABLE)
def test_optional_keys_act_as_in_transformers(save, tmp_path, model_type):
    compared, wrong = 0, {}
    for name, change in CHANGES.items():
        for part in [key for key in COMPOSITES.get(model_type, ()) if "_config" in key] or [None]:
            config = copy.deepcopy(small_config(model_type))
            (config[part] if part else config).update(change)
            path = save(config)
            try:
                seen = observe(tmp_path)
            except Exception:  # transformers cannot build or run it, so it is nobody's model.
                continue
            try:
                found = predicted(load_model(path))
            except ValueError as error:
                assert re.search("only when they are causal|which means the same", str(error))
                continue
            compared += 1
            # Whisper takes that key as its encoder's heads; the reader notes that it does not.
            if found != seen and (model_type, name) != ("whisper", "key heads"):
                wrong[name, part] = (found, seen)
    assert compared >= len(CHANGES) // 2
    assert not wrong


@pytest.mark.slow
def test_each_of_transformers_classes_is_a_known_architecture(save):
    tables = [table for name, table in vars(modeling_auto).items() if name.endswith("_NAMES")]
    checked = set()
    for table in tables:
        for model_type in table.keys() & {*FAMILIES, *COMPOSITES}:
            names = table[model_type]
            for name in [names] if isinstance(names, str) else names:
                if name.endswith("Config") or name in checked:
                    continue
                checked.add(name)
                config = small_config(model_type) | {"architectures": [name]}
                assert not any(layer.guessed for layer in load_model(save(config)).layers), name
    assert {"GPT2LMHeadModel", "Qwen2_5_VLForConditionalGeneration"} <= checked
