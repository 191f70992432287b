"""JSON Schema for a strategy file as people write it.

pydantic's own schema describes the settings after reading. This widens it by the spellings that the reader
takes, and adds `ranks`. It is draft 7, with patterns that mean the same in Python and JavaScript, because
that is what editors know. The keys for error messages are their extension, which other validators pass over.
"""

import re
from collections.abc import Iterable
from typing import Any

from distopt.fields.values import REAL, SWITCHES
from distopt.meta.precision import DTYPE_NAMES
from distopt.strategy import schema
from distopt.strategy.selectors import RANK_FORMS

Json = dict[str, Any]

_OFF = ["none", *(word for word, value in SWITCHES.items() if not value)]


def _any_case(words: Iterable[str]) -> str:
    def either(letter: re.Match[str]) -> str:
        return f"[{letter[0]}{letter[0].upper()}]"

    return "(?:" + "|".join(re.sub("[a-z]", either, word).replace(".", r"\.") for word in words) + ")"


def _text(pattern: str, message: str) -> Json:
    """Keywords that concern text alone, and so can stand beside those for another type."""
    return {"pattern": f"^ *{pattern} *$", "patternErrorMessage": message}


def _words(words: Iterable[str], message: str) -> Json:
    return {"type": "string", **_text(_any_case(words), message)}


def _ref(name: str) -> Json:
    return {"$ref": f"#/definitions/{name}"}


# Also for parsers of YAML 1.1, to which 1e-4 is text, and of YAML 1.2, to which 10_000 and yes are.
_NUMBER = _text(REAL.pattern, "Write a number, with a decimal point and without a unit.")
_SWITCH = {"type": ["boolean", "string"], **_text(_any_case(SWITCHES), "Write true or false.")}
_PARAMETERS = {
    "description": 'A glob on parameter names, as in "*.bias", or a number of dimensions, as in {ndim: 1}.',
    "type": ["string", "object"],
    "minLength": 1,
    "properties": {"ndim": {"type": ["integer", "string"], "minimum": 0, **_NUMBER}},
    "required": ["ndim"],
    "additionalProperties": False,
}


def _value(field: Json, models: Json) -> Json:
    """One field of pydantic's schema, in all its spellings."""
    if "anyOf" in field:
        choices = [_value(choice, models) for choice in field["anyOf"] if choice.get("type") != "null"]
        return choices[0] if len(choices) == 1 else {"anyOf": choices}
    if "$ref" in field:
        name = field["$ref"].rpartition("/")[2]
        return _PARAMETERS if name == "ParameterSelector" else _mapping(models[name], models)
    if "enum" in field or "const" in field:
        allowed = field.get("enum") or [field["const"]]
        words = [str(choice) for choice in allowed]
        return {"anyOf": [{"enum": allowed}, _words(words, f"Use one of: {', '.join(words)}.")]}
    if "prefixItems" in field:
        size = len(field["prefixItems"])
        item = _value(field["prefixItems"][0], models)
        return {"type": "array", "items": item, "minItems": size, "maxItems": size}
    if "items" in field:
        item = _value(field["items"], models)
        return {"anyOf": [{"type": "array", "items": item, "minItems": field.get("minItems", 0)}, item]}
    if field["type"] == "boolean":
        return _SWITCH
    if field["type"] == "string":
        return {"type": ["string"]}
    bounds = {key: bound for key, bound in field.items() if key.lower().endswith(("minimum", "maximum"))}
    return {"type": [field["type"], "string"], **bounds, **_NUMBER}


def _key(name: str, field: Json, models: Json) -> Json:
    value = _value(field, models)
    off = [{"enum": [False, None]}, _words(_OFF, "Write false to turn it off.")]
    if name in ("reduce_dtype", "state"):
        allowed = value["anyOf"][0]["enum"]
        names = [*(long for long, short in DTYPE_NAMES.items() if short in allowed), *allowed]
        spelt = _words([*names, *(f"torch.{name}" for name in names)], f"Use one of: {', '.join(allowed)}.")
        value = {"anyOf": [value["anyOf"][0], spelt, *off]}
    elif name == "loss_scale":
        short = ({"const": "dynamic"}, {"type": "number", "exclusiveMinimum": 0})
        value = {**value, "errorMessage": "Write dynamic, a number above 0, or a mapping of options."}
        value = {"anyOf": [value, *(_value(form, models) for form in short), *off]}
    default = {} if field.get("default") in (None, []) else {"default": field["default"]}
    return {"description": field["description"], **default, **value}


