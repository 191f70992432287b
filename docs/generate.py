"""Rewrite the parts of the docs that come from the code: python docs/generate.py"""

from collections.abc import Iterable
from itertools import combinations
from pathlib import Path
from typing import Any

from distopt import StrategyError
from distopt.cli.schema import schema_text
from distopt.fields import Block
from distopt.meta import Chain
from distopt.meta.precision import LossScale, PrecisionBlock
from distopt.strategy import Strategy, resolve_world, schema
from distopt.strategy.problems import BOUNDS

PAGE = Path(__file__).with_name("strategy.md")
MARKER = "<!-- The rest of this page comes from distopt/strategy/schema.py: run docs/generate.py. -->\n"
STAGES_PAGE = Path(__file__).with_name("stages.md")
STAGES_MARKER = "<!-- This list comes from the stages' own checks: run docs/generate.py. -->\n"
SCHEMA_FILE = Path(__file__).parents[1] / "configs" / "strategy.schema.json"

COMBINED: dict[str, dict[str, Any]] = {
    "accumulate": {"accumulate": {"steps": 2}},
    "precision.master_weights": {"precision": {"master_weights": True}},
    "precision.state": {"precision": {"state": "int8"}},
    "precision.reduce_dtype": {"precision": {"reduce_dtype": "bf16"}},
    "precision.loss_scale": {"precision": {"loss_scale": "dynamic"}},
    "skip_nonfinite": {"skip_nonfinite": {}},
    "skip_spikes": {"skip_spikes": {}},
    "monitor": {"monitor": {}},
    "clip.max_norm": {"clip": {"max_norm": 1}},
    "clip.max_value": {"clip": {"max_value": 1}},
    "lars": {"lars": {}},
    "sharded": {"sharded": {}},
    "compress.gradients": {"compress": {"gradients": "int8"}},
    "compress.weights": {"compress": {"weights": "int8"}, "sharded": {}},
    "overlap.into: backward": {"overlap": {"into": "backward"}},
    "overlap.into: forward": {"overlap": {"into": "forward"}},
    "overlap.into: auto": {"overlap": {"into": "auto"}},
    "offload": {"offload": {}},
    "local_sgd": {"local_sgd": {"steps": 2}},
    "experts": {"experts": {"match": "*", "ranks": 2}},
    "ema": {"ema": {}},
}
OF_TORCH = set(schema.Rule.model_fields) - {"ns_dtype", "flatten", "split", "row_beta"}
_TYPES = {"string": "text", "number": "number", "integer": "whole number", "boolean": "`true`, `false`"}
_NAMED = {
    "ParameterSelector": "[selectors](#selecting-parameters)",
    "Group": "mappings",
    "LossScale": "mapping",
    "Rule": "mapping",
}


def values(field: dict[str, Any]) -> str:
    """The values that a key takes, from its JSON Schema."""
    if "anyOf" in field:
        return ", ".join(values(choice) for choice in field["anyOf"] if choice.get("type") != "null")
    if "$ref" in field:
        return _NAMED[field["$ref"].rpartition("/")[2]]
    if "enum" in field or "const" in field:
        return ", ".join(f"`{choice}`" for choice in field.get("enum") or [field["const"]])
    if "prefixItems" in field:
        return (
            ("pair" if len(field["prefixItems"]) == 2 else "triple")
            + ", each a "
            + values(field["prefixItems"][0])
        )
    if "items" in field:
        return "list of " + values(field["items"])
    bounds = zip(("exclusiveMinimum", "minimum", "exclusiveMaximum", "maximum"), BOUNDS.values(), strict=True)
    limits = " and ".join(words.format(field[name]) for name, words in bounds if name in field)
    return f"{_TYPES[field['type']]} {limits}".strip()


def default(block: type[Block], key: str) -> str:
    field = block.model_fields[key]
    if field.is_required():
        return "required"
    if field.default is None and block is schema.Optimizer and key in OF_TORCH:
        return "torch's"
    if field.default in (None, ()):
        return "none"
    return f"`{str(field.default).lower().removesuffix('.0')}`"


def table(block: type[Block], keys: Iterable[str]) -> str:
    fields = block.model_json_schema()["properties"]
    rows = ["| Key | Values | Default | Meaning |", "|---|---|---|---|"]
    for key in sorted(keys, key=lambda key: not block.model_fields[key].is_required()):
        meaning = fields[key]["description"]
        rules = [name for name, options in schema.OPTIMIZER_OPTIONS.items() if key in options]
        if block is schema.Optimizer and 0 < len(rules) < len(schema.OPTIMIZER_OPTIONS):
            meaning += f" For {', '.join(rules)}."
        rows.append(f"| `{key}` | {values(fields[key])} | {default(block, key)} | {meaning} |")
    return "\n".join(rows)


def section(title: str, block: type[Block], keys: Iterable[str]) -> str:
    options = table(block, keys) if keys else "It has no options."
    return f"### `{title}`\n\n{block.__doc__}\n\n{options}"


def page() -> str:
    """The page as it should be: its hand-written head, and the reference."""
    sections = ["## Keys", f"### General keys\n\n{table(schema.Settings, schema.GENERAL_KEYS)}"]
    for name, block in schema.BLOCKS.items():
        sections.append(section(name, block, block.model_fields))
        if block is schema.Optimizer:
            sections.append(section("optimizer.groups", schema.Group, ["match"]))
            sections.append(section("optimizer.rest", schema.Rule, ["name"]))
        if block is PrecisionBlock:
            sections.append(section("precision.loss_scale", LossScale, LossScale.model_fields))
    head = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return head + MARKER + "\n" + "\n\n".join(sections) + "\n"


def combine(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether the chain accepts the two together. Two values of one key can only be on different ranks."""
    by_rank = "overlap" in first and "overlap" in second
    merged = {key: first.get(key, {}) | second.get(key, {}) for key in first | second}
    strategy = Strategy({**first, "ranks": {0: second}} if by_rank else merged)
    try:
        Chain(resolve_world(strategy, 2))
    except StrategyError:
        return False
    return True


def stages_page() -> str:
    pairs = [pair for pair in combinations(COMBINED, 2) if not combine(*map(COMBINED.__getitem__, pair))]
    head = STAGES_PAGE.read_text(encoding="utf-8").partition(STAGES_MARKER)[0]
    return head + STAGES_MARKER + "\n" + "".join(f"- `{one}` and `{other}`\n" for one, other in pairs)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    STAGES_PAGE.write_text(stages_page(), encoding="utf-8")
    SCHEMA_FILE.write_text(schema_text(), encoding="utf-8")
