import os

import pytest
import transformers
from engine import ON_GPU
from random_models import TEXT, save

# vLLM reads its environment when it is imported, which no test has done yet.
os.environ.update(
    **({} if ON_GPU else {"VLLM_TARGET_DEVICE": "cpu"}),
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    # No reports of use, and no socket but on loopback.
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    NCCL_SOCKET_IFNAME="lo",
)
for name in ("REGARD_VLLM", "VLLM_PLUGINS"):
    os.environ.pop(name, None)


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: needs vLLM's CPU platform, or its float32 attention")
    config.addinivalue_line("markers", "gpu: needs vLLM's CUDA platform")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu" if ON_GPU else "gpu"):
        pytest.skip("it is for the other platform")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save(folder, transformers.LlamaForCausalLM, transformers.LlamaConfig(**TEXT))
    return folder
