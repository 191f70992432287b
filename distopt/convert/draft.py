"""A strategy in the making, which keeps account of what became of each setting of the foreign config."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from distopt.errors import StrategyError
from distopt.fields.values import SWITCHES, as_whole, as_word, is_off, not_a_mapping, show
from distopt.strategy.layers import merge, validate
from distopt.strategy.problems import report
from distopt.strategy.tree import Node

Path = tuple[str, ...]
Value = TypeVar("Value")


class Kind(Enum):
    """The headings of the notes, most important first."""

    UNKNOWN = "Unknown"
    LOST = "Not carried over"
    ASSUMED = "Assumed"
    SCRIPT = "For your script to do"
    NEEDLESS = "Not needed"


Remark = tuple[Kind, str]
_OFF: Remark = (Kind.NEEDLESS, "Switched off.")
_EMPTY: Remark = (Kind.ASSUMED, "This is empty, so it counts as not set.")
_UNKNOWN: Remark = (
    Kind.UNKNOWN,
    "`distopt convert` does not know these keys here, so they have no part in the strategy. Check their "
    "spelling, and see docs/strategy.md for what a strategy can set.",
)
# Globs on the keys by which trainers choose an optimizer or a precision. No format may pass over one.
_CHOICES = """
    optim optim_args optim_target_modules optimizer optimizer_name optimizer_type adafactor
    use_adam_mini use_apollo use_badam use_galore use_muon use_mup
    amp precision mixed_precision *dtype *fp8 *fp16 *bf16 *float16 fp16_opt_level *_master_weights_and_grads
