"""A model that is built with no weights performs the attention of one that has them."""

import json
import subprocess
import sys
from collections import Counter

import diffusers
import pytest
import torch
import transformers
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import regard
from regard import _watch
from regard._cli import main
from regard._models import load_model

from . import configs
from .observe import observe
from .small import small_config
from .test_explain import LAYERS
from .test_families import EVERYDAY, RUNNABLE, predicted

# No rule knows these. The last two attend by themselves.
OTHERS = ["exaone4", "cohere2_moe", "umt5", "nomic_bert", "glm4_moe_lite", "granite_swa"]
OTHERS += ["codegen", "megatron-bert"]
EVERYDAY_TOO = [*EVERYDAY, *OTHERS, "bloom", "falcon", "llama4", "mpnet", "t5"]


def outline(model):
    return [
        (x.name, x.count, x.config.num_heads, x.config.num_kv_heads, x.config.head_size, x.window)
        for x in model.layers
    ]


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param(name, marks=() if name in EVERYDAY_TOO else pytest.mark.slow)
        for name in (*RUNNABLE, *OTHERS)
    ],
)
def test_layers_are_those_of_a_real_pass(save, tmp_path, model_type):
    model = load_model(save(small_config(model_type)))
    assert model.watched_in == f"transformers {transformers.__version__}"
    assert not any(layer.guessed for layer in model.layers)
    assert predicted(model) == observe(tmp_path)


@pytest.mark.parametrize("name", LAYERS)
def test_published_sizes_get_the_answer_of_their_rule(save, request, name):
    path = save(getattr(configs, name))
    watched = load_model(path)
    request.getfixturevalue("by_keys")
    read = load_model(path)
    assert (bool(watched.watched_in), read.watched_in) == (True, "")
    assert watched.layers == read.layers


@pytest.mark.parametrize(
    ("model_type", "layers"),
    [
        ("nemotron", [("full", 32, 48, 48, 128, None)]),
        ("deepseek_v4", [("full", 43, 64, 1, 512, None)]),
        (
            "longcat_flash",
            [("latent", 56, 64, 1, 576, None), ("latent_prefill", 56, 64, 64, 192, None)],
        ),
        ("gpt_neo", [("full", 12, 16, 16, 128, None), ("sliding", 12, 16, 16, 128, (255, 0))]),
    ],
)
def test_defaults_that_no_rule_reads(tmp_path, model_type, layers):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    assert outline(load_model(str(tmp_path))) == layers


def test_a_list_of_a_types_own_and_narrower_values(save):
    kinds = [
        "full_attention" if layer % 6 == 5 or layer == 0 else "sliding_attention"
        for layer in range(48)
    ]
    config = {"model_type": "mimo_v2_flash", "num_hidden_layers": 48, "layer_types": kinds}
    layers = load_model(save(config | {"head_dim": 192, "v_head_dim": 128})).layers
    found = [(x.kind, x.count, x.config.head_size, x.config.value_size) for x in layers]
    assert found == [("full", 9, 192, 128), ("sliding", 39, 192, 128)]


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is functional.scaled_dot_product_attention:
            q, k = args[:2] if args else (kwargs["query"], kwargs["key"])
            kind = "cross" if q.shape[2] != k.shape[2] else "encoder"
            self.seen[kind, q.shape[1], q.shape[3]] += 1
        return function(*args, **kwargs)


def flux():
    sizes = {"num_attention_heads": 3, "attention_head_dim": 16, "axes_dims_rope": (4, 6, 6)}
    model = diffusers.FluxTransformer2DModel(num_layers=5, num_single_layers=20, **sizes)
    texts, ids = torch.randn(1, 3, 4096), (torch.zeros(4, 3), torch.zeros(3, 3))
    return model, (torch.randn(1, 4, 64), texts, torch.randn(1, 768), torch.ones(1), *ids)


def unet():
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32, 64, 64), layers_per_block=1, attention_head_dim=(1, 2, 4, 4)
    )
    return model, (torch.randn(1, 4, 16, 16), 1, torch.randn(1, 3, 1280))


@pytest.mark.parametrize("make", [flux, unet])
def test_a_diffusers_model(tmp_path, make):
    model, inputs = make()
    model.save_config(tmp_path)
    with torch.no_grad(), Calls() as calls:
        model(*inputs)
    found = load_model(str(tmp_path))
    kinds = {(x.kind, x.config.num_heads, x.config.head_size): x.count for x in found.layers}
    assert kinds == calls.seen
    assert {(x.config.dtype, x.guessed) for x in found.layers} == {("float32", False)}


