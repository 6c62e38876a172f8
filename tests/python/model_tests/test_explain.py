"""`regard explain`."""

import json
import subprocess
import sys

import pytest

import regard
from regard._cli import main

from . import configs

pytestmark = pytest.mark.usefixtures("no_hub")

ENCODER_ONLY = {"attn_type": "encoder_only"}
VISION = {"attn_type": "encoder", "vision": True}
GEMMA = {"num_kv_heads": 4, "use_mm_prefix": True}
SINKS = {"num_kv_heads": 8, "has_sink": True}
LATENT = {"value_size": 512, "num_kv_heads": 1, "use_mla": True}
SPARSE = {"use_sparse": True}
# Name: count, heads, head size, window, and the other fields.
LAYERS = {
    "BERT": {"encoder_only": (12, 12, 64, None, ENCODER_ONLY)},
    "MODERNBERT": {
        "encoder_only": (8, 12, 64, None, ENCODER_ONLY),
        "encoder_only_sliding": (14, 12, 64, [64, 64], ENCODER_ONLY),
    },
    "WHISPER": {
        "encoder": (32, 20, 64, None, {"attn_type": "encoder"}),
        "decoder full": (4, 20, 64, None, {}),
        "decoder cross": (4, 20, 64, None, {"attn_type": "encoder_decoder"}),
    },
    "LLAMA": {"full": (32, 32, 128, None, {"num_kv_heads": 8})},
    "GEMMA3": {
        "vision": (27, 16, 72, None, VISION),
        "text sliding": (29, 8, 256, [1023, 0], GEMMA),
        "text full": (5, 8, 256, None, GEMMA),
    },
    "GPT_OSS": {"sliding": (12, 64, 64, [127, 0], SINKS), "full": (12, 64, 64, None, SINKS)},
    "DEEPSEEK_V3": {
        "latent": (61, 128, 576, None, LATENT),
        "latent_prefill": (61, 128, 192, None, {"value_size": 128}),
    },
    "DEEPSEEK_V32": {
        "latent": (61, 128, 576, None, LATENT | SPARSE),
        "latent_prefill": (61, 128, 192, None, {"value_size": 128} | SPARSE),
    },
    "BAMBA": {"full": (3, 32, 128, None, {"num_kv_heads": 8, "block_size": 528})},
    "QWEN2_5_VL": {
        "vision_windows": (28, 16, 80, None, VISION),
        "vision": (4, 16, 80, None, VISION),
        "text full": (28, 28, 128, None, {"num_kv_heads": 4}),
    },
    "QWEN3_VL": {
        "vision": (27, 16, 72, None, VISION),
        "text full": (36, 32, 128, None, {"num_kv_heads": 8}),
    },
}


def by_name(found):
    return {layer["name"]: layer for layer in found["layers"]}


@pytest.mark.parametrize("platform", ["cpu", "cuda:sm75", "cuda:sm90", "cuda:sm100"])
@pytest.mark.parametrize("model", LAYERS)
def test_each_layer_gets_the_selectors_answer(save, as_json, model, platform):
    path = save(getattr(configs, model))
    found = by_name(as_json("explain", path, "--platform", platform, "--dtype", "half"))
    assert list(found) == list(LAYERS[model])
    for name, (count, heads, size, window, fields) in LAYERS[model].items():
        config = regard.Config(head_size=size, num_heads=heads, has_window=bool(window), **fields)
        choice, layer = regard.select(config, platform), found[name]
        assert regard.Config(**layer["config"]) == config
        assert (layer["count"], layer["window"], layer["guessed"]) == (count, window, False)
        assert (layer["backend"], layer["report"]) == (choice.backend, str(choice))
        assert layer["alternatives"] == choice.alternatives
        for backend, reasons in choice.rejected.items():
            assert layer["rejected"][backend] == [{"code": r.code, "message": r} for r in reasons]


