"""Read a YAML or JSON file into a tree that remembers its lines.

The tree is built from the parser's events. So the limits apply while reading, an alias is never
expanded before it is counted, and no tag can reach a constructor.
"""

import io
import json
import os
import re
import warnings
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from distopt.errors import StrategyError
from distopt.fields.values import SWITCHES, comma_advice, parse_number, show
from distopt.strategy.presets import presets
from distopt.strategy.tree import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES, Blank, Node

MAX_BYTES = 2**20
# The parser is slow: it would take many seconds over the values that fit into MAX_BYTES.
MAX_WRITTEN = 20_000

_CORE_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_NOT_FINITE = re.compile(r"[-+]?\.(inf|nan)")
# Editors show these as blanks, or not at all, while YAML takes them for letters or line breaks.
# Unicode's NFKC form would miss five of them, and change letters in patterns.
_FALSE_BLANKS = re.compile("[\x85\xa0\u2000-\u200b\u2028\u2029\u202f\u3000\ufeff]")
# Quoted text and YAML's comments are matched only to pass over them. Nothing here can fail and start again.
_SLASHED = re.compile(r""""(?:[^"\\\n]|\\.)*"?|'[^'\n]*'?|#.*|(//.*|/\*(?s:.*?)(?:\*/|(\Z)))""")


def read(path: str | os.PathLike[str]) -> Node:
    """The file's content; an empty mapping if it has none."""
    name = os.fspath(path)
    text = _as_yaml(_decode(_load(name)))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The parser's remarks on YAML versions.
            return _Builder(name, text).document()
    # The parser asserts on a %YAML directive that it does not know, and overflows on a huge escape.
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        raise _syntax_error(error, name, text) from None


