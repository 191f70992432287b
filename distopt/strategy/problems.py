"""Turn what validation found into messages with the line, the key and the remedy."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import takewhile
from typing import Any, get_args

from pydantic import ValidationError

from distopt.errors import StrategyError
from distopt.fields import Block
from distopt.fields.values import BadKey, KeyPath, MissingKey, not_a_mapping, show
from distopt.strategy.schema import BLOCKS, GENERAL_KEYS
from distopt.strategy.tree import Node

_MOST_SHOWN = 10
BOUNDS = {"gt": "above {:g}", "ge": "of at least {:g}", "lt": "below {:g}", "le": "up to {:,.0f}"}
# What other libraries call our keys, where spelling alone would not find them.
_SYNONYMS = {
    "learning_rate": "lr",
    "type": "name",
    "params": "match",
    "epsilon": "eps",
    "zero": "sharded",
    "zero_optimization": "sharded",
    "sharding": "sharded",
    "lamb": "lars",
    "amp": "precision",
    "gradient_clipping": "clip",
    "max_grad_norm": "clip",
    "clip_value": "max_value",
    "gradient_merge": "accumulate",
    "gradient_accumulation_steps": "accumulate",
}


@dataclass(frozen=True)
class Problem:
    path: KeyPath
    message: str
    is_missing_key: bool = False


def report(problems: list[Problem], tree: Node, within: KeyPath = ()) -> StrategyError:
    """One line per problem. `within` is the path of `tree` in the whole strategy."""
    lines = [
        f"{tree.find(problem.path).where}: {_dotted((*within, *problem.path))}: {problem.message}"
        for problem in problems[:_MOST_SHOWN]
    ]
    if len(problems) > _MOST_SHOWN:
        lines.append(f"There are {len(problems) - _MOST_SHOWN} more problems. Correct those above first.")
    return StrategyError("\n".join(lines))


def _dotted(path: KeyPath) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{_quoted_if_odd(step)}" for step in path)
    return "".join(steps).removeprefix(".")


def _quoted_if_odd(key: str) -> str:
    return key if re.fullmatch(r"[\w,:-]{1,60}", key) else show(key)


def unknown_key(path: KeyPath, known: Collection[str]) -> Problem:
    key = str(path[-1])
    homes = [name for name, block in BLOCKS.items() if key in block.model_fields and name != path[0]]
    close = get_close_matches(key.lower(), known, n=1)
    if key.lower() in known or (key.lower() == "enabled" and len(path) == 2):
        hint = f"Did you mean '{key.lower()}'? Write keys in lower case."
    elif re.split("[:= ]", key)[0] in known:
        hint = "Write a colon and a space between a key and its value."
    elif key.partition(".")[0] in known:
        hint = "Keys have no dots. Write {}: {{{}: ...}}.".format(*key[:100].split(".", 1))
    elif len(path) > 1 and key in (*BLOCKS, *GENERAL_KEYS):
        hint = f"It is not an option of {path[0]}. Indent it as far as {path[0]} itself."
    elif len(path) == 1 and key == "ranks":
        hint = "Overrides do not nest. Give each selector an entry in the outer ranks block."
    elif not known:
        hint = f"This block has no options. Write {path[0]}: true."
    elif homes:
        hint = f"Indent it under {' or '.join(homes)}, where it belongs."
    else:
        guess = _SYNONYMS[key] if _SYNONYMS.get(key) in known else next(iter(close), None)
        hint = (f"Did you mean '{guess}'? " if guess else "") + f"Use one of: {', '.join(known)}."
    return Problem(path, f"unknown key. {hint}")


def from_pydantic(error: ValidationError, model: type[Block], within: KeyPath) -> Iterator[Problem]:
    # For each choice of a union there is an error, with the choice's type among the keys. One is enough.
    in_unions: dict[KeyPath, Any] = {}
    details = []
    for found in error.errors():
        keys = tuple(takewhile(lambda step: not re.search(r"[\[-]", str(step)), found["loc"]))
        if keys == found["loc"] or found["type"] == "extra_forbidden":
            details.append(found)
        elif in_unions.setdefault(keys, found) is found:
            details.append(found | {"loc": keys, "type": "union", "msg": _form(model, keys)})
    # A misspelt key explains the missing one next to it, and a bad item explains a list that is too short.
    misspelt = {detail["loc"][:-1] for detail in details if detail["type"] == "extra_forbidden"}
    parents = {detail["loc"][:-1] for detail in details}
    for detail in details:
        kind, location, value = detail["type"], detail["loc"], detail["input"]
        path, context = (*within, *location), detail.get("ctx", {})
        if kind == "extra_forbidden":
            yield unknown_key(path, list(_model_at(model, location[:-1]).model_fields))
        elif kind == "missing":
            if location[:-1] not in misspelt:
                meaning = _model_at(model, location[:-1]).model_fields[str(location[-1])].description
                yield Problem(path, f"this key is missing. {meaning} Add it.", len(location) == 1)
        elif kind == "value_error":
            cause = context["error"]
            path = (*path, *cause.path) if isinstance(cause, BadKey) else path
            yield Problem(path, str(cause), isinstance(cause, MissingKey))
        elif kind == "too_short":
            if location not in parents:
                yield Problem(path, "the list is empty. Give it at least one item.")
        else:
            yield Problem(path, _wrong_value(kind, value, context, detail["msg"]))


def _form(model: type[Block], location: KeyPath) -> str:
    return str(_model_at(model, location[:-1]).model_fields[str(location[-1])].description).rstrip(".")


def _wrong_value(kind: str, value: Any, context: dict[str, Any], fallback: str) -> str:
    if kind == "literal_error":
        choices = re.findall(r"\w+", context["expected"].replace(" or ", ", "))
        close = get_close_matches(str(value)[:100], choices, n=1)
        guess = f" Did you mean '{close[0]}'?" if close else ""
        return f"{show(value)} is not a choice here.{guess} Use one of: {', '.join(choices)}."
    for name, words in BOUNDS.items():
        if name in context:
            return f"{show(value)} is out of range. Use a number {words.format(context[name])}."
    if kind == "model_type":
        return not_a_mapping(value)
    return f"{show(value)} is not allowed here. {fallback}."


def _model_at(model: type[Block], location: KeyPath) -> type[Block]:
    for step in location:
        if isinstance(step, str):
            model = _nested_block(model.model_fields[step].annotation) or model
    return model


def _nested_block(annotation: Any) -> type[Block] | None:
    """The block that a field holds, alone or in a list."""
    candidates = (item for item in get_args(annotation) if isinstance(item, type) and not get_args(item))
    return next((item for item in candidates if issubclass(item, Block)), None)
