"""Pretrained models give the same embeddings and scores, from real tokens alone."""

import contextlib

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers_tests.support import DECODER, SMALL, batch, build

import regard
import regard.transformers
from regard.transformers._unpadding import unpad

from .support import assert_close, compare, masked, notices

TEXTS = ["Hi.", "The tide went out, and left the boats on the mud. " * 6, "", "Où est la gare ?"]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@contextlib.contextmanager
def rows_of_linear_layers(model):
    """How many tokens each of its widening layers was given."""
    rows, layers = [], [x for x in model.modules() if isinstance(x, torch.nn.Linear)]
    hooks = [
        layer.register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[:-1].numel()))
        for layer in layers
        if layer.out_features == max(x.out_features for x in layers)
    ]
    yield rows
    for hook in hooks:
        hook.remove()


@pytest.mark.parametrize(
    ("name", "layers", "biased"),
    [(MINILM, 6, False), ("sentence-transformers/all-mpnet-base-v2", 12, True)],
)
def test_embeddings(name, layers, biased):
    model = SentenceTransformer(name, device="cpu")
    for value in ("sentence_embedding", "token_embeddings"):
        calls = compare(model, lambda v=value: model.encode(TEXTS, output_value=v))
        assert (len(calls), masked(calls)) == (layers, layers * biased)
    regard.enable(model)
    with rows_of_linear_layers(model) as rows:
        model.encode(TEXTS)
    assert rows == [sum(map(len, model.tokenizer(TEXTS)["input_ids"]))] * layers


def test_a_cross_encoder():
    model = CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    pairs = [("Where are the boats?", text) for text in TEXTS if text]
    calls = compare(model, lambda: model.predict(pairs), backend="reference")
    assert [call.backend for call in calls] == ["reference"] * 6
    with rows_of_linear_layers(regard.enable(model)) as rows:
        model.predict(pairs)
    assert rows == [sum(len(model.tokenizer(*pair)["input_ids"]) for pair in pairs)] * 6


def test_a_wish_for_padding_is_honoured():
    model = SentenceTransformer(MINILM, device="cpu")
    model[0].unpad_inputs = False
    with rows_of_linear_layers(regard.enable(model)) as rows:
        model.encode(TEXTS)
    assert rows[0] == len(TEXTS) * max(map(len, model.tokenizer(TEXTS)["input_ids"]))


FAMILIES = {
    "BertModel": SMALL,
    "AlbertModel": SMALL | {"embedding_size": 16},
    "XLMRobertaModel": SMALL,
    "MPNetModel": SMALL,
    "DistilBertModel": {"vocab_size": 100, "dim": 64, "n_layers": 2, "n_heads": 4},
    "ModernBertModel": SMALL | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "Qwen3Model": DECODER,
    "Gemma3TextModel": DECODER | {"use_bidirectional_attention": True, "sliding_window": 4},
}


@pytest.mark.parametrize(
    ("rows", "packs"),
    [
        (("xxxxxxxxx", "xxx......", "xxxxxx..."), True),
        (("xxxxxxxxx", "......xxx", "..xxxxx.."), True),
        (("xxxxxxxxx", "x..xx...."), False),
    ],
    ids=["right", "left", "holes"],
)
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_family_without_its_padding(family, rows, packs, device, caplog):
    model = build(getattr(transformers, family), device, **FAMILIES[family])
    inputs = batch(*rows, device=device) | {"output_hidden_states": True}
    real, expected = inputs["attention_mask"].bool(), model(**inputs)
    unpad(regard.enable(model))
    with rows_of_linear_layers(model) as seen:
        actual = model(**inputs)
    assert not notices(caplog)
    assert seen[0] == (real.sum() if packs else real.numel())
    pairs = zip(actual.hidden_states, expected.hidden_states, strict=True)
    for ours, theirs in ((actual[0], expected[0]), *pairs):
        assert_close(ours[real], theirs[real], 1e-3)
    if "pooler_output" in expected:
        assert_close(actual.pooler_output[real[:, 0]], expected.pooler_output[real[:, 0]], 1e-3)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("T5EncoderModel", {"vocab_size": 100, "d_model": 32, "d_ff": 32, "num_layers": 2}),
        ("Lfm2Model", SMALL | {"num_key_value_heads": 2, "full_attn_idxs": [1]}),
    ],
)
@torch.no_grad()
def test_a_family_that_cannot_be_packed_keeps_its_padding(family, settings, caplog):
    model, inputs = build(getattr(transformers, family), **settings), batch("xxxxxx", "xx....")
    real, expected = inputs["attention_mask"].bool(), model(**inputs)[0]
    unpad(regard.enable(model))
    assert_close(model(**inputs)[0][real], expected[real])
    assert len(notices(caplog)) == 1
    assert f"{family} keeps its padding" in notices(caplog)[0]
