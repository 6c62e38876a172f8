"""Configs as people save them, damaged ones, and architectures that are not known."""

import json
import re
import sys
import types

import numpy as np
import pytest
from safetensors.numpy import save_file

from regard._models import load_model
from regard._models.source import MAX_BYTES, MAX_DEPTH

from .configs import BAMBA, BERT, DEEPSEEK_V3, GEMMA3, GPT_OSS, LLAMA, QWEN3_VL, WHISPER

pytestmark = pytest.mark.usefixtures("no_hub")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends(save, encoding, newline):
    expected = load_model(save(GEMMA3))
    text = json.dumps(GEMMA3 | {"_name_or_path": "modèle"}, indent=2, ensure_ascii=False)
    assert load_model(save(text.replace("\n", newline).encode(encoding))) == expected


def test_a_folder_stands_for_its_config(save, tmp_path, monkeypatch):
    expected = load_model(save(LLAMA))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_model(str(tmp_path)) == load_model("~") == expected


@pytest.mark.parametrize(
    "change",
    [
        {"head_dim": None, "sliding_window": None, "architectures": None, "auto_map": None},
        {"vision_config": None, "rope_scaling": None, "layer_types": None},
        {"hidden_size": 4096.0},
        {"time_step_limit": [0.0, float("inf")]},
        {"dtype": None},
        {"dtype": "bfloat16", "torch_dtype": "float32"},
        {"torch_dtype": "torch.bfloat16"},
        {"quantization_config": {"quant_method": "fp8", "config_groups": {"a": {"b": 8}}}},
    ],
)
def test_changes_that_mean_nothing(save, change):
    expected = load_model(save(LLAMA))
    assert load_model(save(LLAMA | change)) == expected


@pytest.mark.parametrize(
    ("config", "dtype", "note"),
    [
        (QWEN3_VL, "bfloat16", None),
        (QWEN3_VL | {"dtype": "float16"}, "float16", None),
        (BERT, "float32", "gives no dtype"),
        (BERT | {"torch_dtype": "auto"}, "float32", "gives no dtype"),
        (BERT | {"torch_dtype": "float32"}, "float32", "give --dtype"),
    ],
)
def test_the_dtype(save, config, dtype, note):
    model = load_model(save(config))
    assert {layer.config.dtype for layer in model.layers} == {dtype}
    assert [note in text for text in model.notes] == ([True] if note else [])


def test_an_encoders_position_embedding_type(save):
    for kind, expected in [("absolute", (0, 0)), ("relative_key", (1, 0)), ("alibi", (0, 1))]:
        (layer,) = load_model(save(BERT | {"position_embedding_type": kind})).layers
        assert (layer.config.has_mask, layer.config.has_alibi) == expected


def nested(depth):
    return b'{"a":' * depth + b"1" + b"}" * depth


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (b"", "line 1, column 1: not JSON at the end of the file"),
        (
            b'{\r\n  "model_type": "llama",\r\n  // tuned\r\n}',
            'line 3, column 3: not JSON at "// tuned"',
        ),
        (b'{"model_type": "caf\xe9"}', "can't decode byte 0xe9 in position 19"),
        (b"version https://git-lfs", "line 1, column 1: not JSON"),
        (b"[1, 2]", "holds [1, 2]; a config is a JSON object"),
        pytest.param(b" " * (MAX_BYTES + 1), "is over 8 MiB", id="large"),
        pytest.param(nested(MAX_DEPTH + 1), "nested more than 32 levels", id="deep"),
        pytest.param(nested(10**5), "not JSON: maximum recursion", id="very deep"),
        (LLAMA | {f"part{n}": LLAMA for n in range(40)}, "part32 follows 32 other nested"),
        (LLAMA | {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000; it must be"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads is 0; it must be"),
        (LLAMA | {"num_attention_heads": "32"}, 'num_attention_heads is "32"; it must be'),
        (LLAMA | {"num_attention_heads": True}, "num_attention_heads is true; it must be"),
        (LLAMA | {"hidden_size": float("nan")}, "hidden_size is NaN; it must be"),
        (LLAMA | {"num_key_value_heads": 5}, "num_key_value_heads is 5; it must divide the 32"),
        (LLAMA | {"n_head": 16}, "num_attention_heads is 32; n_head, which means the same, is 16"),
        (LLAMA | {"head_dim": 2048}, "for the full layers, head_size is 2048; it must be 1 to"),
        (LLAMA | {"torch_dtype": "int8"}, 'torch_dtype is "int8"; attention cannot run in that'),
        (LLAMA | {"dtype": "\ud800"}, "attention cannot run in that"),
        (LLAMA | {"model_type": 3}, "model_type is 3; it must be a string"),
        (GEMMA3 | {"text_config": "llama"}, 'text_config is "llama"; it must be a JSON object'),
        (GEMMA3 | {"text_config": {"head_dim": -1}}, "text_config.head_dim is -1; it must be"),
        (GPT_OSS | {"layer_types": ["full_attention"]}, "it has 1 entries for 24 layers"),
        (GPT_OSS | {"layer_types": ["\x1bnew"] * 24}, 'entry 0, "\\u001bnew", is not one of'),
        (BAMBA | {"attn_layer_indices": None}, "none of this model's layers is an attention"),
        (WHISPER | {"is_causal": False}, "is_causal is false; these layers are understood only"),
        ({"model_type": "encoder-decoder"}, "encoder is missing"),
        ({}, "there is no model_type, and no key counts attention heads"),
        ({"model_type": "mamba", "hidden_size": 768}, 'model_type "mamba" is not known, and no'),
        (BERT | {"model_type": "new", "architectures": []}, "no key tells its attention"),
    ],
)
def test_an_error_has_the_file_the_place_and_the_cause(save, config, words):
    path = save(config)
    with pytest.raises(ValueError, match=f"^{re.escape(path)}.*{re.escape(words)}"):
        load_model(path)


