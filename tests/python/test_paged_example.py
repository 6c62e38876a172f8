"""examples/paged_decoding.py, beside the same model with no cache."""

import runpy
from pathlib import Path

import torch
from conformance.test_new_tokens import turned

SCRIPT = Path(__file__).parents[2] / "examples" / "paged_decoding.py"


def last_logits(model, tokens, example):
    heads, kv_heads, size = (example[name] for name in ("HEADS", "KV_HEADS", "SIZE"))
    x = model.embedding[tokens].double()
    for projection in model.projections:
        q, k, v = (
            (x @ projection.double()).unflatten(1, (-1, size)).split([heads, kv_heads, kv_heads], 1)
        )
        arrays = turned(q, model.cos, model.sin), turned(k, model.cos, model.sin), v
        out = torch.nn.functional.scaled_dot_product_attention(
            *(array.transpose(0, 1) for array in arrays), is_causal=True, enable_gqa=True
        )
        x = x + out.transpose(0, 1).flatten(1)
    return x[-1] @ model.embedding.double().T / example["WIDTH"]


def test_each_answer_has_the_logits_of_its_whole_text(device):
    example = runpy.run_path(str(SCRIPT))
    torch.manual_seed(0)
    with torch.device(device):
        model, answers, logits = example["serve"](torch.float32)
    assert len(answers.unique(dim=0)) == example["ANSWERS"]
    want = torch.stack([last_logits(model, tokens, example) for tokens in answers])
    torch.testing.assert_close(logits.double(), want, rtol=0, atol=1e-5)


def test_it_prints_its_answers(capsys):
    example = runpy.run_path(str(SCRIPT), run_name="__main__")
    _, *answers = capsys.readouterr().out.splitlines()
    assert [len(line.split()) for line in answers] == [example["NEW_TOKENS"]] * example["ANSWERS"]
