"""torch 2.16 can no longer compile TorchScript."""

import pytest
import torch

PRESENT = hasattr(torch.jit, "script")
needed = pytest.mark.skipif(not PRESENT, reason="this torch has no TorchScript")


def case(*values, **options):
    return pytest.param(*values, marks=needed, **options)
