"""Make a PyTorch optimizer distributed in one line: see `wrap`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distopt.errors import CheckpointError, CommunicationError, DistoptError, StrategyError

if TYPE_CHECKING:
    from distopt import functional, optim
    from distopt.checkpoint import export, latest, load, save
    from distopt.kernels import FusedAdamBuilder
    from distopt.kernels.builders import multi_tensor_adam
    from distopt.optimizer import DistributedOptimizer
    from distopt.register import register_stage
    from distopt.strategy import Strategy
    from distopt.wrapping import wrap

__all__ = [
    "CheckpointError",
    "CommunicationError",
    "DistoptError",
    "DistributedOptimizer",
    "FusedAdamBuilder",
    "Strategy",
    "StrategyError",
    "export",
    "functional",
    "latest",
    "load",
    "multi_tensor_adam",
    "optim",
    "register_stage",
    "save",
    "wrap",
]

# Loaded on first use, so that the command line starts without importing torch.
_HOMES = {
    "DistributedOptimizer": "distopt.optimizer",
    "FusedAdamBuilder": "distopt.kernels",
    "Strategy": "distopt.strategy",
    "export": "distopt.checkpoint",
    "latest": "distopt.checkpoint",
    "load": "distopt.checkpoint",
    "multi_tensor_adam": "distopt.kernels.builders",
    "register_stage": "distopt.register",
    "save": "distopt.checkpoint",
    "wrap": "distopt.wrapping",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in __all__:
        return import_module(f"distopt.{name}")
    raise AttributeError(f"module 'distopt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
