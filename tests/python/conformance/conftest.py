import collections

import pytest
import torch

import regard

pytest.register_assert_rewrite(f"{__package__}.harness", f"{__package__}.compare")

from . import limits, machine  # noqa: E402
from .harness import Backend, RefusedError  # noqa: E402

# A backend declares the same for every GPU.
ANY_GPU = "cuda:sm90"


def pytest_generate_tests(metafunc):
    """`regard check` names its one (backend, platform) through a plugin; else all are tested."""
    if "backend" not in metafunc.fixturenames:
        return
    check = metafunc.config.pluginmanager.get_plugin("regard-check")
    if check is not None:
        targets = [pytest.param(check.target, id=check.target[0])]
    else:
        targets = []
        for name, declared in sorted(regard.backends().items()):
            marks = [] if name in limits.BUILT_IN else pytest.mark.slow
            targets.append(pytest.param((name, None), id=name, marks=marks))
            if declared.device != "cuda" and name in regard.backends(ANY_GPU):
                targets.append(pytest.param((name, ANY_GPU), id=f"{name}_on_gpu", marks=marks))
    metafunc.parametrize("backend", targets, indirect=True, scope="session")


@pytest.fixture(scope="session")
def backend(request):
    name, platform = request.param
    capabilities = regard.backends(platform)[name]
    if capabilities.device == "cuda":
        if why := machine.why_no_gpu():
            pytest.skip(why)
        major, minor = torch.cuda.get_device_capability()
        if 10 * major + minor not in capabilities.compute_capabilities:
            pytest.skip(f"{name} does not run on this GPU, which is SM {major}.{minor}")
        if why := machine.why_unavailable(name):
            pytest.skip(why)
    return Backend(name, capabilities)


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


def pytest_terminal_summary(terminalreporter):
    """Tells passes that checked a refusal from passes that checked a result."""
    refusals = collections.Counter(
        value
        for report in terminalreporter.stats.get("passed", [])
        for key, value in report.user_properties
        if key == "refused_by"
    )
    for backend, count in sorted(refusals.items()):
        terminalreporter.write_line(f"{backend}: {count} passed by refusing the case")