"""


@dataclass(frozen=True)
class Note:
    kind: Kind
    path: Path
    node: Node | None
    """None if the config does not have the key."""
    text: str


def as_count(value: Any) -> int:
    if not 1 <= as_whole(value) <= 1e15:
        raise ValueError(f"{show(value)} is out of range. Use a number from 1 to 1e15.")
    return as_whole(value)


def as_name(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{show(value)} is not a name. Write one, as in AdamW.")
    return str(as_word(value))


def one_of(meanings: Mapping[Any, Value]) -> Callable[[Any], Value]:
    """Reads one of these words, in any case. A number counts as its digits, and `yes` as True."""

    def parse(value: Any) -> Value:
        word = as_word(str(value))
        for choice in (word, SWITCHES.get(word)):
            if choice in meanings:
                return meanings[choice]
        choices = ", ".join(str(choice).lower() for choice in meanings)
        raise ValueError(f"{show(value)} is not known. Use one of: {choices}.")

    return parse


def _path(key: str) -> Path:
    return tuple(key.split("."))


def _renamed(path: Path, names: Mapping[Path, Path]) -> Path:
    for end in range(len(path), 0, -1):
        if path[:end] in names:
            return (*names[path[:end]], *path[end:])
    return path


class Draft:
    """Keys are dotted. Reading a setting does not account for it: `carry` and `note` do."""

    def __init__(self, source: Node, path: str, world_size: int | None) -> None:
        self.source, self.path, self.world_size = source, path, world_size
        self.strategy = Node({}, source.where)
        self.origins: dict[Path, list[str]] = {}
        """For a key of the strategy, the config's keys that it comes from."""
        self.notes: list[Note] = []
        self._accounted: set[Path] = set()
        self._aliases: dict[Path, Path] = {}
        self._read: set[Path] = set()

    def alias(self, key: str, written: str) -> None:
        """From now on, `key` stands for the setting that this config has under another name."""
        self._aliases[_path(key)] = _path(written)

    def _locate(self, key: str) -> Path:
        return _renamed(_path(key), self._aliases)

    def written(self, key: str) -> str:
        return ".".join(self._locate(key))

    def node(self, key: str) -> Node | None:
        node = self.source
        for step in self._locate(key):
            if not isinstance(node.value, dict) or step not in node.value:
                return None
            node = node.value[step]
        return node

    def gives(self, key: str) -> bool:
        node = self.node(key)
        return node is not None and node.value is not None

    def is_auto(self, key: str) -> bool:
        """Configs for Hugging Face leave many values to the Trainer's arguments."""
        node = self.node(key)
        return node is not None and node.value == "auto"

    def get(self, key: str, parse: Callable[[Any], Value], default: Value) -> Value:
        """A setting's value. One that is left empty has its default."""
        path = self._locate(key)
        self._read.add(path)
        for end in range(1, len(path)):
            block = self.source.find(path[:end])
            if block.value is not None and not isinstance(block.value, dict):
                raise self.error(".".join(path[:end]), not_a_mapping(block.plain()))
        node = self.node(key)
        if node is None or node.value is None:
            return default
        try:
            return parse(node.plain())
        except ValueError as error:
            raise self.error(key, str(error)) from None

    def error(self, key: str, message: str) -> StrategyError:
        return StrategyError(f"{self.source.find(self._locate(key)).where}: {self.written(key)}: {message}")

    def has(self, target: str) -> bool:
        return any(path[: len(_path(target))] == _path(target) for path in self.origins)

    def carry(self, target: str, value: Any, *keys: str) -> None:
        """Set a key of the strategy from these settings."""
        where = self.source.find(self._locate(next(filter(self.gives, keys), keys[0]))).where
        *parents, last = _path(target)
        node = self.strategy
        for step in parents:
            node = node.value.setdefault(step, Node({}, where))
        node.value[last] = _as_node(value, where)
        self.origins.setdefault(_path(target), []).extend(map(self.written, filter(self.gives, keys)))
        self._accounted.update(map(self._locate, filter(self.gives, keys)))

    def copy(self, target: str, key: str, parse: Callable[[Any], Value], default: Value) -> Value:
        """Carry a setting over as it is."""
        value = self.get(key, parse, default)
        self.carry(target, value, key)
        return value

    def carry_if(self, is_on: bool, target: str, value: Any, key: str) -> None:
        if is_on:
            self.carry(target, value, key)
        else:
            self.note_off(key)

    def note(self, kind: Kind, key: str, text: str) -> None:
        """Say what became of a setting, with all that is inside it, or of its default."""
        self.notes.append(Note(kind, self._locate(key), self.node(key), text))
        self._accounted.add(self._locate(key))

    def note_if_given(self, kind: Kind, keys: str | Iterable[str], text: str) -> None:
        for key in [keys] if isinstance(keys, str) else keys:
            if self.node(key) is not None:
                self.note(kind, key, text)

    def note_off(self, *keys: str) -> None:
        self.note_if_given(Kind.NEEDLESS, keys, _OFF[1])

    def finish(self, remarks: Mapping[Remark, str], about_numbers: Collection[str]) -> None:
        """List all other settings, and check the values. `remarks` has globs on keys, between blanks.

        A 0 is a switch that is off, unless its key is unknown or has one of the texts `about_numbers`.
        """
        globs = {glob: remark for remark, words in remarks.items() for glob in words.split()}
        self.notes += self._rest(self.source, (), globs, about_numbers)
        merged = merge([self.strategy])
        if isinstance(problems := validate(merged), list):
            raise report(problems, merged)

    def _rest(
        self, block: Node, within: Path, globs: Mapping[str, Remark], about_numbers: Collection[str]
    ) -> Iterator[Note]:
        for key, node in block.value.items():
            path = (*within, key)
            if path in self._accounted:
                continue
            dotted = ".".join(_renamed(path, {written: key for key, written in self._aliases.items()}))
            remark = next((remark for glob, remark in globs.items() if fnmatchcase(dotted, glob)), None)
            was_read = any(other[: len(path)] == path for other in self._accounted | self._read)
            known_inside = any(glob.startswith(f"{dotted}.") for glob in globs)
            if isinstance(node.value, dict) and node.value and (was_read or known_inside):
                yield from self._rest(node, path, globs, about_numbers)
                continue
            kind, text = remark or _UNKNOWN
            off = _is_off(node.plain(), is_switch=text not in about_numbers)
            is_choice = any(fnmatchcase(dotted.rpartition(".")[2], glob) for glob in _CHOICES.split())
            if was_read and node.value is None:
                kind, text = _EMPTY
            elif off and kind is not Kind.NEEDLESS and (remark or was_read or known_inside or is_choice):
                kind, text = _OFF
            elif is_choice and not remark:
                raise StrategyError(
                    f"{node.where}: {show('.'.join(path))} chooses an optimizer or a precision, and cannot "
                    "be carried over. Convert the file without this key, and make that choice in the "
                    "strategy or in your script."
                )
            yield Note(kind, path, node, text)


def _as_node(value: Any, where: str) -> Node:
    if isinstance(value, dict):
        value = {key: _as_node(item, where) for key, item in value.items()}
    elif isinstance(value, list):
        value = [_as_node(item, where) for item in value]
    return Node(value, where)


def as_mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(not_a_mapping(value))
    return value


def _is_off(value: Any, is_switch: bool) -> bool:
    if isinstance(value, dict):
        return not value or _is_off(value.get("enabled", True), is_switch=True)
    word = str(value).lower()
    return value in (None, [], "") or value is False or (is_switch and (word == "0" or is_off(word)))
