"""Times whole models with transformers' sdpa and with Regard, in turns.

The models are BERT-base and one shaped as Llama 3.2 1B, in bfloat16, with random weights. Exits
with 1 if their outputs disagree.
"""

import argparse
import copy
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

import regard.transformers
from whole_models import milliseconds, relative_difference, require_agreement, start

LLAMA = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "eos_token_id": None,
    "pad_token_id": 0,
}
TINY = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.08,
}


@dataclass(frozen=True)
class Case:
    """One job, as each implementation does it."""

    name: str
    sdpa: Callable[[], Tensor]
    ours: Callable[[], Tensor]


def build(model_class: Any, settings: dict[str, Any], device: str) -> tuple[Any, Any]:
    """The model on sdpa, and a copy on Regard."""
    torch.manual_seed(0)
    with torch.device(device):
        model = model_class._from_config(
            model_class.config_class(**settings), dtype=torch.bfloat16, attn_implementation="sdpa"
        )
    return model.eval(), regard.transformers.enable(copy.deepcopy(model))


def right_padded(model: Any, rows: int, shortest: int, longest: int) -> tuple[Tensor, Tensor]:
    """Token ids and their mask, with lengths spread evenly."""
    lengths = torch.linspace(longest, shortest, rows).round()[torch.randperm(rows)]
    mask = torch.arange(longest) < lengths[:, None]
    ids = torch.randint(1, model.config.vocab_size, mask.shape) * mask
    return ids.to(model.device), mask.long().to(model.device)


def bert_cases(device: str, tiny: bool) -> Iterator[Case]:
    """sdpa has no call for packed sequences, so it runs the padded batch in both cases."""
    sdpa, ours = build(transformers.BertModel, TINY if tiny else {}, device)
    rows, shortest, longest = (4, 4, 32) if tiny else (64, 16, 512)
    ids, mask = right_padded(sdpa, rows, shortest, longest)
    row, position = mask.nonzero().unbind(1)
    offsets = torch.nn.functional.pad(mask.sum(1).cumsum(0), (1, 0)).int()
    packing = {"input_ids": ids[row, position][None], "position_ids": position[None]}
    packing |= {"token_type_ids": torch.zeros_like(position)[None]}
    packing |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}

    def padded(model: Any) -> Tensor:
        return model(ids, attention_mask=mask).last_hidden_state[row, position]

    def packed() -> Tensor:
        return ours(**packing, max_length_q=longest, max_length_k=longest).last_hidden_state[0]

    name = f"BERT, {rows} × {shortest}–{longest} tokens"
    yield Case(f"{name}, padded", partial(padded, sdpa), partial(padded, ours))
    yield Case(f"{name}, packed for Regard", partial(padded, sdpa), packed)


def fixed_token(ids: Tensor, scores: Tensor) -> Tensor:
    """Rounding may turn a near tie, after which two runs could not be compared."""
    forced = torch.zeros_like(scores)
    forced[:, 1 + ids.shape[1] % (scores.shape[1] - 1)] = 1
    return forced


def generate(model: Any, ids: Tensor, mask: Tensor, **settings: Any) -> Tensor:
    """The logits of the first step and the last."""
    logits = model.generate(
        ids,
        attention_mask=mask,
        do_sample=False,
        logits_processor=[fixed_token],
        return_dict_in_generate=True,
        output_logits=True,
        **settings,
    ).logits
    return torch.stack([logits[0], logits[-1]])


def llama_cases(device: str, tiny: bool) -> Iterator[Case]:
    """On a GPU, `generate` compiles the steps of a static cache."""
    settings = LLAMA | TINY | {"num_key_value_heads": 1} if tiny else LLAMA
    models = build(transformers.LlamaForCausalLM, settings, device)
    many, shortest, longest, new = (3, 4, 32, 3) if tiny else (16, 128, 1024, 64)
    for rows, cache in [(1, "dynamic"), (many, "dynamic"), (many, "static")]:
        ids, mask = (x.flip(1) for x in right_padded(models[0], rows, shortest, longest))
        job = partial(generate, ids=ids, mask=mask, max_new_tokens=new, cache_implementation=cache)
        lengths = longest if rows == 1 else f"{shortest}–{longest}"
        name = f"Llama, {rows} × {lengths} tokens and {new} new, {cache} cache"
        yield Case(name, *(partial(job, model) for model in models))


MODELS = {"bert": bert_cases, "llama": llama_cases}


def compare(case: Case, device: str, runs: int) -> float:
    """Prints a row, and returns the difference from sdpa."""
    with torch.compiler.set_stance("force_eager"), regard.transformers.record() as calls:
        case.ours()
    expected = case.sdpa()
    difference = relative_difference(case.ours(), expected)
    turns = [[milliseconds(job, device) for job in (case.sdpa, case.ours)] for _ in range(runs)]
    sdpa, ours = map(statistics.median, zip(*turns, strict=True))
    ran = ", ".join(sorted({call.backend for call in calls}))
    print(
        f"| {case.name} | {ran} | {sdpa:.1f} | {ours:.1f} | {sdpa / ours:.2f} | {difference:.4f} |",
        flush=True,
    )
    return difference


@torch.no_grad()
def main() -> None:
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    arguments = start(parser)
    print("| Job | Backend | sdpa, ms | Regard, ms | Ratio | Relative difference |")
    print("| --- | --- | --: | --: | --: | --: |")
    differences = [
        compare(case, arguments.device, arguments.runs)
        for name in arguments.models
        for case in MODELS[name](arguments.device, arguments.tiny)
    ]
    require_agreement(differences)


if __name__ == "__main__":
    main()
