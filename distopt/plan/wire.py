"""The form in which a bucket's gradients or weights travel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from distopt.plan.storage import ElementState

# ATen's vectorised kernels give the same bits wherever a tensor is cut at a multiple of this.
ALIGN = 64
# As codes, this many elements travel as a byte each and one scale.
BLOCK, BLOCK_BYTES = 256, 260
ITEM_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


@dataclass(frozen=True)
class Wire:
    """This one sends plain numbers. A stage that encodes them hands over a subclass."""

    dtype: str | None = None
    """The type to which they are cast first. None: the plan chooses."""
    alignment: ClassVar[int] = ALIGN
    """Of the slots and cuts of a bucket."""
    to_owners: ClassVar[bool] = False
    """On any transport, each part goes straight to its owner, who adds in fp32."""
    element_state: ClassVar[tuple[ElementState, ...]] = ()
    """What owners keep in order to send weights this way."""
    bucket: ClassVar[str | None] = None
    """The class of a bucket whose weights travel this way, as in `Residence`."""

    def nbytes(self, numel: Any, dtype: str) -> Any:
        """For a number of elements, or an array of such numbers."""
        return numel * ITEM_BYTES[dtype]

    def around(self, transport: Any, spans: Sequence[tuple[int, int]], size: int, like: Sequence[Any]) -> Any:
        """What sums a buffer of this `size` over a transport. Only its `spans` hold values.

        `like` has the device, and the dtypes of the buffer and of the sum.
        """
        return transport
