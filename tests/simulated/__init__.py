"""A simulated accelerator, on which distopt's code for streams runs unchanged with torch's CPU build.

Tests reach it through `tests/accelerators.py`. docs/contributing.md says what it can and cannot show.
"""

from distopt._compat import ops
from tests.simulated import backend, device


def install():
    """Make it the accelerator of this process, for good."""
    device.load()
    backend.register()
    ops.fused_sgd_, ops.fused_adagrad_ = map(_in_fp32, (ops.fused_sgd_, ops.fused_adagrad_))


def _in_fp32(operator):
    """The device runs the CPU's operators. Unlike CUDA's, these two are wrong on 16-bit tensors."""

    def widened(*columns, **options):
        if columns[0][0].is_cpu or columns[0][0].itemsize != 2:
            return operator(*columns, **options)
        wide = [[tensor.float() for tensor in column] for column in columns]
        operator(*wide, **options)
        for column, results in zip(columns[:3], wide, strict=False):
            for tensor, result in zip(column, results, strict=True):
                tensor.copy_(result)

    return widened
