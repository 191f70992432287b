import pytest
import torch


@pytest.fixture(autouse=True)
def no_grad():
    """Kernels are called with autograd off."""
    with torch.no_grad():
        yield
