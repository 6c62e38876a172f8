"""Times models of each host library as they are by default and after `regard.enable`, in turns.

They are full size, with random weights. Exits with 1 if their outputs disagree.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

import regard
from whole_models import milliseconds, relative_difference, require_agreement, start


@dataclass(frozen=True)
class Job:
    name: str
    model: Any
    run: Callable[[], Tensor]


def built(model_class: Any, **settings: Any) -> Any:
    return model_class._from_config(
        model_class.config_class(**settings), dtype=torch.bfloat16
    ).eval()


def qwen35(tiny: bool) -> Iterator[Job]:
    narrow = {"hidden_size": 144, "num_heads": 2, "intermediate_size": 64, "depth": 2}
    tower = built(transformers.Qwen3_5VisionModel, **narrow if tiny else {})
    frames, height, width = (3, 4, 4) if tiny else (32, 22, 40)
    patches = torch.randn(frames, height * width, 1536) + torch.randn(frames, 1, 1536)
    inputs = patches.flatten(0, 1).bfloat16(), torch.tensor([[frames, height, width]])
    name = f"Qwen3.5's tower, {frames} frames of {height * width} patches"
    yield Job(name, tower, lambda: tower(*inputs).last_hidden_state)


def pixtral(tiny: bool) -> Iterator[Job]:
    narrow = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
    tower = built(transformers.PixtralVisionModel, **narrow if tiny else {})
    sizes = [(1024, 1024), (640, 480), (768, 1024), (512, 512)]
    sizes = [(height // 16, width // 16) for height, width in sizes] if tiny else sizes
    pixels = (torch.randn(4, 3, *sizes[0]) + torch.randn(4, 3, 1, 1)).bfloat16()
    yield Job("Pixtral's tower, 4 images", tower, lambda: tower(pixels, sizes).last_hidden_state)


def minilm(tiny: bool) -> Iterator[Job]:
    """all-MiniLM-L6-v2's shape, on one batch that is already tokenised."""
    from sentence_transformers import SentenceTransformer

    shape = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    device = torch.get_default_device()
    with tempfile.TemporaryDirectory() as folder, torch.device("cpu"):
        transformers.BertModel(transformers.BertConfig(**shape)).save_pretrained(folder)
        transformers.BertTokenizer().save_pretrained(folder)
        model = SentenceTransformer(folder, device=str(device)).eval()
    texts, longest = (4, 32) if tiny else (256, 256)
    mask = (torch.arange(longest) < torch.linspace(longest, 8, texts).round()[:, None]).long()
    ids = torch.randint_like(mask, 1000, 30000) * mask
    features = {"input_ids": ids, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}
    for dtype in ["float32", "float16"][: 1 + (device.type == "cuda")]:
        name = f"MiniLM-L6, {texts} texts of 8–{longest} tokens, {dtype}"
        model.to(getattr(torch, dtype))
        yield Job(name, model, lambda: model(dict(features))["sentence_embedding"])


def wan(tiny: bool) -> Iterator[Job]:
    from diffusers import WanTransformer3DModel

    heads, layers, width = (1, 2, 64) if tiny else (12, 30, 8960)
    model = WanTransformer3DModel(num_attention_heads=heads, num_layers=layers, ffn_dim=width)
    for name, parameter in model.named_parameters():  # As `from_pretrained` leaves them.
        if not any(part in name for part in ("time_embedder", "scale_shift_table", "norm2")):
            parameter.data = parameter.data.bfloat16()
    latents = torch.randn(1, 16, *((2, 4, 4) if tiny else (21, 60, 104))).bfloat16()
    inputs = latents, torch.tensor([500]), torch.randn(1, 512, 4096).bfloat16()
    yield Job("Wan 1.3B, a step of 81 frames at 480p", model.eval(), lambda: model(*inputs).sample)


def vit(tiny: bool) -> Iterator[Job]:
    import timm

    side, count = (28, 2) if tiny else (518, 16)
    model = timm.create_model(
        "vit_base_patch14_dinov2", img_size=side, init_values=1.0, depth=2 if tiny else 12
    )
    model, images = model.eval().bfloat16(), torch.randn(count, 3, side, side).bfloat16()
    yield Job(f"timm's DINOv2-base, {count} images", model, lambda: model(images))


JOBS = {jobs.__name__: jobs for jobs in (qwen35, pixtral, minilm, wan, vit)}


def compare(job: Job, device: str, runs: int) -> float:
    """Prints a row, and returns the difference between the results."""
    expected = job.run()
    regard.enable(job.model)
    with regard.record() as calls:
        difference = relative_difference(job.run(), expected)
    times: dict[Any, list[float]] = {regard.disable: [], regard.enable: []}
    for _ in range(runs):
        for switch, found in times.items():
            switch(job.model)
            found.append(milliseconds(job.run, device))
    regard.disable(job.model)
    default, ours = map(statistics.median, times.values())
    ran = ", ".join(sorted({call.backend for call in calls}))
    cells = job.name, ran, f"{default:.1f}", f"{ours:.1f}", f"{default / ours:.2f}"
    print("|", " | ".join(cells), f"| {difference:.4f} |", flush=True)
    return difference


@torch.no_grad()
def main() -> None:
    """Prints a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=JOBS, default=list(JOBS))
    arguments = start(parser)
    transformers.logging.disable_progress_bar()
    print("| Job | Backend | Default, ms | Regard, ms | Ratio | Relative difference |")
    print("| --- | --- | --: | --: | --: | --: |")
    differences = []
    for name in arguments.models:
        torch.manual_seed(0)
        jobs = JOBS[name](arguments.tiny)
        while True:
            with torch.device(arguments.device):  # It would slow every operation that is timed.
                job = next(jobs, None)
            if job is None:
                break
            differences.append(compare(job, arguments.device, arguments.runs))
    require_agreement(differences)


if __name__ == "__main__":
    main()