def _mapping(model: Json, models: Json) -> Json:
    keys = {name: _key(name, field, models) for name, field in model["properties"].items()}
    required = {"required": model["required"]} if "required" in model else {}
    return {"type": "object", "properties": keys, **required, "additionalProperties": False}


def _block(model: Json, models: Json) -> Json:
    """No key is required here, since an override gives only what differs."""
    enabled = {"description": "If false, the block is off, and its options are kept.", **_SWITCH}
    keys = _mapping(model, models)["properties"]
    for name, field in model["properties"].items():
        # An optional key may be left empty, except under `optimizer`.
        if field.get("default", ...) in (None, []) and model["title"] != "Optimizer":
            keys[name] = _or_null(keys[name])
    return {
        "description": model["description"],
        "type": ["boolean", "object", "string", "null"],
        **_text(_any_case(SWITCHES), "Write true, false or a mapping of options."),
        "properties": {**keys, "enabled": enabled},
        "additionalProperties": False,
    }


def _or_null(value: Json) -> Json:
    if "anyOf" in value:
        return {**value, "anyOf": [*value["anyOf"], {"type": "null"}]}
    return {**value, "type": [*value["type"], "null"]}


def _complete(name: str, model: Json) -> Json:
    """At the top level, a block that is on needs its required keys."""
    if not (keys := model.get("required") or model.get("oneRequired")):
        return _ref(name)
    off = {"properties": {"enabled": _ref("off")}, "required": ["enabled"]}
    given = {"required": keys}
    if "oneRequired" in model:
        given = {
            "anyOf": [{"required": [key], "properties": {key: {"not": {"type": "null"}}}} for key in keys]
        }
    needed = f"This block needs options: {(' or ' if 'oneRequired' in model else ', ').join(keys)}."
    rule = {
        "if": {"anyOf": [_ref("off"), {"type": "null"}, {"type": "object", **off}]},
        "else": {"type": "object", **given, "errorMessage": needed},
    }
    return {"allOf": [_ref(name), rule, *(_options_by_rule() if name == "optimizer" else ())]}


def _options_by_rule() -> Iterable[Json]:
    everything = {option for options in schema.OPTIMIZER_OPTIONS.values() for option in options}
    for rule, options in schema.OPTIMIZER_OPTIONS.items():
        absent: Json = dict.fromkeys(sorted(everything - set(options)), False)
        absent |= {"exclude": {"const": []}, "rest": False} if rule != "muon" else {}
        yield {
            "if": {"properties": {"name": {"const": rule}}, "required": ["name"]},
            "then": {"properties": absent},
        }


def _rank_selector() -> str:
    def spans(end: str) -> str:
        span = f"{end}(?: *- *{end})?"
        return f"{span}(?: *, *{span})*"

    within = f"{_any_case(['local', 'node'])} *: *{spans('[0-9]+')}"
    return f"^ *(?:{spans('(?:[0-9]+|' + _any_case(['last']) + ')')}|{within}) *$"


def json_schema() -> Json:
    settings = schema.Settings.model_json_schema()
    models = settings["$defs"]
    blocks = {name: models[block.__name__] for name, block in schema.BLOCKS.items()}
    general = {name: _key(name, settings["properties"][name], models) for name in schema.GENERAL_KEYS}
    general |= {name: _or_null(general[name]) for name in ("unshared", "timeout_s")}
    override = {
        "description": "What differs on these ranks.",
        "type": "object",
        "properties": {name: _ref(name) for name in (*blocks, *general)},
        "additionalProperties": False,
    }
    ranks = {
        "description": f"Overrides by rank, merged over the top level in the file's order. {RANK_FORMS}",
        "type": ["object", "null"],
        "patternProperties": {_rank_selector(): override},
        "additionalProperties": False,
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "distopt strategy",
        "description": "Which stages run on which ranks. An empty file means plain data parallel.",
        "type": ["object", "null"],
        "properties": {
            **{name: _complete(name, model) for name, model in blocks.items()},
            **{name: _ref(name) for name in general},
            "ranks": ranks,
            "$schema": {"description": "Where an editor finds this schema.", "type": "string"},
        },
        "additionalProperties": False,
        "definitions": {
            **{name: _block(model, models) for name, model in blocks.items()},
            **general,
            "off": {"anyOf": [{"const": False}, _words(_OFF[1:], "Write false.")]},
        },
    }
