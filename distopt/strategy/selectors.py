"""How a strategy picks ranks and parameters."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any

from distopt.strategy.values import as_whole, show

_SPAN = re.compile(r"([0-9]{1,9}|last)(?: *- *([0-9]{1,9}|last))?")
RANK_FORMS = 'Write one of these forms: 3, "2-5", "0,2", last, "local:0", "node:1".'


@dataclass(frozen=True)
class Place:
    """Where a process runs. `rank` is its global rank, and `local_rank` counts within its node."""

    rank: int
    local_rank: int
    node: int


@dataclass(frozen=True)
class RankSelector:
    """A key under `ranks:`. Its spans include both ends, and `None` stands for the last rank."""

    field: str
    spans: tuple[tuple[int | None, int | None], ...]

    @classmethod
    def parse(cls, text: str) -> "RankSelector":
        prefix, colon, body = text.lower().rpartition(":")
        field = {"local": "local_rank", "node": "node"}.get(prefix.strip()) if colon else "rank"
        if field is None:
            raise ValueError(f"{show(text)} is not a rank selector. {RANK_FORMS}")
        spans = []
        for part in body.split(","):
            match = _SPAN.fullmatch(part.strip())
            if match is None:
                raise ValueError(f"{show(text)} is not a rank selector. {RANK_FORMS}")
            low, high = (None if end == "last" else int(end) for end in (match[1], match[2] or match[1]))
            if colon and None in (low, high):
                raise ValueError("`last` counts global ranks only. Give local ranks and nodes by number.")
            if high is not None and (low is None or low > high):
                raise ValueError(f"the range {match[0]} runs backwards. Write {match[2]}-{match[1]}.")
            spans.append((low, high))
        return cls(field, tuple(spans))

    def numbers(self, world_size: int) -> set[int]:
        """The values of `field` that are selected, among those that such a world can have."""
        last = world_size - 1
        return {
            number
            for low, high in self.spans
            for number in range(last if low is None else low, 1 + (last if high is None else min(high, last)))
        }


@dataclass(frozen=True)
class ParameterSelector:
    """Picks parameters by a glob on their names, or by their number of dimensions."""

    pattern: str | None = None
    ndim: int | None = None

    @classmethod
    def parse(cls, value: Any) -> "ParameterSelector":
        if isinstance(value, cls):
            return value
        if isinstance(value, str) and value:
            return cls(pattern=value)
        if isinstance(value, dict) and list(value) == ["ndim"] and as_whole(value["ndim"]) >= 0:
            return cls(ndim=as_whole(value["ndim"]))
        raise ValueError(
            f"{show(value)} is not a parameter selector. "
            'Write a pattern in quotes, as in "*.bias", or a number of dimensions, as in {ndim: 1}.'
        )

    def matches(self, name: str, ndim: int) -> bool:
        return ndim == self.ndim if self.pattern is None else fnmatchcase(name, self.pattern)

    def __str__(self) -> str:
        return f"{{ndim: {self.ndim}}}" if self.pattern is None else f'"{self.pattern}"'


def format_ranks(ranks: Iterable[int]) -> str:
    """For example "rank 3" or "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    if not ordered:
        return "no rank"
    spans = []
    for _, pairs in groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        spans.append(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]))
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(spans)
