"""Models with random weights on a GPU. test_half_precision.py runs the same code on the CPU."""

import pytest
import torch

import regard
import regard.transformers

from . import half_precision, qwen, qwen_checks
from .models import DECODERS, MODELS


def require(backend, why_no_gpu):
    """Skips unless the backend can run a vision tower on this GPU."""
    if why_no_gpu:
        pytest.skip(why_no_gpu)
    if backend not in regard.backends():
        pytest.skip(f"no backend named {backend} is registered")
    config = regard.Config(attn_type="encoder", dtype="bfloat16", head_size=72, vision=True)
    try:
        regard.select(config, "cuda:0", backend=backend)
    except regard.Unsupported as refusal:
        pytest.skip(str(refusal))


@pytest.fixture
def hopper(why_no_gpu):
    require("hopper", why_no_gpu)


@pytest.fixture(params=["hopper", "cudnn", "cuda"])
def backend(request, why_no_gpu):
    require(request.param, why_no_gpu)
    return request.param


@pytest.mark.parametrize("family", qwen.FAMILIES)
@pytest.mark.parametrize(
    "check", [qwen_checks.check_tower, qwen_checks.check_forward, qwen_checks.check_generation]
)
def test_qwen_vl_matches_eager(check, family, backend):
    check(family, backend, "cuda")


@pytest.fixture
def sync_mode():
    """Sets what PyTorch does when the host waits for the GPU, until the test ends."""
    yield torch.cuda.set_sync_debug_mode
    torch.cuda.set_sync_debug_mode("default")


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("family", qwen.FAMILIES)
@torch.no_grad()
def test_tower_layers_never_wait_for_the_gpu(family, backend, sync_mode):
    tower = qwen.tower(family).to("cuda", torch.bfloat16)
    regard.transformers.enable(tower, vision_backend=backend)
    inputs = qwen.tower_inputs(tower, device="cuda")
    tower.blocks[0].register_forward_pre_hook(lambda *_: sync_mode("error"))
    tower.blocks[-1].register_forward_hook(lambda *_: sync_mode("default"))
    with regard.transformers.record() as calls:
        tower(**inputs)
    assert [call.backend for call in calls] == [backend] * qwen.DEPTH

    # sdpa's layers read the lengths on the host, which shows that the guard is in place.
    tower.set_attn_implementation("sdpa")
    with pytest.raises(RuntimeError, match="synchroniz"):
        tower(**inputs)


@pytest.mark.parametrize("family", qwen.FAMILIES)
@torch.no_grad()
def test_a_graph_can_capture_tower_layers(family, backend):
    """PyTorch's guard sees only its own waits; a capture also fails on one of Regard's."""
    tower = qwen.tower(family).to("cuda", torch.bfloat16)
    regard.transformers.enable(tower, vision_backend=backend)
    seen = []
    for block in tower.blocks:
        block.register_forward_hook(lambda *call: seen.append(call), with_kwargs=True)
    tower(**qwen.tower_inputs(tower, device="cuda"))
    assert len(seen) == qwen.DEPTH

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Without the pass's plans, each layer also plans in here.
        results = [
            (block.forward(*args, **keywords | {"regard_plans": None}), expected)
            for block, args, keywords, expected in seen
        ]
    graph.replay()
    for actual, expected in results:
        torch.testing.assert_close(actual, expected)


def test_full_size_qwen3_vl_tower_matches_sdpa(hopper):
    grids = [(1, 64, 64), (1, 40, 30), (1, 60, 60), (1, 68, 120)]
    drift = half_precision.qwen3_tower_drift(grids, "cuda")
    print(f"error against float32: Regard {drift.ours:.5f}, sdpa {drift.baseline:.5f}")
    drift.check("hopper", count=27)
    assert all(call.config.vision and call.config.head_size == 72 for call in drift.calls)


def test_padded_bert_matches_sdpa(hopper):
    half_precision.padded_bert_drift("cuda").check("hopper", count=2)


def test_left_padded_llama_matches_sdpa(hopper):
    half_precision.left_padded_llama_drift("cuda").check("hopper", count=4)


@pytest.mark.parametrize("name", MODELS)
def test_each_model_runs_on_the_tuned_kernels(name, hopper):
    half_precision.model_drift(name, "cuda").check("hopper", count=4 if name in DECODERS else 2)
