"""Checkpoints that load on any world size, and weights as safetensors. See docs/checkpoint-format.md."""

from distopt.checkpoint.exporting import export
from distopt.checkpoint.loading import latest, load
from distopt.checkpoint.saving import save

__all__ = ["export", "latest", "load", "save"]
