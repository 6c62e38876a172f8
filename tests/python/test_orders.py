"""The default orders, on GPUs that are described rather than present."""

import itertools
import random

import pytest

import regard

GPUS = [f"cuda:sm{sm}" for sm in (75, 80, 86, 87, 89, 90, 100, 101, 103, 110, 120)]
TYPES = ["decoder", "encoder", "encoder_only", "encoder_decoder"]
LIBRARIES = ["cudnn", "flash_attn", "flashinfer", "flex_attention", "torch_sdpa"]
FLAGS = [
    "causal", "vision", "use_mla", "has_sink", "use_sparse", "use_mm_prefix", "has_window",
    "has_softcap", "has_alibi", "has_mask", "has_block_mask", "has_sequence_alibi",
    "has_kv_scale", "has_padding", "return_lse",
    "batch_invariant", "unaligned",
]  # fmt: skip


def random_config(draw, attn_type):
    size, kv_heads = draw.choice([64, 72, 128, draw.randint(1, 576)]), draw.randint(1, 8)
    return regard.Config(
        head_size=size,
        value_size=draw.choice([size, size, draw.randint(1, 576)]),
        num_heads=kv_heads * draw.randint(1, 16),
        num_kv_heads=kv_heads,
        dtype=draw.choice(["float32", "float16", "bfloat16"]),
        kv_cache_dtype=draw.choice([None, None, "float8_e4m3", "float8_e5m2"]),
        block_size=draw.choice([None, None, 16, draw.randint(1, 1024)]),
        attn_type=attn_type,
        **{flag: draw.random() < 0.5 for flag in draw.sample(FLAGS, draw.randint(0, 6))},
    )


@pytest.mark.parametrize(("platform", "attn_type"), list(itertools.product(["cpu", *GPUS], TYPES)))
def test_no_valid_config_ends_without_a_backend(platform, attn_type):
    draw = random.Random(f"{platform} {attn_type}")
    for _ in range(100):
        without = draw.sample(LIBRARIES, draw.randint(0, len(LIBRARIES)))
        choice = regard.select(random_config(draw, attn_type), platform, without=without)
        assert choice.backend not in without
        assert platform.partition(":")[0] in [choice.backend, *choice.alternatives]
        # `hopper` has SM 9.0's tensor cores, and the libraries have newer ones only on SM 10.x.
        hints = [note for note in choice.notes if "install" in note]
        assert not hints or platform.startswith("cuda:sm10")


@pytest.mark.parametrize(
    ("platform", "without", "vision", "decoder"),
    [
        ("cuda:sm75", [], "cuda", "cuda"),
        ("cuda:sm80", [], "cuda", "cuda"),
        ("cuda:sm90", [], "hopper", "hopper"),
        ("cuda:sm90", ["hopper"], "cudnn", "cuda"),
        ("cuda:sm100", [], "cudnn", "flashinfer"),
        ("cuda:sm100", ["flashinfer"], "cudnn", "cuda"),
        ("cuda:sm103", ["flashinfer", "cudnn"], "cuda", "cuda"),
        ("cuda:sm120", [], "cuda", "cuda"),
    ],
)
def test_each_generations_first_choice(platform, without, vision, decoder):
    def chosen(**fields):
        return regard.select(regard.Config(head_size=64, **fields), platform, without=without)

    assert chosen(attn_type="encoder", vision=True).backend == vision
    assert chosen(block_size=16).backend == decoder


def test_blackwell_without_flashinfer_says_what_to_install():
    config = regard.Config(head_size=128, block_size=16)
    choice = regard.select(config, "cuda:sm100", without=["flashinfer"])
    assert (choice.backend, "install flashinfer-python" in choice.notes[0]) == ("cuda", True)


@pytest.mark.parametrize("fields", [{}, {"block_size": 48}, {"block_size": 16, "return_lse": True}])
def test_flashinfer_is_neither_first_nor_advised_without_a_blackwell_kernel(fields):
    config = regard.Config(head_size=128, **fields)
    assert regard.select(config, "cuda:sm100").backend == "cuda"
    notes = regard.select(config, "cuda:sm100", without=["flashinfer"]).notes
    assert not [note for note in notes if "install" in note]


@pytest.mark.parametrize("platform", GPUS)
def test_the_adapters_serve_from_sm80(platform):
    choice = regard.select(regard.Config(head_size=64), platform)
    offered = {choice.backend, *choice.alternatives} & set(LIBRARIES)
    assert offered == (set() if platform == "cuda:sm75" else set(LIBRARIES))


def test_blackwell_without_cudnn_says_what_to_install():
    config = regard.Config(head_size=72, attn_type="encoder", vision=True)
    (note,) = regard.select(config, "cuda:sm100", without=["cudnn"]).notes
    assert "install nvidia-cudnn" in note
