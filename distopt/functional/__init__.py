"""Optimizers that are handed their gradients: state and arithmetic, with no communication."""

from distopt.functional.classes import _FunctionalAdagrad, _FunctionalAdam, _FunctionalAdamW, _FunctionalSGD

__all__ = ["_FunctionalAdagrad", "_FunctionalAdam", "_FunctionalAdamW", "_FunctionalSGD"]
