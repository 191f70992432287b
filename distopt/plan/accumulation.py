"""How one rank's micro-batches make an update."""

from dataclasses import dataclass
from typing import Protocol


class Window(Protocol):
    """The two places where the runtime can keep a micro-batch that has ended, until the update."""

    def keep_reduced(self) -> None:
        """In the total of all ranks."""

    def keep_local(self) -> None:
        """In a sum of this rank's own."""


@dataclass(frozen=True)
class Accumulation:
    """Every micro-batch is reduced. Without the stage, each is a window by itself."""

    steps: int = 1

    def closes(self, ended: int) -> bool:
        """Whether the micro-batch after that many ends the window."""
        return ended + 1 >= self.steps

    def reduces(self, ended: int) -> bool:
        return True

    def sent_weight(self, of_micro_batch: float, of_window: float) -> float:
        """The sample weight of what this rank hands to a reduction."""
        return of_micro_batch

    def keep(self, window: Window) -> None:
        window.keep_reduced()


class LocalAccumulation(Accumulation):
    """Micro-batches add up on each rank, and the last one reduces them all."""

    def reduces(self, ended: int) -> bool:
        return self.closes(ended)

    def sent_weight(self, of_micro_batch: float, of_window: float) -> float:
        return of_window

    def keep(self, window: Window) -> None:
        window.keep_local()
