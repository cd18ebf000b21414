"""Chooses the back end, and runs each test that takes `device` on the CPU and on CUDA."""

import sys

import _source_loader
import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["source", "installed"],
        help="test the checkout's own build (the default) or the installed package",
        default="source",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU, and is skipped without one")
    config.addinivalue_line("markers", "hopper: is about Hopper's own kernels")
    if hasattr(config, "workerinput"):  # parallel workers would each claim every core
        torch.set_num_threads(1)
    extension = _source_loader.load_backend(config.getoption("--backend"))._C
    other_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0)
    if other_gpu or 90 not in extension.NATIVE_ARCHITECTURES:
        extension.force_portable(True)


def portable():
    return sys.modules[_source_loader.NAME]._C.portable_forced()


def pytest_report_header():
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    package = sys.modules[_source_loader.NAME]
    kernels = "portable" if portable() else "Hopper's"
    return (
        f"package: {package.__file__}\ntorch: {torch.__version__}, GPU: {gpu}, kernels: {kernels}"
    )


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(needs_gpu)
        if item.get_closest_marker("hopper") and portable():
            item.add_marker(pytest.mark.skip(reason="the portable kernels run"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def gmg():
    return sys.modules[_source_loader.NAME]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def launch(pytestconfig):
    """What comes between `python` or `torchrun` and a script that imports the package."""
    return [
        str(_source_loader.ROOT / "tests" / "support" / "launch.py"),
        pytestconfig.getoption("--backend"),
    ]
