"""The meta-optimizers, one to a file, and the chain that a strategy makes of them. No torch on import.

To add one, write a file in this folder with a subclass of `Stage`. The chain finds it there.
"""

from distopt.meta.chain import STAGE_STATE, STAGES, Chain
from distopt.meta.job import Job

__all__ = ["STAGES", "STAGE_STATE", "Chain", "Job"]
