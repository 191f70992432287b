"""The reference kernel with its formulas compiled by TorchScript."""

import inspect
import warnings
from types import SimpleNamespace

import torch

from distopt.kernels import formulas
from distopt.kernels.reference import ReferenceKernel


class ScriptKernel(ReferenceKernel):
    name = "script"

    def __init__(self) -> None:
        with warnings.catch_warnings():
            # Whoever names this kernel has chosen TorchScript; the docs say that it is deprecated.
            warnings.filterwarnings("ignore", message=r".*torch\.jit\.script")
            functions = inspect.getmembers(formulas, inspect.isfunction)
            self.math = SimpleNamespace(**{name: torch.jit.script(function) for name, function in functions})
