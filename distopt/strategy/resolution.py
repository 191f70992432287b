"""A validated strategy, and what it comes to on each rank."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from distopt.errors import StrategyError
from distopt.fields.values import show
from distopt.strategy.layers import merge, validate
from distopt.strategy.presets import locate
from distopt.strategy.problems import Problem, report
from distopt.strategy.reader import read
from distopt.strategy.schema import Settings
from distopt.strategy.selectors import Place, RankSelector
from distopt.strategy.tree import Node, from_mapping

# Like an alias, each entry under `ranks` stands for a copy of the top level.
_MOST_REPEATED_CHARACTERS = 2**22


@dataclass(frozen=True)
class _Override:
    key: str
    selector: RankSelector
    layer: Node


class Strategy:
    """Which meta-optimizers run on which ranks; docs/strategy.md lists the keys.

    `source` is the name of a preset, the path of a YAML or JSON file, a mapping with the same content,
    another `Strategy`, or `None` for plain data parallel training. Anything invalid raises `StrategyError`
    here, also under a rank selector that this run does not reach.
    """

    _base: Node
    _overrides: tuple[_Override, ...]

    def __init__(self, source: str | os.PathLike[str] | Mapping[str, Any] | Strategy | None = None) -> None:
        if isinstance(source, Strategy):
            self._base, self._overrides = source._base, source._overrides
            return
        root = _load(source)
        # `$schema` is how a JSON file points an editor to the schema.
        apart = ("ranks", "$schema") if isinstance(root.find(["$schema"]).value, str) else ("ranks",)
        common = {key: node for key, node in root.value.items() if key not in apart}
        self._base = Node(common, root.where)
        _settings(merge([self._base]))
        self._overrides = _read_overrides(root)
        self._check_overrides()

    def _check_overrides(self) -> None:
        if len(self._overrides) * len(repr(self._base.plain())) > _MOST_REPEATED_CHARACTERS:
            raise StrategyError(
                f"{self._overrides[0].layer.where}: ranks: each entry repeats the top level, and together "
                f"they have over {_MOST_REPEATED_CHARACTERS:,} characters. Select ranks by ranges and "
                "parameters by patterns."
            )
        given_earlier: set[tuple[str, ...]] = set()
        for override in self._overrides:
            merged = merge([self._base, override.layer])
            result = validate(merged)
            if isinstance(result, list):
                # Whether an earlier override supplies a required key depends on the rank: `resolve` decides.
                problems = [p for p in result if not (p.is_missing_key and p.path in given_earlier)]
                if problems:
                    raise report(problems, merged, ("ranks", override.key))
            for key, block in override.layer.value.items():
                if isinstance(block.value, dict):
                    given_earlier.update((key, option) for option in block.value)
                    given_earlier.update([(key,)] if block.value.keys() - {"enabled"} else [])

    def to_dict(self) -> dict[str, Any]:
        """The keys as they were given, in plain data that builds an equal strategy."""
        content = self._base.plain()
        if self._overrides:
            content["ranks"] = {override.key: override.layer.plain() for override in self._overrides}
        return _as_data(content)

    def _meaning(self) -> list[Any]:
        """Equal for strategies that differ only in spelling, such as `true` for a block's defaults."""
        base = merge([self._base])
        layers = [(override.key, _as_data(merge([override.layer]).plain())) for override in self._overrides]
        # An override may switch on a block that is off, with the options that the top level gives it.
        return [_as_data(base.plain()), layers] if layers else [_settings(base)]

    def __eq__(self, other: object) -> bool:
        return self._meaning() == other._meaning() if isinstance(other, Strategy) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(override.key for override in self._overrides))

    def __repr__(self) -> str:
        return f"Strategy({self.to_dict()})"


def _as_data(value: Any) -> Any:
    """A dict may hold NumPy's numbers and torch's dtypes, which loggers do not take."""
    if isinstance(value, dict):
        return {key: _as_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_data, value))
    if getattr(value, "shape", None) == ():
        return value.item()
    return str(value) if type(value).__name__ == "dtype" else value


def overridden(strategy: Strategy, values: Mapping[str, Any]) -> Strategy:
    """With other values for some keys of the top level."""
    result = Strategy(strategy)
    result._base = Node(strategy._base.value | from_mapping(values).value, strategy._base.where)
    return result


