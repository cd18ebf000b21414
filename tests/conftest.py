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
    if hasattr(config, "workerinput"):  # parallel workers would each claim every core
        torch.set_num_threads(1)
    _source_loader.load_backend(config.getoption("--backend"))


def pytest_report_header():
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    package = sys.modules[_source_loader.NAME]
    return f"package: {package.__file__}\ntorch: {torch.__version__}, GPU: {gpu}"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(needs_gpu)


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
    return [str(_source_loader.ROOT / "tests" / "launch.py"), pytestconfig.getoption("--backend")]