def test_nesting_up_to_the_limit_is_read(save):
    assert load_model(save(LLAMA | json.loads(nested(MAX_DEPTH)))).layers[0].count == 32


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (".", "config.json: No such file"),
        ("gone.json", "gone.json: No such file"),
        ("models/owner/name", "models/owner/name: No such file"),
        ("", "the model is ''"),
        ("owner/name", "pip install 'regard[hub]'"),
    ],
)
def test_a_model_that_is_not_there(name, words):
    with pytest.raises(ValueError, match=re.escape(words)):
        load_model(name)


def test_a_name_on_the_hub(save, monkeypatch):
    def download(name, file):
        if (name, file) != ("owner/name", "config.json"):
            raise OSError("404\n\nRepository Not Found")
        return save(LLAMA)

    hub = types.SimpleNamespace(hf_hub_download=download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    assert load_model("owner/name") == load_model(save(LLAMA))
    with pytest.raises(ValueError, match=r"owner/other is not a file or folder.*404 Repository"):
        load_model("owner/other")


@pytest.mark.parametrize(
    ("config", "note"),
    [
        (LLAMA | {"sliding_window": 64}, "sliding_window is 64, but is not read for llama"),
        (BERT | {"head_dim": 32}, "head_dim is 32, but is not read for bert"),
        (GEMMA3, "text_config.head_dim=256"),
        ({"model_type": "gemma3"}, "there is no vision_config"),
        (LLAMA | {"auto_map": {"AutoModel": "own.Own"}}, "transformers' llama is assumed"),
        (LLAMA | {"vision_config": {"width": 8}}, "vision_config is left out"),
        (b'{"model_type": "bert", "model_type": "llama"}', 'last value is taken: ["model_type"]'),
    ],
)
def test_what_is_assumed_is_noted(save, config, note):
    model = load_model(save(config))
    assert note in "\n".join(model.notes)
    assert not any(layer.guessed for layer in model.layers)


@pytest.mark.parametrize("known", [LLAMA, BERT, WHISPER, DEEPSEEK_V3, QWEN3_VL])
def test_an_unknown_type_is_a_marked_guess(save, known):
    expected = load_model(save(known)).layers
    model = load_model(save(known | {"model_type": "new"}))
    assert {layer.config for layer in model.layers} == {layer.config for layer in expected}
    assert all(layer.guessed for layer in model.layers)
    assert 'model_type "new" is not known' in "\n".join(model.notes)


NEW = LLAMA | {"model_type": "new"}
DIFFUSERS = {"num_attention_heads": 24, "attention_head_dim": 128, "num_layers": 5, "patch_size": 1}


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (NEW | {"attention_sink": True}, "attention_sink"),
        (
            NEW | {"sliding_window": 128, "hybrid_layer_pattern": [0, 1] * 16, "v_head_dim": 96},
            "hybrid_layer_pattern, v_head_dim",
        ),
        (NEW | {"attention_window_size": 64}, "attention_window_size"),
        (DIFFUSERS | {"hidden_size": 3072, "num_single_layers": 20}, "num_single_layers"),
    ],
)
def test_a_guess_that_would_ignore_keys_is_refused(save, config, keys):
    with pytest.raises(ValueError, match=f"not understood: {keys}; describe a layer"):
        load_model(save(config))


@pytest.mark.parametrize(
    "more",
    [
        {"v_head_dim": 128},
        {"mlp_layer_types": ["dense", "sparse"] * 16},
        {"hybrid_layer_pattern": [0] * 32},
        {"layer_types": ["full_attention"] * 32, "sliding_window_pattern": 4, "sliding_window": 9},
        {"sliding_window_size": 64, "use_sliding_window": False},
    ],
)
def test_a_guess_stands_beside_keys_that_agree_with_it(save, more):
    expected = load_model(save(NEW)).layers
    assert load_model(save(NEW | more)).layers == expected


def test_the_weights_give_the_dtype_that_the_config_lacks(save, tmp_path):
    weights = {"a": np.zeros(1, np.int64), "b": np.zeros(2, np.float16)}
    save_file(weights, tmp_path / "model.safetensors")
    assert load_model(save(BERT)).layers[0].config.dtype == "float16"
    (tmp_path / "model.safetensors").write_text("version https://git-lfs")
    assert load_model(save(BERT)).layers[0].config.dtype == "float32"


@pytest.mark.parametrize(
    ("config", "guessed"),
    [
        (LLAMA | {"architectures": ["LlamaBidirectionalModel"]}, {"full": True}),
        (LLAMA | {"architectures": ["LlamaModel", "LlamaBidirectionalModel"]}, {"full": True}),
        (LLAMA | {"vision_config": GEMMA3["vision_config"]}, {"vision": True, "full": False}),
        (
            {"model_type": "llava", "text_config": LLAMA | {"model_type": "new"}},
            {"vision": False, "text full": True},
        ),
    ],
)
def test_only_the_unknown_parts_are_guesses(save, config, guessed):
    assert {layer.name: layer.guessed for layer in load_model(save(config)).layers} == guessed
