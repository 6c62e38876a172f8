"""What the cudnn backend adds to the conformance suite: few plans, warming and loading."""

import concurrent.futures
import itertools
import math
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import regard

VISION = regard.Config(head_size=72, num_heads=16, dtype="bfloat16", vision=True)


@pytest.fixture
def gpu(why_no_gpu):
    if why_no_gpu:
        pytest.skip(why_no_gpu)
    try:
        regard.select(VISION, platform="cuda", backend="cudnn")
    except regard.Unsupported as refusal:
        pytest.skip(str(refusal))
    torch.manual_seed(0)


def images(lengths, heads):
    """Views of one projection, and their offsets. Each test has its own heads, so its own plans."""
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")
    fused = torch.randn(sum(lengths), 3, heads, 72, dtype=torch.bfloat16, device="cuda")
    return fused.unbind(1), offsets


def assert_attends(out, q, k, v, mask=0.0):
    """For one sequence, with a mask that is added to [heads, queries, keys]."""
    q, k, v = (array.double().transpose(0, 1) for array in (q, k, v))
    weights = torch.softmax(q @ k.mT / math.sqrt(q.shape[-1]) + mask, dim=-1).nan_to_num(0)
    want = (weights @ v).transpose(0, 1)
    assert torch.dist(out.double(), want) <= 5e-3 * want.norm()


def run_python(script, *first_on_path):
    path = os.pathsep.join(map(os.path.abspath, [*first_on_path, *sys.path]))
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize(
    ("sm", "first"), [(80, "cuda"), (89, "cuda"), (100, "cudnn"), (103, "cudnn"), (120, "cuda")]
)
def test_the_order_for_vision_where_hopper_cannot_run(sm, first):
    assert regard.select(VISION, platform=f"cuda:sm{sm}").backend == first


def test_cudnn_is_next_after_hopper():
    assert regard.select(VISION, platform="cuda:sm90").alternatives[0] == "cudnn"


@pytest.mark.parametrize(
    ("platform", "fields", "code"),
    [
        ("cuda:sm75", {}, "compute_capability"),
        ("cuda:sm100", {"head_size": 512}, "head_size"),
        ("cuda:sm100", {"block_size": 16}, "block_size"),
        ("cuda:sm100", {"has_softcap": True}, "softcap"),
        ("cuda:sm100", {"batch_invariant": True}, "batch_invariant"),
    ],
)
def test_select_says_what_cudnn_lacks(platform, fields, code):
    with pytest.raises(regard.Unsupported) as refusal:
        regard.select(regard.Config(**{"head_size": 64} | fields), platform, backend="cudnn")
    assert [reason.code for reason in refusal.value.selection.rejected["cudnn"]] == [code]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_batch": 0}, ValueError, "max_batch is 0"),
        ({"max_batch": 10**6}, ValueError, "max_batch is 1000000"),
        ({"max_batch": 2.5}, TypeError, "max_batch is 2.5"),
        ({"backend": "cpu"}, ValueError, "backend is 'cpu'"),
        ({"validate": True}, ValueError, "validate is true"),
        ({}, regard.Unsupported, "device cpu"),
    ],
)
def test_warm_names_a_bad_argument(options, error, message):
    array = np.zeros((4, 2, 64), np.float16)
    before = regard.cudnn.plans_built()
    with pytest.raises(error, match=message):
        regard.cudnn.warm(array, array, array, **options)
    assert regard.cudnn.plans_built() == before


def test_warm_needs_a_token():
    array = np.zeros((0, 2, 64), np.float16)
    with pytest.raises(ValueError, match="at least one query"):
        regard.cudnn.warm(array, array, array)


def test_importing_regard_does_not_load_cudnn():
    assert (
        run_python("import regard; print('libcudnn' in open('/proc/self/maps').read())") == "False"
    )


def test_200_batches_of_images_build_four_plans(gpu):
    draw = random.Random(0)
    before = regard.cudnn.plans_built()
    for _ in range(200):
        count = draw.randint(1, 64)
        lengths = [4 * draw.randint(2, 44) * draw.randint(2, 44) for _ in range(count)]
        arrays, offsets = images(lengths, heads=5)
        out = regard.attention(*arrays, cu_seqlens_q=offsets, vision=True, backend="cudnn")
        assert_attends(*(array[-lengths[-1] :] for array in (out, *arrays)))
    assert regard.cudnn.plans_built() - before == 4


