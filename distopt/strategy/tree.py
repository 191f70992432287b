"""A strategy's values, each with the place where it was written."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from distopt.errors import StrategyError

MAX_DEPTH = 32
MAX_VALUES = 200_000
# In all keys and values together. Text that is used again counts again, as it does in a copy or a message.
MAX_CHARACTERS = 2**21
IN_A_DICT = "the strategy dict"


@dataclass(frozen=True)
class Node:
    """A scalar, a list of nodes, or a dict from text to nodes."""

    value: Any
    where: str

    def plain(self) -> Any:
        """The value without its places, in fresh containers."""
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value

    def find(self, path: Iterable[str | int]) -> Node:
        """The node at `path`, or its nearest parent that exists."""
        node = self
        for step in map(str, path):
            if isinstance(node.value, dict) and step in node.value:
                node = node.value[step]
            elif isinstance(node.value, list) and step.isdecimal() and int(step) < len(node.value):
                node = node.value[int(step)]
            else:
                break
        return node


class Blank(Node):
    """Nothing follows a key in a file. Unlike a written `null`, that is more likely a slip than a choice."""


def from_mapping(mapping: Mapping[Any, Any]) -> Node:
    """Copy a strategy that was given in Python, under the limits that files have."""
    count = characters = 0

    def copy(value: Any, depth: int) -> Node:
        nonlocal count, characters
        count += 1
        texts = value.keys() if isinstance(value, Mapping) else [value]
        characters += sum(len(text) for text in texts if isinstance(text, str | bytes))
        if characters > MAX_CHARACTERS:
            raise StrategyError(
                f"{IN_A_DICT}: its keys and values have over {MAX_CHARACTERS:,} characters. Use less text."
            )
        if depth > MAX_DEPTH or count > MAX_VALUES:
            raise StrategyError(
                f"{IN_A_DICT}: it is nested more than {MAX_DEPTH} deep or has more than {MAX_VALUES:,} "
                "values. Check that it does not contain itself."
            )
        if isinstance(value, Mapping):
            children = {str(key): copy(child, depth + 1) for key, child in value.items()}
            if len(children) < len(value):
                raise StrategyError(
                    f"{IN_A_DICT}: one of the keys {list(value)} is given twice, as a number and as text. "
                    "Keep one of the two."
                )
            return Node(children, IN_A_DICT)
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return Node([copy(child, depth + 1) for child in value], IN_A_DICT)
        return Node(value, IN_A_DICT)

    return copy(mapping, 0)