def _load(source: object) -> Node:
    if source is None or isinstance(source, Mapping):
        return from_mapping(source or {})
    if not isinstance(source, str | os.PathLike):
        raise StrategyError(
            f"{show(source)} is not a strategy. Give a preset's name, a path, a dict, a Strategy or None."
        )
    root = read(locate(source))
    if not isinstance(root.value, dict):
        raise StrategyError(
            f"{root.where}: a strategy is a mapping, but the file holds {show(root.plain())}. "
            "Write one `key: value` per line, with a space after the colon."
        )
    return root


def _read_overrides(root: Node) -> tuple[_Override, ...]:
    ranks = root.value.get("ranks")
    if ranks is None or ranks.value is None:
        return ()
    if not isinstance(ranks.value, dict):
        message = f"{show(ranks.plain())} is not a mapping. Write it as in ranks: {{0: {{overlap: false}}}}."
        raise report([Problem(("ranks",), message)], root)
    overrides = []
    for key, layer in ranks.value.items():
        try:
            selector = RankSelector.parse(key)
        except ValueError as error:
            raise report([Problem(("ranks", key), str(error))], root) from None
        if not isinstance(layer.value, dict):
            # Between braces, an unquoted 0,2 is two keys, the first of them without a value.
            message = (
                f"{show(layer.plain())} is not a mapping. Indent the keys that differ under the selector, "
                'and put a selector with a comma in quotes: "0,2".'
            )
            raise report([Problem(("ranks", key), message)], root)
        overrides.append(_Override(key, selector, layer))
    return tuple(overrides)


def _settings(merged: Node) -> Settings:
    result = validate(merged)
    if isinstance(result, list):
        raise report(result, merged)
    return result


@dataclass(frozen=True)
class Resolution:
    """The settings of each member of a process group. Equal settings are one object."""

    settings: tuple[Settings, ...]
    places: tuple[Place, ...]
    warnings: tuple[str, ...]
    _trees: tuple[Node, ...] = field(repr=False, compare=False)
    elsewhere: Mapping[str, Sequence[int]] = field(default_factory=dict, compare=False)
    """The shapes of what the other stages of a pipeline have, by name. A selector may be meant for those."""

    def where(self, index: int, key: str) -> str:
        """The file and line that last set the dotted `key`, or its nearest parent, for member `index`."""
        return self._trees[index].find(key.split(".")).where


def resolve(strategy: Strategy, places: Sequence[Place], world_size: int) -> Resolution:
    """Apply the overrides to the members of a process group, which may be a part of the world."""
    members: dict[tuple[str, int], list[int]] = defaultdict(list)
    for index, place in enumerate(places):
        for name, number in vars(place).items():
            members[name, number].append(index)

    applied: list[list[int]] = [[] for _ in places]
    warnings = []
    for position, override in enumerate(strategy._overrides):
        selector = override.selector
        numbers = selector.numbers(world_size)
        selected = [index for number in numbers for index in members[selector.field, number]]
        for index in selected:
            applied[index].append(position)
        # The nodes and local ranks of processes outside the group are unknown, so those may match.
        if not numbers or (not selected and len(places) == world_size):
            warnings.append(
                f"{override.layer.where}: the selector '{override.key}' matches no rank in a world of "
                f"{world_size}, so its settings are unused. Remove it unless it is meant for a larger run."
            )

    keys = [tuple(positions) for positions in applied]
    trees, settings = {}, {}
    distinct: dict[str, list[Settings]] = defaultdict(list)
    for key in dict.fromkeys(keys):
        trees[key] = merge([strategy._base, *(strategy._overrides[position].layer for position in key)])
        result = _settings(trees[key])
        # A user's options need not be hashable, so they are compared one by one.
        alike = distinct[result.model_dump_json(exclude={"custom"})]
        if result not in alike:
            alike.append(result)
        settings[key] = alike[alike.index(result)]
    return Resolution(
        tuple(settings[key] for key in keys),
        tuple(places),
        tuple(warnings),
        tuple(trees[key] for key in keys),
    )


def resolve_world(strategy: Strategy, world_size: int, per_node: int | None = None) -> Resolution:
    """For all ranks of a run that need not exist, on nodes of equal size. The default is one node."""
    per_node = per_node or world_size
    places = [Place(rank, rank % per_node, rank // per_node) for rank in range(world_size)]
    return resolve(strategy, places, world_size)
