import pytest
import torch

import regard

pytest.register_assert_rewrite(f"{__package__}.harness", f"{__package__}.compare")

from .harness import Backend, RefusedError  # noqa: E402


@pytest.fixture(scope="session", params=sorted(regard.backends()))
def backend(request, why_no_gpu):
    capabilities = regard.backends()[request.param]
    if capabilities.device == "cuda":
        if why_no_gpu:
            pytest.skip(why_no_gpu)
        major, minor = torch.cuda.get_device_capability()
        if 10 * major + minor not in capabilities.compute_capabilities:
            pytest.skip(f"{request.param} does not run on this GPU, which is SM {major}.{minor}")
    return Backend(request.param, capabilities)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def little_gpu_memory():
    """The oracle's blocks differ in size, so PyTorch's cache would grow to fill a shared GPU."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**31:
        torch.cuda.empty_cache()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test ends, and passes, at a refusal that the harness has checked."""
    try:
        return (yield)
    except RefusedError as refusal:
        pyfuncitem.user_properties.append(("refused_by", str(refusal)))
        return True