def test_the_config_is_the_one_that_the_loaded_model_asks_for(tmp_path):
    transformers.BertModel(transformers.BertConfig(**small_config("bert"))).save_pretrained(
        tmp_path
    )
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dtype": None}))
    model = regard.enable(transformers.AutoModel.from_pretrained(tmp_path))
    with torch.no_grad(), regard.record() as calls:
        model(torch.ones(1, 5, dtype=torch.long))
    assert {call.config for call in calls} == {x.config for x in load_model(str(tmp_path)).layers}


def test_it_says_when_enable_would_refuse(save):
    refusal = "regard.enable would refuse it: BloomModel cannot use Regard"
    assert refusal in "\n".join(load_model(save({"model_type": "bloom"})).notes)
    assert "enable" not in "\n".join(load_model(save(configs.BERT)).notes)


def test_a_models_own_code_is_never_run(save, tmp_path):
    (tmp_path / "own.py").write_text("open(__file__ + '.ran', 'w'); raise SystemExit")
    own = {"auto_map": dict.fromkeys(["AutoConfig", "AutoModel"], "own.Own")}
    text = small_config("llama") | own | {"attn_implementation": "someone/kernel"}
    for config in (
        text,
        text | {"model_type": "own"},
        {"model_type": "llava", "text_config": text},
    ):
        assert load_model(save(config | {"trust_remote_code": True})).layers[-1].count == 7
    assert not list(tmp_path.glob("*.ran"))


def test_layers_that_were_not_seen_are_named(save):
    model = load_model(save({"model_type": "led"}))
    assert "were not seen at work: 12 of LEDEncoderSelfAttention" in model.notes[0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"num_key_value_heads": 5}, "num_key_value_heads is 5; it must divide the 32"),
        ({"num_attention_heads": "32"}, 'num_attention_heads is "32"; it must be'),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000; it must be"),
        ({"head_dim": 2048}, "head_size is 2048; it must be"),
    ],
)
def test_a_config_that_cannot_run_is_an_error(save, change, words):
    with pytest.raises(ValueError, match=words):
        load_model(save(configs.LLAMA | change))


def test_the_command_needs_little_memory_for_a_huge_model(save):
    code = "import resource, sys; from regard._cli import main; main(sys.argv[1:]); "
    code += "print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"
    command = [sys.executable, "-c", code, "explain", save(configs.DEEPSEEK_V3), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    found, kilobytes = done.stdout.splitlines()
    assert (json.loads(found)["watched_in"][:12], done.stderr) == ("transformers", "")
    assert int(kilobytes) < 2 * 2**20


def test_bench_takes_a_model(save, capsys, refused):
    path = save(small_config("gemma2") | {"head_dim": 16})
    assert main(["bench", path, "--platform=cpu", "--max-seconds=0.01", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    names = ["sliding prompt", "sliding step", "full prompt", "full step"]
    assert [(row["workload"], row["dtype"]) for row in rows] == [(x, "float32") for x in names]
    assert all("has_softcap=True" in row["report"] for row in rows)

    assert main(["bench", path, "--platform=cpu", "--q-len=8", "--block-size=4", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [row["operations"] for row in rows] == [4 * 4 * 16 * seen for seen in (30, 36)]
    assert "--has-sink describes a layer" in refused("bench", path, "--has-sink").err
    assert "has a cache for it" in refused("bench", save(configs.BERT), "--fp8").err


def builds(config):
    """Whether transformers itself can make a model of it."""
    try:
        with torch.device("meta"):
            transformers.AutoModel.from_config(config)
    except Exception:
        return False
    return True


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_nine_in_ten_types_are_watched_whole(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    whole, others = [], []
    for model_type in transformers.CONFIG_MAPPING.keys():  # noqa: SIM118
        try:
            config = transformers.AutoConfig.for_model(model_type)
        except Exception:  # It has no default.
            continue
        seen = _watch.watch(json.loads(config.to_json_string()) | {"model_type": model_type})
        if seen.layers and not seen.failure and not any(x.guessed for x in seen.layers):
            whole.append(model_type)
        elif (seen.layers or seen.failure) and builds(config):
            others.append(model_type)
    assert len(whole) >= 9 * len(others), others
