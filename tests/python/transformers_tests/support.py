"""Small random models, batches, and comparisons with transformers' own attention."""

import copy

import torch
import transformers

import regard.transformers

VOCABULARY = 100
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # The default leaves attention so flat that a wrong score is unseen.
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODER = SMALL | {"num_key_value_heads": 2, "head_dim": 16}


def build(model_class, device="cpu", **settings):
    torch.manual_seed(0)
    with torch.device(device):
        return model_class(model_class.config_class(**settings)).eval()


def llama(**settings):
    return build(transformers.LlamaForCausalLM, **DECODER | settings)


def pair(model):
    """The model on eager attention, and a copy on Regard."""
    ours = regard.transformers.enable(copy.deepcopy(model))
    model.set_attn_implementation("eager")
    return model, ours


def batch(*rows, device="cpu"):
    """Random tokens laid out by strings such as `..xxx`, where a dot is padding."""
    mask = torch.tensor([[int(mark == "x") for mark in row] for row in rows])
    ids = torch.randint(2, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.to(device)}


def assert_close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@torch.no_grad()
def compare_forward(eager, ours, inputs, real=None):
    """Compares the first output, at real tokens, and returns what Regard ran."""
    if real is None:
        real = inputs["attention_mask"].bool()
    with regard.transformers.record() as calls:
        actual = ours(**inputs)[0]
    assert calls
    assert actual.isfinite().all()
    assert_close(actual[real], eager(**inputs)[0][real])
    return calls


def compare_generation(eager, ours, inputs, tolerance=2e-4, **settings):
    """Compares the tokens and each step's logits, and returns what Regard ran."""
    settings = {"max_new_tokens": 6, "do_sample": False} | settings
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    with regard.transformers.record() as calls:
        actual = ours.generate(**inputs, **settings)
    expected = eager.generate(**inputs, **settings)
    assert calls
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), tolerance)
    return calls


def masked(calls):
    """How many of the calls were given a dense mask."""
    return sum(call.config.has_mask for call in calls)


def spy_on(name, monkeypatch):
    """The keywords of each later call to a function of Regard."""
    calls, function = [], getattr(regard, name)

    def noted(*args, **keywords):
        calls.append(keywords)
        return function(*args, **keywords)

    monkeypatch.setattr(regard, name, noted)
    return calls
