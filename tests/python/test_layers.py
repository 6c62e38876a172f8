"""The C++ folders include one another only as docs/architecture.md says."""

import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).resolve().parents[2] / "src"
GPU_LAYERS = ["arch", "tile", "attention", "schedule", "host"]


def included(folder, top):
    """The folders of `top` that the files in `folder` include from."""
    texts = [file.read_text(encoding="utf-8") for file in folder.glob("*.*")]
    assert texts
    return {name for text in texts for name in re.findall(rf'#include "{top}/(\w+)/', text)}


def test_every_gpu_folder_is_a_layer():
    assert {folder.name for folder in (SOURCE / "gpu").glob("*/")} == set(GPU_LAYERS)


@pytest.mark.parametrize("layer", GPU_LAYERS)
def test_a_gpu_layer_uses_only_those_above_it(layer):
    folder = SOURCE / "gpu" / layer
    assert included(folder, "gpu") <= set(GPU_LAYERS[: GPU_LAYERS.index(layer) + 1])
    assert not included(folder, "backends")


@pytest.mark.parametrize("backend", sorted(f.name for f in (SOURCE / "backends").glob("*/")))
def test_no_backend_includes_another(backend):
    assert included(SOURCE / "backends" / backend, "backends") <= {backend}
