"""Qwen-VL in bfloat16 against eager attention, through a forced backend, on any device."""

import torch

import regard.transformers

from . import qwen
from .half_precision import measure

STEPS = 4


def check_tower(family, backend, device):
    tower = qwen.tower(family).to(device)
    inputs = qwen.tower_inputs(tower, device=device)
    drift = measure(
        tower,
        lambda model: model(**inputs).last_hidden_state,
        baseline="eager",
        vision_backend=backend,
    )
    drift.check(backend, count=qwen.DEPTH)
    assert all(call.config.vision for call in drift.calls)


def _check_whole_model(model, forward, backend, passes):
    """The text model's calls are causal and padded, so it is forced only where those are served."""
    capabilities = regard.backends()[backend]
    serves_text = "decoder" in capabilities.attn_types and "padding" in capabilities.features
    text_backend = backend if serves_text else None
    drift = measure(model, forward, baseline="eager", backend=text_backend, vision_backend=backend)
    vision = [call.backend for call in drift.calls if call.config.vision]
    text = [call.backend for call in drift.calls if not call.config.vision]
    assert vision == [backend] * qwen.DEPTH
    assert len(text) == qwen.TEXT_DEPTH * passes
    assert not serves_text or set(text) == {backend}
    drift.check_error()


def check_forward(family, backend, device):
    model = qwen.whole_model(family).to(device)
    inputs = qwen.prompts(model, device)
    real = inputs["attention_mask"].bool()
    _check_whole_model(model, lambda model: model(**inputs).logits[real], backend, passes=1)


def check_generation(family, backend, device):
    """Rounding may turn a near tie, so each step's token is fixed and its logits are compared."""
    model = qwen.whole_model(family).to(device)
    inputs = qwen.prompts(model, device)

    def generate(model):
        result = model.generate(
            **inputs,
            max_new_tokens=STEPS,
            do_sample=False,
            prefix_allowed_tokens_fn=lambda row, ids: [10 + row + len(ids)],
            return_dict_in_generate=True,
            output_logits=True,
        )
        return torch.stack(result.logits)

    _check_whole_model(model, generate, backend, passes=STEPS)
