"""What every Python test shares: a clean environment and the devices to run on."""

import pytest
from conformance import machine


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, help="how many random conformance cases a backend gets")


@pytest.fixture(autouse=True)
def no_forced_backend(monkeypatch):
    """The caller's shell must not steer selection."""
    monkeypatch.delenv("REGARD_BACKEND", raising=False)
    monkeypatch.delenv("REGARD_VISION_BACKEND", raising=False)
    monkeypatch.delenv("REGARD_PROFILE", raising=False)
    monkeypatch.delenv("REGARD_UNTRIED", raising=False)


@pytest.fixture(scope="session")
def why_no_gpu():
    """Why GPU tests cannot run here, or None if they can."""
    return machine.why_no_gpu()


@pytest.fixture(params=["cpu", "cuda"])
def device(request, why_no_gpu):
    """The CPU, then the GPU."""
    if request.param == "cuda" and why_no_gpu:
        pytest.skip(why_no_gpu)
    return request.param
