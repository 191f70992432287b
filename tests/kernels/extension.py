"""The tests for GPUs share files with those of the C extension, and must load where that is not built."""

from distopt.kernels.builders import NativeBuilder

INSTRUCTION_SETS = []
if NativeBuilder().is_compatible():
    from distopt.kernels import _native

    INSTRUCTION_SETS = _native.instruction_sets()
