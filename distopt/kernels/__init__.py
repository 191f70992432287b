"""Back ends for the arithmetic of an update, and the builders that pick one. Only the builders are public."""

from distopt.kernels.builders import (
    ForeachBuilder,
    FusedAdamBuilder,
    FusedBuilder,
    HpuBuilder,
    NativeBuilder,
    ReferenceBuilder,
    ScriptBuilder,
    available,
    select,
)

__all__ = [
    "ForeachBuilder",
    "FusedAdamBuilder",
    "FusedBuilder",
    "HpuBuilder",
    "NativeBuilder",
    "ReferenceBuilder",
    "ScriptBuilder",
    "available",
    "select",
]
