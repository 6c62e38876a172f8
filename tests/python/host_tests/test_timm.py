import pytest
import timm
import torch

import regard

from .support import compare, masked

SMALL = {"img_size": 56, "embed_dim": 48, "depth": 2, "num_heads": 2}


def build(name, **settings):
    torch.manual_seed(0)
    return timm.create_model(name, **settings).eval()


@pytest.mark.parametrize(
    ("name", "settings", "side", "layers"),
    [
        ("vit_small_patch14_dinov2", SMALL, 56, 2),
        ("eva02_tiny_patch14_224", SMALL, 56, 2),
        ("hiera_tiny_224", {"embed_dim": 16, "stages": (1, 1, 2, 1)}, 224, 5),
    ],
)
def test_a_model(name, settings, side, layers, device):
    model, images = build(name, **settings).to(device), torch.randn(2, 3, side, side).to(device)
    calls = compare(model, lambda: model.forward_features(images), tolerance=1e-3)
    assert len(calls) == layers
    assert all(call.config.vision for call in calls)
    assert not masked(calls)


@pytest.mark.parametrize("argument", ["backend", "vision_backend"])
def test_either_argument_forces_a_backend(argument):
    model, images = build("vit_small_patch14_dinov2", **SMALL), torch.randn(1, 3, 56, 56)
    calls = compare(model, lambda: model(images), **{argument: "reference"})
    assert [call.backend for call in calls] == ["reference"] * 2


def test_it_compiles_whole():
    model, images = build("vit_small_patch14_dinov2", **SMALL), torch.randn(1, 3, 56, 56)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert len(compare(model, lambda: compiled(images))) == 2


def test_a_model_without_attention_is_refused():
    with pytest.raises(ValueError, match="ResNet cannot use Regard"):
        regard.enable(build("resnet10t"))
