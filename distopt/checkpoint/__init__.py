"""Checkpoints that load on any world size. docs/checkpoints.md specifies their format."""

from distopt.checkpoint.folder import latest
from distopt.checkpoint.loading import load
from distopt.checkpoint.saving import save

__all__ = ["latest", "load", "save"]
