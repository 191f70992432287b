"""Op builders: each says whether its kernel can run here, and loads it on first use."""

from difflib import get_close_matches
from functools import cache
from importlib import import_module

import torch

from distopt._compat import ops
from distopt.errors import DistoptError
from distopt.kernels.checks import DTYPES
from distopt.kernels.interface import Kernel


class OpBuilder:
    NAME: str

    def absolute_name(self) -> str:
        return f"distopt.kernels.{self.NAME}"

    def why_not(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """The reason why the kernel cannot update such parameters, or None if it can."""
        if dtype not in DTYPES:
            return f"it takes {', '.join(map(str, DTYPES))}, not {dtype}"
        return None

    def load(self) -> Kernel:
        return _instance(self.absolute_name(), f"{self.NAME.capitalize()}Kernel")


@cache
def _instance(module: str, name: str) -> Kernel:
    return getattr(import_module(module), name)()


class ReferenceBuilder(OpBuilder):
    NAME = "reference"


class ForeachBuilder(OpBuilder):
    NAME = "foreach"


class ScriptBuilder(OpBuilder):
    NAME = "script"


class FusedBuilder(OpBuilder):
    NAME = "fused"

    def why_not(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if not ops.has_fused("adam", device):
            return f"this torch has no fused optimizers for {device.type} tensors"
        return super().why_not(device, dtype)


BUILDERS = {b.NAME: b for b in (FusedBuilder(), ForeachBuilder(), ReferenceBuilder(), ScriptBuilder())}
"""Best first."""


def available(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The kernels that can update such parameters, best first. Complex ones count as their real view."""
    return [name for name, builder in BUILDERS.items() if builder.why_not(device, dtype.to_real()) is None]


def select(name: str, device: torch.device, dtype: torch.dtype) -> Kernel:
    """The kernel of that name, or the best one for "auto"."""
    if name == "auto":
        name = next(iter(available(device, dtype)), "reference")
    if name not in BUILDERS:
        hint = "".join(f" Did you mean {match!r}?" for match in get_close_matches(str(name), BUILDERS, n=1))
        raise DistoptError(f"There is no kernel {name!r}.{hint} Use one of: auto, {', '.join(BUILDERS)}.")
    reason = BUILDERS[name].why_not(device, dtype.to_real())
    if reason is not None:
        others = available(device, dtype)
        remedy = f"Use one of: auto, {', '.join(others)}." if others else "Use floating-point parameters."
        raise DistoptError(f"The {name} kernel cannot run: {reason}. {remedy}")
    return BUILDERS[name].load()
