"""From a strategy file to validated settings for each rank. Nothing here imports torch."""

from distopt.strategy.layers import register_block
from distopt.strategy.resolution import Resolution, Strategy, resolve, resolve_world
from distopt.strategy.selectors import Place, format_ranks

__all__ = ["Place", "Resolution", "Strategy", "format_ranks", "register_block", "resolve", "resolve_world"]