def test_the_text_has_each_layer_its_config_and_every_reason(save, as_json, capsys):
    arguments = ["explain", save(configs.GEMMA3), "--platform", "cuda:sm90"]
    layers = as_json(*arguments)["layers"]
    assert main(arguments) == 0
    text = capsys.readouterr().out
    assert "text sliding: 29 layers; window (1023, 0)\n  config: head_size=256 " in text
    assert ["vision", "27", "16", "72", "hopper"] in map(str.split, text.splitlines())
    reasons = [r["message"] for one in layers for rs in one["rejected"].values() for r in rs]
    assert reasons
    assert all(reason in text for reason in reasons)
    assert "guessed" not in text


def test_it_needs_neither_torch_nor_transformers(save):
    code = "import sys, runpy; sys.modules.update(torch=None, transformers=None); "
    command = [sys.executable, "-c", f"{code}runpy.run_module('regard')", "explain"]
    done = subprocess.run([*command, save(configs.LLAMA)], capture_output=True, text=True)
    assert (done.returncode, "full: 32 layers" in done.stdout) == (0, True)


def test_a_guess_is_marked_in_the_text_and_the_json(save, as_json, capsys):
    path = save(configs.LLAMA | {"model_type": "new"})
    assert as_json("explain", path)["layers"][0]["guessed"]
    assert main(["explain", path]) == 0
    text = capsys.readouterr().out
    assert "warning: Regard does not know" in text
    assert "full (guessed): 32 layers" in text


@pytest.mark.parametrize(
    "flags", [["--without", "hopper,cudnn"], ["--without=hopper", "--without=cudnn"]]
)
def test_without(save, as_json, flags):
    found = as_json("explain", save(configs.QWEN3_VL), "--platform", "cuda:sm90", *flags)
    assert found["without"] == ["hopper", "cudnn"]
    assert {"hopper", "cudnn"} <= set(by_name(found)["vision"]["rejected"])


def test_cache_flags_reach_only_layers_with_a_cache(save, as_json):
    flags = ["--block-size", "48", "--kv_cache_dtype=FP8_E5M2"]
    cached = {}
    for config in (configs.WHISPER, configs.QWEN3_VL, configs.DEEPSEEK_V3):
        for name, layer in by_name(as_json("explain", save(config), *flags)).items():
            fields = layer["config"]
            found = (fields["block_size"], fields["kv_cache_dtype"], fields["has_kv_scale"])
            assert found in [(48, "float8_e5m2", True), (None, fields["dtype"], False)]
            cached[name] = found[0] == 48
    assert [name for name in cached if not cached[name]] == ["encoder", "vision", "latent_prefill"]


def test_auto_is_the_models_own(save, as_json):
    path = save(configs.LLAMA)
    assert as_json("explain", path, "--dtype=auto", "--kv-cache-dtype=auto") == as_json(
        "explain", path
    )


SMALL_BAMBA = configs.BAMBA | {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "mamba_d_state": 16,
}


@pytest.mark.parametrize(
    ("config", "flags", "block_size", "note"),
    [
        # The state is 3 × (256 + 2 × 16) + 256 × 16 elements, which is 38.75 tokens of 2 × 64.
        (SMALL_BAMBA, [], 48, "taken as 48"),
        (SMALL_BAMBA, ["--kv-cache-dtype", "fp8"], 80, "taken as 80"),
        (configs.BAMBA, ["--block-size", "48"], 48, "raise the block size of 48 to 528"),
    ],
)
def test_a_hybrids_block_size(save, as_json, config, flags, block_size, note):
    found = as_json("explain", save(config), "--platform", "cuda:sm100", *flags)
    assert found["layers"][0]["config"]["block_size"] == block_size
    assert note in found["notes"][0]


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("--block-size 48 --dtype bf16", {"block_size": 48, "dtype": "bfloat16"}),
        ("--vision", VISION),
        ("--attn-type ENCODER_ONLY --window 8 8", ENCODER_ONLY | {"has_window": True}),
        ("--window 127 -1 --has-sink", {"has_window": True, "has_sink": True}),
        ("--attn-type decoder --no-causal", {"attn_type": "decoder", "causal": False}),
    ],
)
def test_fields_as_flags(as_json, flags, fields):
    found = as_json("explain", "--head-size", "64", *flags.split())
    assert found["file"] is None
    assert regard.Config(**found["layers"][0]["config"]) == regard.Config(head_size=64, **fields)


