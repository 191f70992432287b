"""Op builders: each says whether its kernel can run here, and loads it on first use.

They have the members of DeepSpeed's builders, but compile nothing: the extension is built at install.
"""

import os
import warnings
from difflib import get_close_matches
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from distopt._compat import ops
from distopt.errors import DistoptError
from distopt.kernels.checks import DTYPES
from distopt.kernels.compact import PLAIN, Storage
from distopt.kernels.deepspeed import AdamOp
from distopt.kernels.interface import Kernel

_SOURCES = Path(__file__).parent / "csrc"


class OpBuilder:
    NAME: str
    BUILD_VAR: str
    """The environment variable that switches the kernel off when it is 0."""
    _DEVICE: str | None = None
    """The one type of device that the kernel is for, if there is one."""
    _ON_TRIAL = False
    """It is compiled for the device at run time, and must agree with `reference` there before it is used."""

    def __init_subclass__(cls) -> None:
        cls.BUILD_VAR = f"DISTOPT_BUILD_{cls.NAME.upper()}"

    def absolute_name(self) -> str:
        return f"distopt.kernels.{self.NAME}"

    def sources(self) -> list[str]:
        return []

    def include_paths(self) -> list[str]:
        return []

    def why_not(
        self, device: torch.device | str | None = None, dtype: torch.dtype = torch.float32
    ) -> str | None:
        """Why the kernel cannot update such parameters, or None. The device defaults to its own."""
        device = torch.device(device or self._DEVICE or "cpu")
        if os.environ.get(self.BUILD_VAR) == "0":
            return f"{self.BUILD_VAR}=0 switches it off"
        if dtype.to_real() not in DTYPES:
            return f"it takes floating-point tensors of 16 to 64 bits, not {dtype}"
        if self._DEVICE not in (None, device.type):
            return f"it takes {self._DEVICE} tensors, not {device.type} ones"
        return self._obstacle(device, dtype.to_real())

    def is_compatible(self, verbose: bool = False) -> bool:
        reason = self.why_not()
        if verbose and reason is not None:
            print(f"The {self.NAME} kernel cannot run: {reason}.")
        return reason is None

    def load(self, verbose: bool = False) -> AdamOp:
        """An object whose `multi_tensor_adam` runs on this kernel."""
        reason = self.why_not()
        if reason is not None:
            raise DistoptError(f"The {self.NAME} kernel cannot run: {reason}. Use another builder.")
        return AdamOp(partial(select, self._kernel_name()))

    def _obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return None

    def _kernel_name(self) -> str:
        return self.NAME


class ReferenceBuilder(OpBuilder):
    NAME = "reference"


class ForeachBuilder(OpBuilder):
    NAME = "foreach"


class ScriptBuilder(OpBuilder):
    NAME = "script"

    def _obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if not hasattr(torch.jit, "script"):
            return "this torch has no TorchScript"
        return "PYTORCH_JIT=0 switches TorchScript off" if os.environ.get("PYTORCH_JIT") == "0" else None


class FusedBuilder(OpBuilder):
    NAME = "fused"

    def _obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None:
        return (
            None if ops.has_fused("adam", device) else f"this torch has no fused optimizers for {device.type}"
        )


class NativeBuilder(OpBuilder):
    NAME = "native"
    _DEVICE = "cpu"

    def sources(self) -> list[str]:
        return sorted(map(str, _SOURCES.glob("*.c")))

    def include_paths(self) -> list[str]:
        return [str(_SOURCES)]

    def _obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None:
        error = _import_error("distopt.kernels._native")
        if isinstance(error, ModuleNotFoundError):
            return (
                "its extension was not built; install gcc or clang and Python's headers, then distopt again"
            )
        return None if error is None else f"its extension does not load ({error}); install distopt again"


class TritonBuilder(OpBuilder):
    NAME = "triton"
    # Triton's interpreter, which is for tests, reads addresses on the host.
    _DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    _ON_TRIAL = True

    def _obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None:
        if not _is_installed("triton"):
            return "Triton is not installed; on Linux it comes with torch's builds for CUDA"
        return "there is no GPU" if device.type == "cuda" and not torch.cuda.is_available() else None


