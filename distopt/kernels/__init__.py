"""Back ends for the arithmetic of an update, and the builders that pick one."""

from distopt.kernels.builders import available, select

__all__ = ["available", "select"]
