"""The data of a sum, and views of it that are cut once and used again at every step."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

Range = tuple[int, int]
Value = TypeVar("Value")


class Prepared:
    """Remembers what was made for each purpose, in the last few of its variants."""

    def __init__(self) -> None:
        self._made: dict[Hashable, dict[Hashable, Any]] = defaultdict(dict)

    def get(self, purpose: Hashable, variant: Hashable, make: Callable[..., Value], *args: Any) -> Value:
        made = self._made[purpose]
        if variant not in made:
            if len(made) >= 4:
                del made[next(iter(made))]
            made[variant] = make(*args)
        return made[variant]


class Spans(NamedTuple):
    """A flat buffer, of which some spans may lie elsewhere. That saves copying a large gradient into it.

    All ranks divide the buffer alike. Whoever keeps `prepared` for the next sum gives the same buffer,
    bounds and cuts with it.
    """

    flat: Tensor
    bounds: Sequence[Range]
    """In rising order. What lies between two spans is padding, and does not travel."""
    loose: dict[int, Tensor]
    """By its start, a tensor that stands for a whole span this time."""
    prepared: Prepared

    @classmethod
    def of(cls, flat: Tensor) -> "Spans":
        return cls(flat, [(0, len(flat))], {}, Prepared())

    def within(self, start: int, stop: int) -> "Parts":
        return self.prepared.get((start, stop), None, Parts, self, [(start, stop)])


class Parts:
    """What the spans have of some ranges: a part for each span in each range."""

    def __init__(self, spans: Spans, ranges: Iterable[Range]) -> None:
        self.bounds: list[Range] = []
        self.origins: list[int] = []
        """For each part, the position of its range."""
        self._places: dict[int, list[tuple[int, slice | None]]] = defaultdict(list)
        ends = [end for _, end in spans.bounds]
        for origin, (start, stop) in enumerate(ranges):
            for first, end in spans.bounds[bisect_right(ends, start) : bisect_right(ends, stop) + 1]:
                low, high = max(start, first), min(stop, end)
                if low < high:
                    cut = None if (low, high) == (first, end) else slice(low - first, high - first)
                    self._places[first].append((len(self.bounds), cut))
                    self.bounds.append((low, high))
                    self.origins.append(origin)
        self._views = self.cut(spans.flat, 0)

    def cut(self, tensor: Tensor, start: int) -> list[Tensor]:
        """The same parts of a tensor that holds the buffer's elements from `start` on."""
        return [tensor[low - start : high - start] for low, high in self.bounds]

    def tensors(self, spans: Spans) -> list[Tensor]:
        """The parts as they are this time."""
        if not spans.loose:
            return self._views
        views = self._views.copy()
        for first, tensor in spans.loose.items():
            for position, cut in self._places.get(first, ()):
                views[position] = tensor if cut is None else tensor[cut]
        return views


class Chunk(NamedTuple):
    """What the ranks have for `start:stop` of this rank's part of a buffer."""

    spans: Spans
    start: int
    stop: int
    theirs: Sequence[Tensor]
    """From `start` on, the data of each other rank whose weight is not 0."""
    factors: list[float]
    """This rank's weight unless it is 0, and then theirs."""

    def place(self) -> Hashable:
        """Equal for the chunks of one range that lie in the same memory."""
        return self.spans.flat.data_ptr(), *map(Tensor.data_ptr, self.theirs)


class Addends(Parts):
    """Some ranges of a chunk, as each rank has them. They serve every chunk in the same `place`."""

    def __init__(self, chunk: Chunk, ranges: Iterable[Range]) -> None:
        clamped = ((max(start, chunk.start), min(stop, chunk.stop)) for start, stop in ranges)
        super().__init__(chunk.spans, clamped)
        self.theirs = [self.cut(tensor, chunk.start) for tensor in chunk.theirs]

    def terms(self, chunk: Chunk) -> list[list[Tensor]]:
        """The parts, for each of the chunk's factors."""
        if len(chunk.factors) == len(self.theirs):
            return self.theirs
        return [self.tensors(chunk.spans), *self.theirs]
