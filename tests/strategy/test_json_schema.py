"""An editor with the schema accepts what the reader accepts, and flags its mistakes."""

import json

import pytest
from click.testing import CliRunner
from jsonschema import Draft7Validator
from ruamel.yaml import YAML

from distopt import Strategy, StrategyError
from distopt.cli import main
from distopt.strategy import schema
from distopt.strategy.json_schema import json_schema
from docs.generate import SCHEMA_FILE
from tests.launch.commands import CONFIGS
from tests.strategy.helpers import settings

SCHEMA = json_schema()
VALIDATOR = Draft7Validator(SCHEMA)


def as_json(value):
    """To an editor, every key is text."""
    return json.loads(json.dumps(value))


def problems(text):
    return [error.message for error in VALIDATOR.iter_errors(as_json(YAML(typ="safe", pure=True).load(text)))]


def reader_accepts(source):
    try:
        Strategy(source)
    except StrategyError:
        return False
    return True


def test_the_command_prints_a_valid_schema_which_is_that_in_configs():
    printed = CliRunner().invoke(main, ["schema"], catch_exceptions=False).output
    Draft7Validator.check_schema(json.loads(printed))
    assert printed == SCHEMA_FILE.read_text(encoding="utf-8"), "Run python docs/generate.py."


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_every_config_points_to_the_schema_and_is_valid(config):
    text = config.read_text(encoding="utf-8")
    assert config.parent / text.splitlines()[0].partition("yaml-language-server: $schema=")[2] == SCHEMA_FILE
    assert problems(text) == []


def test_a_json_file_can_point_to_the_schema(write):
    text = '{"$schema": "strategy.schema.json", "sharded": true}'
    assert problems(text) == [] and settings(write(text)) == settings({"sharded": True})


def test_every_key_has_a_description():
    for name in (*schema.BLOCKS, *schema.GENERAL_KEYS):
        definition = SCHEMA["definitions"][name]
        assert all(key["description"] for key in (definition, *definition.get("properties", {}).values()))


GOOD = [
    "",
    "ranks:",
    "{sharded: yes, overlap: Off, clip: false, accumulate: {enabled: no}}",
    "optimizer: {name: AdamW, lr: '1e-4', eps: 1e-8, betas: [0.9, '.99'], amsgrad: on}",
    "optimizer: {name: sgd, groups: {match: '*.bias', lr: 0}}",
    "optimizer: {name: sgd, groups: [{match: [a, {ndim: 1}]}]}",
    "{timeout_s: 10_000, bucket_mb: Auto, sharded: {stage: '2'}}",
    "precision: {reduce_dtype: torch.bfloat16, loss_scale: {init: 8, dynamic: false}}",
    "{clip: {max_norm: 1}, ranks: {0: {clip: true}, last: {clip: {}}}}",
    "ranks: {'0, 4-last': &a {overlap: true}, 'local:0-3': *a, 'node:1,2': {<<: *a, kernel: fused}}",
]
BAD = [
    "[sharded]",
    "shardd: true",
    "Sharded: true",
    "custom: {}",
    "sharded: {stag: 2}",
    "ranks: {0: {sharded: {shar: 2}}}",
    "ranks: {0: {overlp: true}}",
    "ranks: {0: {ranks: {}}}",
    "ranks: {0: true}",
    "ranks: {first: {}}",
    "ranks: {'node:last': {}}",
    "clip: true",
    "clip: on",
    "accumulate: {reduce: last}",
    "optimizer: {name: adam, momentum: 0.9}",
    "optimizer: {name: adam, betas: [0.9]}",
    "optimizer: {name: adam, betas: [0.9, 1]}",
    "optimizer: {name: sgd, groups: [{lr: 1}]}",
    "optimizer: {name: sgd, groups: [{match: a, lrr: 1}]}",
    "optimizer: {name: sgd, groups: [{match: []}]}",
    "lars: {exclude: [{dim: 1}]}",
    "precision: {loss_scale: {int: 8}}",
]


@pytest.mark.parametrize("text", GOOD + BAD)
def test_the_schema_and_the_reader_agree_on_a_file(write, text):
    assert (not problems(text)) == reader_accepts(write(text)) == (text in GOOD)


VALUES = [None, True, False, "yes", "OFF", "none", -1, 0, 1, 2, 0.5, 3e6, "2", "0,5", "25MB", "", [], {}]
VALUES += ["auto", "dynamic", "Forward", "bf16", "half", "fused", "p2p", ["a"], [0.5, 0.5], {"ndim": 1}]
REQUIRED = {"name": "adam", "steps": 2, "max_norm": 1, "match": "*", "ranks": 1}


@pytest.mark.parametrize("key", [*schema.BLOCKS, *schema.GENERAL_KEYS])
def test_the_schema_and_the_reader_agree_on_any_value_under_any_key(key):
    fields = schema.BLOCKS[key].model_fields if key in schema.BLOCKS else {}
    base = {name: REQUIRED[name] for name, field in fields.items() if field.is_required()}
    base |= {"stage": 3} if key == "sharded" else {}
    blocks = [{**base, option: value} for option in fields and ("enabled", *fields) for value in VALUES]
    # JSON Schema cannot set bounds for a number in quotes.
    blocks = [block for block in blocks if block not in ({"decay": "2"}, {"window": "2"})]
    for block in VALUES + blocks:
        assert VALIDATOR.is_valid({key: block}) == reader_accepts({key: block}), block
