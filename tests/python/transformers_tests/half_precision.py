"""bfloat16 checks that run alike on the CPU and on a GPU.

Rounding builds up over layers, so no fixed tolerance is both safe and telling. Regard's distance
from a float32 run is instead held to a small multiple of that of transformers' own bfloat16
attention.
"""

import copy
from dataclasses import dataclass

import torch
import transformers

import regard.transformers

from .models import DECODERS, MODELS
from .support import SMALL, batch, build, llama, masked

DRIFT_FACTOR = 1.5
LARGEST_USEFUL_DRIFT = 0.1  # Beyond this, rounding could hide a fault.


@dataclass
class Drift:
    ours: float
    baseline: float
    calls: list

    def check(self, backend, count):
        assert [call.backend for call in self.calls] == [backend] * count
        self.check_error()

    def check_error(self):
        assert not masked(self.calls)
        assert self.baseline < LARGEST_USEFUL_DRIFT
        assert self.ours <= DRIFT_FACTOR * self.baseline


@torch.no_grad()
def measure(model, forward, regard_forward=None, baseline="sdpa", **backends):
    model = model.to(torch.bfloat16)
    model.set_attn_implementation(baseline)
    exact = forward(copy.deepcopy(model).float())
    rounded = forward(model)
    with regard.transformers.record() as calls:
        ours = (regard_forward or forward)(regard.transformers.enable(model, **backends))
    errors = [((x.float() - exact).norm() / exact.norm()).item() for x in (ours, rounded)]
    return Drift(*errors, calls)


def images(config, grids, device="cpu"):
    """Patches and their grid. Each frame has a mean of its own, so mixing frames shows."""
    generator = torch.Generator(device).manual_seed(2)
    width = config.in_channels * config.temporal_patch_size * config.patch_size**2

    def normal(rows):
        return torch.randn(rows, width, generator=generator, device=device)

    frames = [normal(h * w) + normal(1) for count, h, w in grids for _ in range(count)]
    return torch.cat(frames).bfloat16().float(), torch.tensor(grids, device=device)


@torch.no_grad()
def qwen3_tower_drift(grids, device, regard_keywords=None, **settings):
    tower = build(transformers.Qwen3VLVisionModel, device, **settings)
    for block in tower.blocks:  # As initialised, attention is nearly an average of the values.
        block.attn.qkv.weight[: 2 * tower.config.hidden_size] *= 2
    patches, grid = images(tower.config, grids, device)

    def forward(model, **keywords):
        return model(patches, grid, **keywords).last_hidden_state

    return measure(tower, forward, lambda model: forward(model, **regard_keywords or {}))


# Heads of 64, and rows that end within, on and past a tile of keys.
WIDE = {"hidden_size": 256, "initializer_range": 0.08}
LENGTHS = (150, 128, 37, 1)


def padded_bert_drift(device):
    model = build(transformers.BertModel, device, **SMALL | WIDE)
    inputs = batch(*(("x" * length).ljust(150, ".") for length in LENGTHS), device=device)
    real = inputs["attention_mask"].bool()
    return measure(model, lambda model: model(**inputs).last_hidden_state[real])


def left_padded_llama_drift(device):
    """A prompt, then one step from its cache: four calls in all."""
    model = llama(device=device, head_dim=64, **WIDE)
    inputs = batch(*(("x" * length + "x").rjust(151, ".") for length in LENGTHS), device=device)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]

    def forward(model):
        prompt = model(ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
        step = model(ids[:, -1:], attention_mask=mask, past_key_values=prompt.past_key_values)
        # The step is repeated so that the prompt's hundreds of rows do not drown its four.
        return torch.cat([prompt.logits[mask[:, :-1].bool()], step.logits[:, 0].repeat(16, 1)])

    return measure(model, forward)


def model_drift(name, device):
    """A padded batch through one of `MODELS`, and for a decoder one step more."""
    model = MODELS[name]().to(device)
    if name == "gpt-oss":  # PyTorch's grouped products have no float32 form on every device.
        model.set_experts_implementation("eager")
    inputs = batch(*(("x" * length + "x").rjust(151, ".") for length in LENGTHS), device=device)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]

    def forward(model):
        if name not in DECODERS:
            return model(**inputs)[0][mask.bool()]
        prompt = model(ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
        step = model(ids[:, -1:], attention_mask=mask, past_key_values=prompt.past_key_values)
        return torch.cat([prompt.logits, step.logits], 1)[mask.bool()]

    return measure(model, forward, baseline="eager")
