import pytest
import torch

from normlab.worker.internals import emulation

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    emulation.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def device():
    return "cuda" if HAS_GPU else "cpu"
