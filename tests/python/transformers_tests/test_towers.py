"""Every tower of the installed transformers that knows its segments makes one call a layer."""

import ast
import copy
import importlib
import inspect
from pathlib import Path

import pytest
import torch
import transformers

import regard
from regard.transformers._private import calls_the_interface

from .support import compare_forward, masked, spy_on

GRIDS = [[1, 4, 8], [3, 4, 4], [1, 8, 12]]
SMALL = {
    **dict.fromkeys(["depth", "num_hidden_layers", "encoder_layers"], 2),
    **dict.fromkeys(["num_heads", "num_attention_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["hidden_size", "embed_dim", "d_model", "out_hidden_size", "output_dim"], 48),
    **dict.fromkeys(["intermediate_size", "encoder_ffn_dim", "projection_intermediate_size"], 48),
    "encoder_attention_heads": 2,
    "downsample_hidden_size": 8,
    **dict.fromkeys(["adapter_in_dim", "adapter_out_dim", "moe_intermediate_size"], 48),
    "head_dim": 24,
    "initializer_range": 0.2,
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [1],
}


def towers_that_take(argument):
    """By reading the files, which takes less time than importing them all."""
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        if argument not in (text := path.read_text(encoding="utf-8")):
            continue
        for item in ast.parse(text).body:
            if isinstance(item, ast.ClassDef) and any(
                "PreTrainedModel" in ast.unparse(base) for base in item.bases
            ):
                forwards = (x for x in item.body if getattr(x, "name", None) == "forward")
                if any(argument in (a.arg for a in x.args.args) for x in forwards):
                    name = f"transformers.models.{path.parent.name}.{path.stem}"
                    yield pytest.param((name, item.name), id=item.name)


TOWERS = list(towers_that_take("grid_thw"))


def small(tower_class):
    config = tower_class.config_class()
    config = getattr(config, "vision_config", config)
    for name, value in SMALL.items():
        if name in vars(config):
            setattr(config, name, value)
    if getattr(config, "layer_types", None):
        kinds = list(dict.fromkeys(config.layer_types))
        config.layer_types = [kinds[0], kinds[-1]]
    torch.manual_seed(0)
    return tower_class._from_config(config, attn_implementation="eager").eval()


def renamed(eager):
    """A copy that has only been loaded with Regard's name."""
    import regard.transformers  # noqa: F401

    ours = type(eager)._from_config(copy.deepcopy(eager.config), attn_implementation="regard")
    ours.load_state_dict(eager.state_dict())
    return ours.eval()


def enabled(eager):
    return regard.enable(copy.deepcopy(eager))


class Positional:
    """Towers name their first argument differently."""

    def __init__(self, tower):
        self.tower = tower

    def __call__(self, pixels, **inputs):
        return self.tower(pixels, **inputs)


def inputs_for(tower):
    """They lay their patches out differently too, so the first layout that runs is taken."""
    config, grid = tower.config, torch.tensor(GRIDS)
    side = config.patch_size
    frames = getattr(config, "temporal_patch_size", None) or getattr(config, "patch_temporal", 1)
    inputs = {"grid_thw": grid}
    if "merge_sizes" in inspect.signature(tower.forward).parameters:
        inputs["merge_sizes"] = torch.full((len(grid),), 2)
    errors = []
    for grids in (grid, grid.index_fill(1, torch.tensor(0), 1)):  # Some take no videos.
        count = int(grids.prod(1).sum())
        layouts = [(count, 3 * n * side * side) for n in (frames, 1)]
        for shape in (*layouts, (count, 3, side, side), (1, count, 3, side, side)):
            tried = inputs | {"grid_thw": grids, "pixels": torch.randn(shape)}
            try:
                Positional(tower)(**tried)
            except (RuntimeError, ValueError, IndexError) as error:
                errors.append(error)
            else:
                return tried
    raise AssertionError(f"no layout of patches fits {type(tower).__name__}: {errors}")


def check(eager, ours, inputs, monkeypatch, kinds=1):
    plans = spy_on("plan", monkeypatch)
    calls = compare_forward(Positional(eager), Positional(ours), inputs, real=...)
    assert len(calls) == sum(map(calls_the_interface, ours.modules()))
    assert not masked(calls)
    assert 1 <= len(plans) <= kinds
    for plan in plans:
        if "cu_seqlens_q" in plan:  # In MiniMax's tower all images see each other.
            assert plan["max_seqlen_q"] == plan["cu_seqlens_q"].diff().max()
    return calls


@pytest.mark.parametrize("switch", [enabled, renamed])
@pytest.mark.parametrize("where", TOWERS)
@torch.no_grad()
def test_a_tower_that_takes_a_grid(where, switch, monkeypatch):
    eager = small(getattr(importlib.import_module(where[0]), where[1]))
    windowed = any("window" in name or name == "layer_types" for name in vars(eager.config))
    calls = check(eager, switch(eager), inputs_for(eager), monkeypatch, kinds=1 + windowed)
    assert all(call.config.vision for call in calls)


def test_the_search_finds_towers():
    assert len(TOWERS) >= 20


@pytest.mark.parametrize("switch", [enabled, renamed])
@pytest.mark.parametrize("sizes", [[(64, 48)], [(64, 48), (16, 16), (32, 64), (16, 48)]])
def test_pixtral(sizes, switch, monkeypatch):
    eager = small(transformers.PixtralVisionModel)
    inputs = {"pixels": torch.randn(len(sizes), 3, 64, 64), "image_sizes": torch.tensor(sizes)}
    check(eager, switch(eager), inputs, monkeypatch)


@pytest.mark.parametrize("family", ["qwen2_5_omni", "qwen3_omni_moe"])
def test_an_audio_tower(family, monkeypatch):
    file = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    eager = small(next(x for name, x in vars(file).items() if name.endswith("AudioEncoder")))
    lengths = torch.tensor([930, 70])
    inputs = {"pixels": torch.randn(eager.config.num_mel_bins, 1000), "feature_lens": lengths}
    check(eager, enabled(eager), inputs, monkeypatch)


@pytest.mark.parametrize("name", ["Qwen3_5VisionModel", "Glm4vVisionModel"])
def test_relatives_of_qwen_turn_in_one_kernel(name, monkeypatch):
    tower = enabled(small(getattr(transformers, name)))
    inputs = inputs_for(tower)
    rotations = spy_on("rotary", monkeypatch)
    Positional(tower)(**inputs)
    assert len(rotations) == 2


def test_pixtral_turns_in_one_kernel(monkeypatch):
    tower = enabled(small(transformers.PixtralVisionModel))
    rotations = spy_on("rotary", monkeypatch)
    with torch.no_grad():
        tower(torch.randn(2, 3, 32, 32))
    assert len(rotations) == 2


def test_no_layer_reads_a_tensor_on_the_host():
    """On a GPU that would be a wait."""
    reads = []

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "nonzero", "__int__", "__bool__"):
                reads.append(function.__name__)
            return function(*args, **kwargs or {})

    pixtral, kimi = (
        enabled(small(x))
        for x in (transformers.PixtralVisionModel, transformers.Kimi_K25VisionModel)
    )
    for tower, inputs in ((pixtral, {"pixels": torch.randn(2, 3, 32, 32)}), (kimi, None)):
        inputs, mode = inputs or inputs_for(tower), Reads()
        for layer in filter(calls_the_interface, tower.modules()):
            layer.register_forward_pre_hook(lambda *_, m=mode: m.__enter__() and None)
            layer.register_forward_hook(lambda *_, m=mode: m.__exit__(None, None, None))
        with regard.record() as calls:
            Positional(tower)(**inputs)
        assert len(calls) == 2
    assert reads == []
