"""The message that ends a backward."""

from array import array
from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits


class Trailer(NamedTuple):
    """What one rank has seen of a backward pass; or, merged, what any has."""

    used: Bits
    """The shared parameters that have a gradient, as `Program.widened` has them."""
    late: int
    """A parameter that got a second gradient after its bucket had left, or -1."""
    failed: int
    """A rank whose backward raised an exception, or -1."""
    arrivals: Sequence[int]
    """For each shared bucket, its place in the order in which the buckets were filled."""

    def pack(self, shared: Bits) -> bytes:
        numbers = array("i", (len(self.arrivals), self.late, self.failed, *self.arrivals))
        return numbers.tobytes() + bits.to_bytes(self.used, shared.bit_length())

    @classmethod
    def unpack(cls, row: bytes) -> "Trailer":
        end = 4 * (3 + array("i", row[:4])[0])
        _, late, failed, *arrivals = array("i", row[:end])
        return cls(int.from_bytes(row[end:], "little"), late, failed, arrivals)

    @classmethod
    def merge(cls, shared: Bits, rows: Sequence[bytes]) -> bytes:
        if len(distinct := set(rows)) == 1:
            return rows[0]
        used, late, failed, arrivals = zip(*map(cls.unpack, distinct), strict=True)
        return cls(reduce(or_, used), max(late), max(failed), list(map(max, *arrivals))).pack(shared)