@pytest.mark.parametrize("return_lse", [False, True])
def test_nothing_is_built_after_warming(gpu, return_lse):
    before = regard.cudnn.plans_built()
    regard.cudnn.warm(*images([1], heads=9)[0], max_batch=73, return_lse=return_lse)
    assert regard.cudnn.plans_built() - before == 6
    for count in (1, 9, 32, 33, 72, 80):
        arrays, offsets = images([30] * count, heads=9)
        regard.attention(*arrays, cu_seqlens_q=offsets, backend="cudnn", return_lse=return_lse)
    assert regard.cudnn.plans_built() - before == 6


def test_threads_that_miss_together_build_once(gpu):
    arrays, _ = images([100], heads=11)
    before = regard.cudnn.plans_built()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        outs = list(pool.map(lambda _: regard.attention(*arrays, backend="cudnn"), range(8)))
    assert regard.cudnn.plans_built() - before == 1
    for out in outs:
        assert_attends(out, *arrays)


def test_a_run_with_other_strides_is_refused_and_builds_nothing(gpu):
    (q, k, v), _ = images([100], heads=2)
    plan = regard.plan(q, k, v, backend="cudnn")
    before = regard.cudnn.plans_built()
    with pytest.raises(ValueError, match=r"k has token stride 144, but .* planned for 432"):
        plan(q, k.contiguous(), v)
    assert regard.cudnn.plans_built() == before


def test_a_sequence_longer_than_the_fixed_length(gpu):
    (q, k, v), _ = images([2**20 + 300], heads=1)
    v[2**20 :] += 1000
    assert_attends(regard.attention(q[:5], k, v, backend="cudnn"), q[:5], k, v)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(3, 2, 300, 300), (3, 1, 1, 300), (1, 1, 300, 300)], ids=str)
def test_masks_that_hide_whole_tiles_and_rows(gpu, shape, dtype, causal):
    q, k, v = (array.unflatten(0, (3, 300)) for array in images([900], heads=2)[0])
    added = torch.randn(shape, device="cuda").bfloat16().float() * (dtype != torch.bool)
    added[0, :, :, :270] = added[-1, :, -1] = -math.inf
    mask = added == 0 if dtype == torch.bool else added.to(dtype)
    out = regard.attention(q, k, v, mask=mask, causal=causal, backend="cudnn")
    if causal:
        added = added + torch.full((300, 300), -math.inf, device="cuda").triu(1)
    for index, mask in enumerate(added.expand(3, 2, 300, 300)):
        assert_attends(out[index], q[index], k[index], v[index], mask)


def test_a_mask_too_large_to_copy_is_declined(gpu):
    arrays, _ = images([40_000], heads=1)
    mask = torch.ones(40_000, dtype=torch.bool, device="cuda")
    with pytest.raises(regard.Unsupported, match="the mask would need a copy of"):
        regard.plan(*arrays, mask=mask, causal=True, backend="cudnn")


def test_the_first_use_of_cudnn_may_be_captured(gpu):
    script = """
import regard, torch
ones = torch.ones(8, 1, 64, dtype=torch.float16, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = regard.attention(ones, ones, ones, backend="cudnn")
ones.fill_(2)
graph.replay()
print(out.mean().item())
"""
    assert run_python(script) == "2.0"


def test_the_pip_package_is_found_without_pytorch_and_then_shared_with_it(gpu):
    pytest.importorskip("nvidia.cudnn")
    script = """
import regard
regard.select(regard.Config(head_size=64), "cuda", backend="cudnn")
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
x = torch.randn(1, 2, 64, 64, dtype=torch.float16, device="cuda")
ours = regard.attention(*[x.transpose(1, 2)] * 3, backend="cudnn").transpose(1, 2)
with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
    theirs = torch.nn.functional.scaled_dot_product_attention(x, x, x)
torch.testing.assert_close(ours, theirs, atol=4e-3, rtol=0)
print(*{line.split()[-1] for line in open("/proc/self/maps") if "/libcudnn.so" in line})
"""
    (loaded,) = run_python(script).split()
    assert "nvidia/cudnn/lib" in loaded


def test_an_old_cudnn_is_a_reason_in_the_report(gpu, tmp_path):
    folder = tmp_path / "nvidia" / "cudnn" / "lib"
    folder.mkdir(parents=True)
    for name in ("libcudnn.so.9", "libcudnn_graph.so.9"):
        source = b"unsigned long cudnnGetVersion(void) { return 90100; }"
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / name]
        subprocess.run(command, input=source, check=True)
    script = """
import regard
try:
    selection = regard.select(regard.Config(head_size=64), "cuda")
except regard.Unsupported as refusal:
    selection = refusal.selection
print(*[(reason.code, reason.message) for reason in selection.rejected["cudnn"]])
"""
    report = run_python(script, tmp_path)
    assert "'unavailable', 'cuDNN 9.1.0 is too old" in report
    assert "pip install" in report
