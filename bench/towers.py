"""Times the Qwen-VL vision towers with transformers' sdpa and with Regard, in one run.

The towers are full size, in bfloat16, with random weights. Exits with 1 if their outputs disagree.
"""

import argparse
import statistics
import sys
import time
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3VLVisionModel
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

import regard.transformers

# Of the output's norm. It leaves room for bfloat16 rounding, which builds up over the layers.
LARGEST_DIFFERENCE = 0.06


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


def milliseconds(model: Any, inputs: tuple[Tensor, Tensor], runs: int) -> float:
    """The median wall time of a forward pass, host work included."""
    wait = torch.cuda.synchronize if inputs[0].is_cuda else torch.cpu.synchronize
    times = []
    for _ in range(runs):
        wait()
        start = time.perf_counter()
        model(*inputs)
        wait()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


@torch.inference_mode()
def compare(tower: Tower, device: str, backends: list[str | None], runs: int) -> bool:
    """Prints a row for each backend, and says whether all agreed with sdpa."""
    model, inputs = build(tower, device)
    expected = model(*inputs).last_hidden_state.float()
    sdpa = milliseconds(model, inputs, runs)
    agreed = True
    for backend in backends:
        regard.transformers.enable(model, vision_backend=backend)
        with regard.transformers.record() as calls:
            actual = model(*inputs).last_hidden_state.float()
        difference = float((actual - expected).norm() / expected.norm())
        agreed &= difference <= LARGEST_DIFFERENCE
        ours = milliseconds(model, inputs, runs)
        ran = ", ".join(sorted({call.backend for call in calls}))
        print(
            f"| {tower.name} | {len(expected)} | {ran} | {sdpa:.1f} | {ours:.1f} "
            f"| {sdpa / ours:.2f} | {difference:.4f} |",
            flush=True,
        )
    return agreed


def main() -> None:
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--backends", nargs="+", default=[None], help="force each of these in turn")
    parser.add_argument("--runs", type=int, default=5, help="timed passes, after one untimed")
    parser.add_argument("--tiny", action="store_true", help="narrow towers and small images")
    arguments = parser.parse_args()
    if arguments.runs < 1:
        parser.error(f"--runs is {arguments.runs}; it must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; try --device cpu --tiny")

    print(torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU", end="\n\n")
    print("| Tower | Patches | Backend | sdpa, ms | Regard, ms | Ratio | Relative difference |")
    print("| --- | --: | --- | --: | --: | --: | --: |")
    towers = map(shrunk, TOWERS) if arguments.tiny else TOWERS
    agreed = [compare(x, arguments.device, arguments.backends, arguments.runs) for x in towers]
    if not all(agreed):
        sys.exit(f"Regard's output differs from sdpa's by more than {LARGEST_DIFFERENCE}")


if __name__ == "__main__":
    main()
