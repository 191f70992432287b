"""The settings of all ranks, and the refusals that name a key's file, line and ranks."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, Protocol

from distopt.errors import StrategyError
from distopt.fields import ParameterSelector, format_ranks


class Resolution(Protocol):
    """What a strategy comes to on each rank. `distopt.strategy` makes it, from the stages' own blocks."""

    @property
    def settings(self) -> Sequence[Any]: ...

    @property
    def places(self) -> Sequence[Any]: ...

    @property
    def warnings(self) -> Sequence[str]: ...

    @property
    def elsewhere(self) -> Mapping[str, Sequence[int]]:
        """The shapes of what the other stages of a pipeline have, by name."""

    def where(self, index: int, key: str) -> str:
        """The file and line that set a dotted key for one rank."""


class Job:
    """The settings of all ranks. Every rank holds the same job, so each reaches the same verdicts."""

    def __init__(self, resolution: Resolution) -> None:
        self.resolution = resolution
        self.settings = resolution.settings
        self.warnings = list(resolution.warnings)
        self._having: dict[str, list[int]] = {}

    def ranks(self, indices: Iterable[int]) -> str:
        return format_ranks([self.resolution.places[index].rank for index in indices])

    def having(self, key: str) -> list[int]:
        """The ranks on which the dotted `key` is set."""
        if key not in self._having:
            self._having[key] = [index for index, own in enumerate(self.settings) if lookup(own, key)]
        return self._having[key]

    def refusal(self, key: str, message: str, indices: Sequence[int] | None = None) -> StrategyError:
        indices = indices or self.having(key) or range(len(self.settings))
        return StrategyError(
            f"{self.resolution.where(indices[0], key)}: {key} on {self.ranks(indices)}: {message}"
        )

    def require_equal(self, key: str, values: Mapping[int, Any], why: str) -> None:
        """Refuse a key whose value differs between these ranks."""
        first = next(iter(values.values()))
        same = [index for index, value in values.items() if value == first]
        odd = [index for index, value in values.items() if value != first]
        if odd:
            # Point at the few ranks that an override singles out, unless the key is unset on them.
            unset = lookup(self.settings[0].model_validate({}), key)
            named, others = sorted((odd, same), key=lambda side: (values[side[0]] == unset, len(side)))
            where = self.resolution.where(others[0], key)
            raise self.refusal(key, f"it differs from {self.ranks(others)} ({where}). {why}", named)

    def require_matches(
        self,
        key: str,
        selectors: Iterable[ParameterSelector],
        shapes: Mapping[str, Sequence[int]],
        among: str = "the optimizer's parameters",
    ) -> None:
        for selector in selectors:
            named = chain(shapes.items(), self.resolution.elsewhere.items())
            if not any(selector.matches(name, len(shape)) for name, shape in named):
                examples = ", ".join(list(shapes)[:3])
                raise self.refusal(
                    key,
                    f"{selector} matches none of {among}, whose names begin {examples}. "
                    "Correct it or remove it.",
                )


def lookup(settings: Any, key: str) -> Any:
    """The value of a dotted key; None inside a block that is off."""
    value: Any = settings
    for name in key.split("."):
        value = getattr(value, name, None)
    return value