@pytest.mark.parametrize(
    "flag", ["--mm-encoder-attn-backend", "--override-mm-encoder-attn-backend"]
)
def test_each_backend_flag_forces_its_own_layers(save, as_json, flag):
    arguments = ["explain", save(configs.QWEN3_VL), "--platform", "cpu"]
    for flags, backends in [
        ([flag, "reference"], ["reference", "cpu"]),
        (["--attention-backend", "reference"], ["cpu", "reference"]),
    ]:
        assert [layer["backend"] for layer in as_json(*arguments, *flags)["layers"]] == backends


def test_vllms_names_are_explained(save, as_json, capsys):
    arguments = ["explain", save(configs.QWEN3_VL), "--platform", "cuda:sm100"]
    arguments += ["--attention-backend", "Triton_Attn", "--mm-encoder-attn-backend", "FLASHINFER"]
    assert [(one["backend"], one["forced_by"]) for one in as_json(*arguments)["layers"]] == [
        ("cudnn", "--mm-encoder-attn-backend"),
        ("cuda", "--attention-backend"),
    ]
    assert main(arguments) == 0
    text = capsys.readouterr().out
    for words in ("forced by --attention-backend", "TRITON_ATTN means cuda", "means cudnn"):
        assert words in text


def test_a_block_size_is_recommended_only_for_a_cache_without_one(save, as_json):
    def recommended(*flags):
        found = as_json("explain", save(configs.DEEPSEEK_V3), "--platform", "cpu", *flags)
        return [layer["recommended_block_size"] for layer in found["layers"]]

    assert (recommended(), recommended("--block-size", "48")) == ([16, None], [None, None])


def test_a_forced_backend_that_does_not_fit_is_reported_with_the_rest(save, refused):
    flags = ["--platform", "cuda:sm90", "--attention-backend", "cudnn", "--json"]
    printed = refused("explain", save(configs.GEMMA3), *flags)
    assert "no backend fits these layers: text sliding, text full" in printed.err
    layers = json.loads(printed.out)["layers"]
    assert [layer["backend"] for layer in layers] == ["hopper", None, None]
    assert layers[1]["rejected"]["cudnn"]


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        (None, "", "give a MODEL, or describe a layer"),
        (None, "--head-size 0", "head_size is 0"),
        (None, "--head-size 64 --window -2 0", "--window is (-2, 0)"),
        (None, "--head-size 64 --vision --attention-backend cpu", "use --mm-encoder-attn-backend"),
        (configs.LLAMA, "--head-size 64", "--head-size describes a layer"),
        (configs.LLAMA, "--block-size 0", "block_size is 0"),
        (configs.LLAMA, "--kv-cache-dtype int4", "kv_cache_dtype is 'int4'"),
        (configs.LLAMA, "--platform tpu", "platform is 'tpu'"),
        (configs.LLAMA, "--without xyz", "'xyz'"),
        (configs.LLAMA, "--attention-backend xyz", "'xyz'"),
        (configs.LLAMA, "--mm-encoder-attn-backend cpu", "no layer is vision's"),
        (configs.BERT, "--block-size 16", "has a KV cache"),
    ],
)
def test_bad_arguments(save, refused, config, flags, words):
    printed = refused("explain", *([save(config)] if config else []), *flags.split())
    assert (words in printed.err, printed.out) == (True, "")
