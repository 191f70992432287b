"""Whatever the input, the outcome is settings or a StrategyError, and never another exception."""

import random

from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from distopt import StrategyError
from distopt.strategy import schema
from tests.strategy.helpers import resolved

SEEDED = hypothesis_settings(derandomize=True, deadline=None, database=None, max_examples=200)
FILE = b"""\
optimizer:
  name: sgd
  lr: 1e-1
  groups: [{match: ["*.bias"], weight_decay: 0}]
precision: {reduce_dtype: bf16, loss_scale: {init: 8}}
lars: {exclude: [{ndim: 1}]}  # comment
sharded: &s {stage: 2}
bucket_mb: auto
ranks:
  0: {sharded: {<<: *s, share: 0.5}}
  "2-3": {overlap: false}
"""
PIECES = [
    *(bytes([byte]) for byte in b"\t\n\r\0\xff :,-?#&*!|>%@`'\"\\[]{}09.e"),
    *(b"", b"---\n", b"<<: ", b"*s", b"&s ", b"!!set ", b"!x ", b"%TAG ", b"null", b"\\U99999999", b"|9\n"),
]


def accepted(source):
    try:
        resolved(source, 3)
    except StrategyError as error:
        assert str(error).endswith(".")
        return False
    return True


def test_damaged_files(write):
    generator = random.Random(0)
    outcomes = set()
    for _ in range(600):
        data = bytearray(FILE)
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(len(data))
            data[start : start + generator.choice([0, 1, 1, 6])] = generator.choice(PIECES)
        outcomes.add(accepted(write(bytes(data))))
    assert outcomes == {True, False}


SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "auto", "sgd", "1,5"])
)
KEYS = [(key,) for key in schema.Settings.model_fields] + [
    (key, option) for key, block in schema.BLOCKS.items() for option in ("enabled", *block.model_fields)
]
NAMES = st.sampled_from(["match", "ndim", "init", "enabled", "lr", 0])
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=4,
)


@SEEDED
@given(st.sampled_from(KEYS), VALUES, VALUES)
def test_any_value_under_any_key(path, first, second):
    for key in reversed(path):
        first, second = {key: first}, {key: second}
    assert accepted(first) == accepted({"ranks": {0: first}})
    assert accepted(first | {"ranks": {0: second}}) <= accepted(first)


@SEEDED
@given(
    st.lists(st.sampled_from(["0", "1", "12", "-", ",", " ", ":", "last", "node", "local", "²"]), max_size=5)
)
def test_any_text_as_a_selector(pieces):
    selector = "".join(pieces)
    if accepted({"ranks": {selector: {}}}):
        resolution = resolved({"ranks": {selector: {"overlap": True}}}, 3)
        assert any(rank.overlap for rank in resolution.settings) != bool(resolution.warnings)


@SEEDED
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 3)), min_size=1, max_size=3), st.integers(1, 9))
def test_ranges_select_what_they_say(spans, world_size):
    selector = ",".join(f"{low}-{low + extra}" for low, extra in spans)
    settings = resolved({"ranks": {selector: {"overlap": True}}}, world_size).settings
    for rank in range(world_size):
        assert bool(settings[rank].overlap) == any(low <= rank <= low + extra for low, extra in spans)
