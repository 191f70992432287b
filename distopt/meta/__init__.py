"""The meta-optimizers, one to a file, and the chain that a strategy makes of them."""

from distopt.meta.chain import Chain

__all__ = ["Chain"]
