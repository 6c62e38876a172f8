"""Times the Qwen-VL vision towers with transformers' sdpa and with Regard, in one run.

The towers are full size, in bfloat16, with random weights. Exits with 1 if their outputs disagree.
"""

import argparse
import statistics
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3VLVisionModel
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

import regard.transformers
from whole_models import milliseconds, relative_difference, require_agreement, start


@dataclass(frozen=True)
class Tower:
    """A tower's class, its settings beyond the defaults, and its images' sizes in patches."""

    name: str
    model_class: Any
    settings: dict[str, Any]
    grids: list[tuple[int, int]]


TOWERS = [
    Tower(
        "Qwen3-VL",
        Qwen3VLVisionModel,
        {"hidden_size": 1152},
        [(64, 64), (40, 30), (60, 60), (68, 120)],
    ),
    Tower(
        "Qwen2.5-VL",
        modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel,
        {"hidden_size": 1280, "intermediate_size": 3420},
        [(68, 92), (52, 78), (92, 70), (36, 46)],
    ),
]


def shrunk(tower: Tower) -> Tower:
    """The same depth and head size, with 2 heads of the 16 and small images."""
    narrow = {"hidden_size": tower.settings["hidden_size"] // 8, "num_heads": 2}
    narrow |= {"intermediate_size": 64, "out_hidden_size": 64}
    return replace(
        tower, settings=narrow, grids=[(h // 16 * 2, w // 16 * 2) for h, w in tower.grids]
    )


def build(tower: Tower, device: str) -> tuple[Any, tuple[Tensor, Tensor]]:
    """The model and its inputs. Each image has a mean of its own, so that mixing images shows."""
    torch.manual_seed(0)
    config = tower.model_class.config_class(**tower.settings)
    width = config.in_channels * config.temporal_patch_size * config.patch_size**2
    with torch.device(device):
        model = tower.model_class._from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        )
        images = [torch.randn(h * w, width) + torch.randn(width) for h, w in tower.grids]
        grid = torch.tensor([(1, h, w) for h, w in tower.grids])
    return model.eval(), (torch.cat(images).bfloat16(), grid)


@torch.inference_mode()
def compare(tower: Tower, device: str, backends: list[str | None], runs: int) -> list[float]:
    """Prints a row for each backend, and returns their differences from sdpa."""
    model, inputs = build(tower, device)

    def forward() -> Tensor:
        return model(*inputs).last_hidden_state

    def median_time() -> float:
        return statistics.median(milliseconds(forward, device) for _ in range(runs))

    expected = forward()
    sdpa = median_time()
    differences = []
    for backend in backends:
        regard.transformers.enable(model, vision_backend=backend)
        with regard.transformers.record() as calls:
            differences.append(relative_difference(forward(), expected))
        ours = median_time()
        ran = ", ".join(sorted({call.backend for call in calls}))
        print(
            f"| {tower.name} | {len(expected)} | {ran} | {sdpa:.1f} | {ours:.1f} "
            f"| {sdpa / ours:.2f} | {differences[-1]:.4f} |",
            flush=True,
        )
    return differences


def main() -> None:
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=[None], help="force each of these in turn")
    arguments = start(parser)
    print("| Tower | Patches | Backend | sdpa, ms | Regard, ms | Ratio | Relative difference |")
    print("| --- | --: | --- | --: | --: | --: | --: |")
    towers = map(shrunk, TOWERS) if arguments.tiny else TOWERS
    differences = []
    for tower in towers:
        differences += compare(tower, arguments.device, arguments.backends, arguments.runs)
    require_agreement(differences)


if __name__ == "__main__":
    main()
