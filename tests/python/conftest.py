"""What every Python test shares: a clean environment and the devices to run on."""

import collections

import pytest

import regard


@pytest.fixture(autouse=True)
def no_forced_backend(monkeypatch):
    """The caller's shell must not steer selection."""
    monkeypatch.delenv("REGARD_BACKEND", raising=False)
    monkeypatch.delenv("REGARD_VISION_BACKEND", raising=False)


@pytest.fixture(scope="session")
def why_no_gpu():
    """Why GPU tests cannot run here, or None if they can."""
    if "cuda:0" not in regard.platforms():
        return "no GPU is present, or Regard was built without CUDA"
    import torch

    return None if torch.cuda.is_available() else "this PyTorch cannot use the GPU"


@pytest.fixture(params=["cpu", "cuda"])
def device(request, why_no_gpu):
    """The CPU, then the GPU."""
    if request.param == "cuda" and why_no_gpu:
        pytest.skip(why_no_gpu)
    return request.param


def pytest_terminal_summary(terminalreporter):
    """Tells passes that checked a refusal from passes that checked a result."""
    refusals = collections.Counter(
        value
        for report in terminalreporter.stats.get("passed", [])
        for key, value in report.user_properties
        if key == "refused_by"
    )
    for backend, count in sorted(refusals.items()):
        terminalreporter.write_line(
            f"{backend}: {count} passed by refusing a case outside its capabilities"
        )
