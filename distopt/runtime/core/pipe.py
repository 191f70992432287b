"""The other stages of a pipeline. Each has an optimizer of its own, and they share only a few numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from distopt._compat.pipelining import Schedule
from distopt.errors import StrategyError
from distopt.transport import Control, Transport

Item = TypeVar("Item")


class Stages(nn.Module):
    """One rank's modules. Their place in this one is no part of any name."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        for position, module in enumerate(modules):
            self.add_module(f"_stage{position}_", module)
        self.training = False


@dataclass
class Pipe:
    schedule: Schedule
    control: Control
    """Among the ranks of all stages."""
    members: list[int]
    """The positions there of those that have the same stages as this one."""
    across: Transport
    """To the ranks that make up one copy of the model with this one."""
    elsewhere: dict[str, tuple[int, ...]]
    """The shapes of what other ranks' stages have, by name."""

    def of_members(self, everyones: Sequence[Item]) -> list[Item]:
        return [everyones[member] for member in self.members]

    def add_up(self, number: Tensor, what: str) -> Tensor:
        """Over the stages. All ranks add in one order, and so get the same bits."""
        group = self.across.group
        if group.size == 1:
            return number
        row = torch.zeros(group.size, dtype=number.dtype, device=number.device)
        row[group.rank] = number
        self.across.sum(row, what)
        return row.sum()

    def meet(self, op: int, names: Mapping[Any, str], has_gradient: bool, stops: bool) -> bool:
        """Returns whether any rank has asked to stop."""
        rows = self.control.post(bytes([op, has_gradient, stops]), f"the other stages in {names[op]}")()
        if len(ops := sorted({row[0] for row in rows})) > 1:
            calls = " and ".join(names[one] for one in ops)
            raise StrategyError(f"The stages are in {calls}. Make these calls on all of them, in one order.")
        if len({row[1] for row in rows}) > 1:
            raise StrategyError(
                f"Only some stages have a gradient in {names[op]}. Run the schedule, and clear the "
                "gradients, on all of them."
            )
        return any(row[2] for row in rows)

    def abort(self) -> None:
        self.control.group.abort()
        self.across.abort()

    def close(self, together: bool) -> None:
        self.control.group.close()
        if not together and self.across.group.backend != "gloo":
            self.across.abort()
        self.across.close()
