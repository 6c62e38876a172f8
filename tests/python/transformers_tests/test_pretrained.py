"""Pretrained models, loaded as a user would load them, against eager attention."""

from collections import Counter

import pytest
import torch
import transformers

import regard.transformers

from .support import assert_close, compare_forward, compare_generation, masked


def load(model_class, name):
    return [
        model_class.from_pretrained(name, attn_implementation=implementation, dtype=torch.float32)
        for implementation in ("eager", "regard")
    ]


def roles(calls):
    return Counter(call.config.attn_type for call in calls)


def test_bert_tags_a_padded_batch_without_a_dense_mask():
    name = "dslim/bert-base-NER"
    eager, ours = load(transformers.AutoModelForTokenClassification, name)
    texts = ["Paris", "The United Nations met in Geneva, far from New York.", "It rained in Oslo."]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    assert not inputs["attention_mask"].all()
    calls = compare_forward(eager, ours, inputs)
    assert roles(calls) == {"encoder_only": 12}
    assert not masked(calls)


def test_vit_classifies_as_eager_does():
    eager, ours = load(transformers.AutoModelForImageClassification, "google/vit-base-patch16-224")
    coarse = torch.randn(1, 3, 7, 7, generator=torch.Generator().manual_seed(0))
    pixels = torch.nn.functional.interpolate(coarse, size=224, mode="bilinear")
    calls = compare_forward(eager, ours, {"pixel_values": pixels}, real=...)
    assert roles(calls) == {"encoder": 12}
    assert all(call.config.vision for call in calls)


def test_whisper_encodes_and_generates_as_eager_does():
    name = "openai/whisper-tiny"
    eager, ours = load(transformers.WhisperForConditionalGeneration, name)
    seconds = torch.arange(32000) / 16000
    chirp = torch.sin(2 * torch.pi * 200 * seconds * (1 + seconds)).numpy()
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    features = extract(chirp, sampling_rate=16000, return_tensors="pt").input_features

    settings = {"language": "en", "min_new_tokens": 5, "max_new_tokens": 5}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    settings |= {"output_hidden_states": True}
    with regard.transformers.record() as calls:
        actual = ours.generate(features, **settings)
    expected = eager.generate(features, **settings)

    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.encoder_hidden_states[-1], expected.encoder_hidden_states[-1], 2e-3)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), 2e-3)
    assert roles(calls) == {"encoder": 4, "decoder": 4 * 5, "encoder_decoder": 4 * 5}
    assert not masked(calls)


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_t5_translates_a_padded_batch(cache):
    name = "google-t5/t5-small"
    texts = ["translate English to German: The house is small.", "translate English to French: Yes"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    models = load(transformers.AutoModelForSeq2SeqLM, name)
    calls = compare_generation(*models, inputs, 1e-3, cache_implementation=cache)
    assert {call.backend for call in calls} == {"cpu"}


@pytest.fixture(scope="module")
def gpt2():
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = ["Hello", "The capital of France is the city of", "One, two, three,"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    return *load(transformers.AutoModelForCausalLM, name), inputs


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_gpt2_generates_from_a_left_padded_batch(gpt2, cache):
    calls = compare_generation(*gpt2, cache_implementation=cache)
    assert roles(calls) == {"decoder": 6 * 6}
    assert all(call.config.has_padding for call in calls)
    assert not masked(calls)


@torch.no_grad()
def test_pad_ids_do_not_reach_real_tokens(gpt2):
    _, ours, inputs = gpt2
    real = inputs["attention_mask"].bool()
    logits = [
        ours(inputs["input_ids"].where(real, pad), attention_mask=real).logits for pad in (0, 1234)
    ]
    assert torch.equal(logits[0][real], logits[1][real])
    assert not torch.equal(logits[0][~real], logits[1][~real])
