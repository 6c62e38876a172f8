import diffusers
import pytest
import torch

import regard
from regard._hosts.diffusers import CHOICE

from .support import compare, masked


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def wan(device="cpu"):
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=24, in_channels=4, out_channels=4, text_dim=16,
        freq_dim=16, ffn_dim=32, num_layers=2,
    )  # fmt: skip
    inputs = torch.randn(1, 4, 3, 8, 8), torch.tensor([500]), torch.randn(1, 12, 16)
    return model.eval().to(device), [x.to(device) for x in inputs]


def test_wan(device):
    model, inputs = wan(device)
    calls = compare(model, lambda: model(*inputs).sample, tolerance=1e-3)
    assert len(calls) == 4
    assert not masked(calls)


def test_flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=2, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=8, pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    ).eval()  # fmt: skip
    inputs = torch.randn(2, 16, 4), torch.randn(2, 5, 8), torch.randn(2, 8), torch.ones(2)
    ids = {"img_ids": torch.randn(16, 3), "txt_ids": torch.randn(5, 3)}
    assert len(compare(model, lambda: model(*inputs, **ids).sample)) == 3


def test_it_compiles_whole():
    model, inputs = wan()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert len(compare(model, lambda: compiled(*inputs).sample)) == 4


def test_the_models_own_choice_gives_way_and_comes_back():
    model, inputs = wan()
    model.set_attention_backend("_native_math")
    processor = model.blocks[0].attn1.processor
    assert getattr(processor, CHOICE) == "_native_math", f"diffusers no longer has {CHOICE}"
    assert len(compare(model, lambda: model(*inputs).sample)) == 4
    assert getattr(processor, CHOICE) == "_native_math"


def vae(channels):
    return diffusers.AutoencoderKL(block_out_channels=(channels,), norm_num_groups=4).eval()


def test_a_vae_with_one_head_of_1024():
    model, latents = vae(1024).decoder.mid_block.attentions[0], torch.randn(1, 1024, 4, 4)
    compare(model, lambda: model(latents))


def test_a_pipeline():
    unet = diffusers.UNet2DConditionModel(
        sample_size=8, block_out_channels=(16, 32), layers_per_block=1, norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), attention_head_dim=2,
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"), cross_attention_dim=8,
    ).eval()  # fmt: skip
    pipeline = diffusers.StableDiffusionPipeline(
        vae=vae(16), text_encoder=None, tokenizer=None, unet=unet, safety_checker=None,
        scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        feature_extractor=None, requires_safety_checker=False,
    )  # fmt: skip
    settings = {"prompt_embeds": torch.randn(1, 5, 8), "latents": torch.randn(1, 4, 8, 8)}
    settings |= {"num_inference_steps": 2, "guidance_scale": 1, "output_type": "pt"}
    calls = compare(pipeline, lambda: pipeline(**settings).images, 1e-3, backend="reference")
    assert [call.backend for call in calls] == ["reference"] * (2 * 8 + 1)


def test_a_processor_that_is_set_later_is_served():
    model = regard.enable(vae(16))
    model.set_attn_processor(diffusers.models.attention_processor.AttnProcessor2_0())
    with regard.record() as calls:
        model.decode(torch.randn(1, 4, 4, 4))
    assert len(calls) == 1