def _load(name: str) -> bytes:
    try:
        with open(name, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise StrategyError(
            f"{name}: there is no such strategy file.{_similar_file(Path(name))} Give a path that is "
            f"absolute or starts from {Path.cwd()}, or one of the presets: {', '.join(presets())}."
        ) from None
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise StrategyError(f"{name}: cannot be read ({reason}). Give the path of a YAML file.") from None
    if len(data) > MAX_BYTES:
        raise StrategyError(f"{name}: the file is over 1 MB. Check that this is the strategy file.")
    return data


def _similar_file(path: Path) -> str:
    try:
        close = get_close_matches(path.name, os.listdir(path.parent), n=1)
    except OSError:
        close = []
    if close:
        return f" Did you mean {path.with_name(close[0])}?"
    close = get_close_matches(path.stem.lower(), presets(), n=1)
    return f" Did you mean the preset '{close[0]}'?" if close else ""


def _decode(data: bytes) -> str:
    """Text with plain line ends. YAML and JSON recognise UTF-8, -16 and -32 by the same rule."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError:
        # Such files must keep their no-break spaces and accented patterns. Decoding as UTF-8 with "replace"
        # loses both, and the libraries that guess an encoding change some of them.
        return io.TextIOWrapper(io.BytesIO(data), "cp1252", "replace").read()


def _as_yaml(text: str) -> str:
    """Blank out what a strategy may hold but YAML may not. Every line keeps its number.

    No parser takes all of it: those for JSON with comments lack YAML's syntax, and give no lines.
    """
    text = _without_json_comments(_FALSE_BLANKS.sub(" ", text.removesuffix("\x1a")))
    return "\n".join(map(_without_plain_tabs, text.split("\n")))


def _without_json_comments(text: str) -> str:
    """Editors and DeepSpeed allow // and /* */ in JSON. YAML would take them for a part of the next key."""

    def blank(match: re.Match[str]) -> str:
        is_comment = match[1] is not None and match[2] is None
        return " " + "\n" * match[0].count("\n") if is_comment else match[0]

    bare = _SLASHED.sub(blank, text)
    return bare if re.match(r"(?:\s|#.*\n)*\{", bare) else text


def _without_plain_tabs(line: str) -> str:
    """Only in the indentation is a tab ambiguous, but the parser refuses it in other places too."""
    rest = line.strip(" \t")
    if not rest or rest.startswith("#"):
        return line.replace("\t", " ").rstrip(" ")
    return line[: len(line) - len(line.lstrip(" \t"))] + rest.replace("\t", " ")


def _syntax_error(error: Exception, name: str, text: str) -> StrategyError:
    if isinstance(error, ReaderError):
        line = text.count("\n", 0, error.position) + 1
        return StrategyError(
            f"{name}:{line}: the control character U+{error.character:04X} is not allowed. "
            "Remove it or, if the file is damaged or is not plain text, save it again as UTF-8."
        )
    if not isinstance(error, MarkedYAMLError) or error.problem_mark is None:
        return StrategyError(f"{name}: this is not valid YAML ({error}). Correct the syntax.")
    line = error.problem_mark.line + 1
    source = "".join(text.split("\n")[line - 1 : line])
    if "\t" in source.partition("#")[0]:
        return StrategyError(f"{name}:{line}: YAML does not allow a tab here. Replace tabs with spaces.")
    if source.startswith("```"):
        return StrategyError(f"{name}:{line}: this is a Markdown fence. Remove the lines with backticks.")
    if comment := re.search(r"^ *//", text, re.MULTILINE):
        line = text.count("\n", 0, comment.start()) + 1
        return StrategyError(f"{name}:{line}: // does not start a comment in YAML. Start it with # instead.")
    if "alias" in (error.context or ""):
        return StrategyError(f'{name}:{line}: a bare * starts an alias. Put a pattern in quotes: "*.bias".')
    start = error.context_mark.line + 1 if error.context_mark else line
    context = f" ({error.context}, from line {start})" if start != line else ""
    return StrategyError(
        f"{name}:{line}: this is not valid YAML: {error.problem}{context}. "
        "Check the indentation, brackets and quotes, and that a space follows each colon."
    )


def _scalar(event: events.ScalarEvent) -> Any:
    text = event.value
    if event.style or str(event.tag).endswith(":str"):
        # JSON escapes a character beyond U+FFFF as two halves.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    word = text.lower()
    if word in ("", "~", "null"):
        return None
    if word in SWITCHES:
        return SWITCHES[word]
    if _NOT_FINITE.fullmatch(word):
        return float(word.replace(".", ""))
    number = parse_number(text)
    return text if number is None else number


class _Builder:
    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text
        self.events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        # Per anchor: its value, how many values and characters that holds, and how deep they go.
        self.anchors: dict[str, tuple[Any, int, int, int]] = {}
        self.written = 0
        self.count = 0
        self.characters = 0
        self.deepest = 0

    def document(self) -> Node:
        root = None
        for event in self.events:
            if isinstance(event, events.NodeEvent):
                node = self._node(event, depth=0)
                if node.value is None:
                    continue
                if root is not None:
                    raise self._error(event, "a second YAML document starts here. Remove the --- above it.")
                root = node
        return root or Node({}, self.name)

    def _where(self, event: Any) -> str:
        return f"{self.name}:{event.start_mark.line + 1}"

    def _error(self, event: Any, message: str) -> StrategyError:
        return StrategyError(f"{self._where(event)}: {message}")

    def _account(self, event: Any, count: int, characters: int, depth: int) -> None:
        self.written += 1
        self.count += count
        self.characters += characters
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise self._error(event, f"values are nested more than {MAX_DEPTH} deep. Flatten them.")
        if self.written > MAX_WRITTEN:
            raise self._error(
                event,
                f"the file has over {MAX_WRITTEN:,} keys and values. Check that this is the strategy file, "
                "and select ranks by ranges and parameters by patterns.",
            )
        if self.count > MAX_VALUES:
            raise self._error(
                event, f"with its aliases expanded, the file has over {MAX_VALUES:,} values. Use fewer."
            )
        if self.characters > MAX_CHARACTERS:
            raise self._error(
                event,
                f"with its aliases expanded, the file has over {MAX_CHARACTERS:,} characters. Use fewer "
                "aliases of long text.",
            )

    def _node(self, event: Any, depth: int) -> Node:
        if isinstance(event, events.AliasEvent):
            return self._alias(event, depth)
        if event.tag is not None and event.tag not in _CORE_TAGS:
            tag = event.tag.replace("tag:yaml.org,2002:", "!!")
            raise self._error(event, f"the tag {show(tag)} is not supported. Write a plain value.")
        count_before, characters_before = self.count, self.characters
        deepest_before, self.deepest = self.deepest, depth
        self._account(event, 1, len(getattr(event, "value", "")), depth)
        if isinstance(event, events.MappingStartEvent):
            value: Any = self._mapping(depth + 1)
        elif isinstance(event, events.SequenceStartEvent):
            value = [self._node(item, depth + 1) for item in self._children()]
        else:
            self._refuse_run_on(event, depth)
            value = _scalar(event)
        if event.anchor is not None:
            count, characters = self.count - count_before, self.characters - characters_before
            self.anchors[event.anchor] = (value, count, characters, self.deepest - depth)
        self.deepest = max(self.deepest, deepest_before)
        return Node(value, self._where(event))

    def _refuse_run_on(self, event: events.ScalarEvent, depth: int) -> None:
        """After a missing comma, YAML reads the next line's key as more of the same text."""
        first, last = event.start_mark.line + 1, event.end_mark.line + 1
        if depth and event.value and not (event.style or event.anchor or event.tag) and first != last:
            raise StrategyError(
                f"{self.name}:{last}: the text from line {first} runs on into this line. "
                "Look for a missing comma or bracket, and check the indentation."
            )

    def _alias(self, event: Any, depth: int) -> Node:
        if event.anchor not in self.anchors:
            raise self._error(
                event,
                f"{show('*' + event.anchor)} is read as an alias, but no such anchor is complete before it. "
                "Define the anchor first or, if this is a pattern, put it in quotes.",
            )
        value, count, characters, height = self.anchors[event.anchor]
        self._account(event, count, characters, depth + height)
        return Node(value, self._where(event))

    def _children(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), events.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        previous = None
        for key in self._children():
            if not isinstance(key, events.ScalarEvent):
                raise self._error(key, "a key must be a word or a number. Put it in quotes.")
            self._node(key, depth)  # A key can carry a tag too.
            if key.value in own:
                first = own[key.value].where.rpartition(":")[2]
                remedy = "Write <<: [*first, *second]" if key.value == "<<" else "Merge the two"
                raise self._error(key, f"{show(key.value)} is given twice, first on line {first}. {remedy}.")
            event = next(self.events)
            value, kind = self._node(event, depth).value, Node
            if value is None:
                self._refuse_decimal_comma(previous, key)
                kind = Node if getattr(event, "value", "") else Blank
            # A block is reported at the line of its key, not at that of its first entry.
            own[key.value] = kind(value, self._where(key))
            previous = event
        return self._with_merge_key(own)

    def _refuse_decimal_comma(self, value: Any, key: events.ScalarEvent) -> None:
        """Between braces, `lr: 0,5` parses as `lr: 0` and a further key, `5`."""
        if not isinstance(value, events.ScalarEvent) or parse_number(value.value) is None:
            return
        between = self.text[value.end_mark.index : key.start_mark.index]
        if between == "," and parse_number(key.value) is not None:
            raise self._error(key, comma_advice(f"{value.value},{key.value}"))

    def _with_merge_key(self, own: dict[str, Node]) -> dict[str, Node]:
        if "<<" not in own:
            return own
        merge = own.pop("<<")
        inherited: dict[str, Node] = {}
        for source in merge.value if isinstance(merge.value, list) else [merge]:
            if not isinstance(source.value, dict):
                raise StrategyError(f"{merge.where}: << merges mappings only. Give it an alias of one.")
            for key, node in source.value.items():
                if key not in own:
                    inherited.setdefault(key, node)
        return inherited | own