class HpuBuilder(OpBuilder):
    NAME = "hpu"
    _DEVICE = "hpu"

    def _obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None:
        error = _import_error("habana_frameworks.torch.core")
        if error is not None:
            return f"Intel Gaudi's software does not load ({error})"
        if not hasattr(torch.ops.hpu, "optimizer_adamw"):
            return "this version of habana_frameworks has no torch.ops.hpu.optimizer_adamw"
        return "a Gaudi has no float64" if dtype == torch.float64 else None


class FusedAdamBuilder(OpBuilder):
    """Stands in for DeepSpeed's builder of this name. Its operator picks the best kernel at each call."""

    NAME = "fused_adam"

    def absolute_name(self) -> str:
        return "distopt.kernels.deepspeed"

    def _kernel_name(self) -> str:
        return "auto"


BUILDERS = {
    builder.NAME: builder()
    for builder in (
        NativeBuilder,
        TritonBuilder,
        HpuBuilder,
        FusedBuilder,
        ForeachBuilder,
        ReferenceBuilder,
        ScriptBuilder,
    )
}
"""Best first."""


@cache
def _import_error(module: str) -> Exception | None:
    try:
        import_module(module)
    except (ImportError, OSError) as error:
        return error.with_traceback(None)
    return None


@cache
def _is_installed(package: str) -> bool:
    return find_spec(package) is not None


@cache
def _kernel(name: str) -> Kernel:
    return getattr(import_module(BUILDERS[name].absolute_name()), f"{name.capitalize()}Kernel")()


def needs_trial(name: str) -> bool:
    return BUILDERS[name]._ON_TRIAL


@cache
def failed_trial(name: str, device: torch.device, dtype: torch.dtype, storage: Storage = PLAIN) -> str | None:
    """How an `available` kernel fails on this very device, or None. The first call may take seconds."""
    if not needs_trial(name):
        return None
    try:
        with torch.no_grad():
            failure = import_module("distopt.kernels.trial").disagreement(
                _kernel(name), device, dtype.to_real(), storage
            )
    except Exception as error:  # A compiler can fail in any way.
        failure = f"it raised {type(error).__name__}: {error}"
    return failure and f"in a trial with {dtype} on {device}, {failure}"


@cache
def _warn_once(name: str, failure: str) -> None:
    warnings.warn(
        f"distopt uses a slower kernel in place of {name}: {failure}\n"
        f"To do so without this warning, set {BUILDERS[name].BUILD_VAR}=0.",
        stacklevel=2,
    )


def available(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The kernels that can update such parameters, best first. Complex ones count as their real view."""
    return [name for name, builder in BUILDERS.items() if builder.why_not(device, dtype) is None]


def require(name: str) -> None:
    """Raise unless the kernel of that name can run here, on some device."""
    _check_name(name)
    reason = None if name == "auto" else BUILDERS[name].why_not()
    if reason is not None:
        raise DistoptError(f"The {name} kernel cannot run: {reason}. Use the kernel auto.")


def _check_name(name: str) -> None:
    if name != "auto" and name not in BUILDERS:
        hint = "".join(f" Did you mean {match!r}?" for match in get_close_matches(str(name), BUILDERS, n=1))
        raise DistoptError(f"There is no kernel {name!r}.{hint} Use one of: auto, {', '.join(BUILDERS)}.")


def select(name: str, device: torch.device, dtype: torch.dtype, storage: Storage = PLAIN) -> Kernel:
    """The kernel of that name, or the best one for "auto"."""
    _check_name(name)
    for candidate in BUILDERS if name == "auto" else (name,):
        reason = BUILDERS[candidate].why_not(device, dtype)
        if reason is None:
            if (reason := failed_trial(candidate, device, dtype, storage)) is None:
                return _kernel(candidate)
            if name == "auto":
                _warn_once(candidate, reason)
    others = [other for other in available(device, dtype) if other != name]
    remedy = (
        f"Use one of: auto, {', '.join(others)}." if others else "Use fp32, fp64, bf16 or fp16 parameters."
    )
    raise DistoptError(f"The {name} kernel cannot run: {reason}. {remedy}")


multi_tensor_adam = AdamOp(partial(select, "auto")).multi_tensor_adam
