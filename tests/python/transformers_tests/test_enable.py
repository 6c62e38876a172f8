"""Switching a model to Regard, and the errors for one that cannot be switched."""

import pytest
import torch
import transformers

import regard
import regard.transformers

from .support import SMALL, assert_close, batch, build, llama, pair

INPUTS = batch("xxxx", ".xxx")


def backends_of(model, **inputs):
    with torch.no_grad(), regard.transformers.record() as calls:
        model(**inputs)
    return [call.backend for call in calls]


def test_a_forced_backend_belongs_to_one_model_until_it_is_enabled_again():
    forced = regard.transformers.enable(llama(), backend="reference")
    assert backends_of(forced, **INPUTS) == ["reference"] * 2
    assert backends_of(regard.transformers.enable(llama()), **INPUTS) == ["cpu"] * 2
    assert backends_of(regard.transformers.enable(forced), **INPUTS) == ["cpu"] * 2


def test_a_forced_backend_that_does_not_fit_raises():
    model = regard.transformers.enable(llama().double(), backend="cpu")
    with pytest.raises(regard.Unsupported, match="float64"):
        model(**INPUTS)


@pytest.mark.parametrize("argument", ["backend", "vision_backend"])
def test_an_unknown_backend_lists_the_known_ones(argument):
    model = llama()
    with pytest.raises(ValueError, match=f"^{argument} is 'fastest'.*reference"):
        regard.transformers.enable(model, **{argument: "fastest"})
    assert model.config._attn_implementation == "sdpa"


def test_vllms_names_are_understood():
    model = regard.transformers.enable(llama(), backend="Cpu_Attn")
    with regard.transformers.record() as calls:
        model(torch.ones(1, 3, dtype=torch.long))
    assert {(call.backend, call.forced_by) for call in calls} == {("cpu", "backend")}


def test_only_a_module_can_be_enabled():
    with pytest.raises(TypeError, match="model is a str"):
        regard.transformers.enable("distilbert/distilgpt2")


@pytest.mark.parametrize("name", ["MPNetModel", "BloomModel", "GPTNeoModel"])
def test_a_model_with_its_own_attention_is_refused(name):
    model_class = getattr(transformers, name)
    settings = SMALL | (
        {"attention_types": [[["global"], 2]], "num_layers": 2} if "Neo" in name else {}
    )
    with pytest.raises(ValueError, match=f"{name} cannot use Regard"):
        build(model_class, **settings, attn_implementation="regard")
    with pytest.raises(ValueError, match=f"{name} cannot use Regard"):
        regard.transformers.enable(build(model_class, **settings))


def test_a_part_with_its_own_attention_is_named_and_left_alone():
    parts = torch.nn.ModuleList([llama(), build(transformers.BloomModel, **SMALL)])
    with pytest.warns(UserWarning, match="run without Regard: BloomAttention"):
        regard.transformers.enable(parts)
    assert [part.config._attn_implementation for part in parts] == ["regard", "eager"]


def test_a_saved_model_does_not_need_regard(tmp_path):
    regard.transformers.enable(llama(), backend="reference").save_pretrained(tmp_path)
    assert "regard" not in (tmp_path / "config.json").read_text()


def test_forward_needs_no_no_grad_and_backward_is_refused():
    eager, ours = pair(llama())
    logits = ours(**INPUTS).logits
    assert_close(logits[0], eager(**INPUTS).logits[0])
    with pytest.raises(RuntimeError, match="no backward"):
        logits.sum().backward()


@torch.no_grad()
def test_autocast_gives_regard_one_dtype():
    eager, ours = pair(llama())
    with torch.autocast("cpu", torch.bfloat16), regard.transformers.record() as calls:
        actual = ours(**INPUTS).logits[0]
    expected = eager(**INPUTS).logits[0]
    assert [call.config.dtype for call in calls] == ["bfloat16"] * 2
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_records_nest_and_close():
    model = regard.transformers.enable(llama())
    with regard.transformers.record() as outer:
        model(**INPUTS)
        assert len(backends_of(model, **INPUTS)) == 2
    model(**INPUTS)
    assert len(outer) == 4


def test_a_tower_whose_config_holds_a_vocabulary_is_still_a_tower():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.PixtralVisionConfig(**sizes, intermediate_size=8, vocab_size=32000)
    tower = regard.enable(transformers.PixtralVisionModel(config).eval())
    with torch.no_grad(), regard.record() as calls:
        tower(torch.randn(2, 3, 32, 32), [(32, 32), (16, 32)])
    assert [(call.config.vision, call.config.has_mask) for call in calls] == [(True, False)]
