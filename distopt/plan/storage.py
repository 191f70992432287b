"""What is kept for each element of the optimizer's parameters: in which form, and where."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

MASTER = "master_weight"
"""The element state that, where it exists, is updated in place of the weights and then rounded into them."""


class ElementState(NamedTuple):
    """A number that a stage keeps for each element of the optimizer's parameters."""

    name: str
    """Its key in a state dict, and so kept for good."""
    dtypes: Mapping[str, str]
    """Its dtype for each dtype of the weights. Weights of other dtypes have none."""
    start: float | None = None
    """Its first value. None: that of the weight, as the first update finds it."""


@dataclass(frozen=True)
class Columns:
    """The flat tensors that a bucket keeps beside its weights."""

    of_stages: tuple[ElementState, ...] = ()
    state_format: str | None = None
    """Of the optimizer's own: fp32, bf16 or int8. None: the dtype of the masters or the weights."""
    packed: bool = False
    """Of a master, only the 16 bits that its weight lacks are kept."""

    def state_dtype(self, dtype: str) -> str:
        """That of the masters, if weights of this dtype have any."""
        masters = (state.dtypes for state in self.of_stages if state.name == MASTER)
        return next(masters, {}).get(dtype, dtype)


@dataclass(frozen=True)
class Residence:
    """Where one rank keeps its state, and updates. By default that is beside the model."""

    on_host: bool = False
    bucket: str | None = None
    """The class of its buckets, as "module:name", since a plan is made without torch."""
