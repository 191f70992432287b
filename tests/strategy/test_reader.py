"""Files as people save them give the clean file's result, or a message with the cause and the line."""

import json

import pytest

from distopt import Strategy, StrategyError
from distopt.fields import ParameterSelector
from distopt.meta.lars import LarsBlock
from distopt.meta.sharded import ShardedBlock
from distopt.strategy import schema
from tests.strategy.helpers import resolved, settings

CLEAN = """\
# Größe
optimizer:
  name: adamw
  lr: 0.0001
lars:
  exclude: ["*.bias"]
  trust_clip: true
sharded:
  stage: 2
overlap: false
"""
CONTENT = {
    "optimizer": {"name": "adamw", "lr": 1e-4},
    "lars": {"exclude": ["*.bias"], "trust_clip": True},
    "sharded": {"stage": 2},
    "overlap": False,
}
EXPECTED = schema.Settings(
    optimizer=schema.Optimizer(name="adamw", lr=0.0001),
    lars=LarsBlock(exclude=(ParameterSelector("*.bias"),), trust_clip=True),
    sharded=ShardedBlock(stage=2),
)
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
ENCODINGS = (*UNICODE, "cp1252")
# The first three have bytes that Windows-1252 lacks.
COMMENTS = {"shift_jis": "学習率、表", "cp1250": "Ťuk", "cp437": "für", "cp1251": "шаг", "gbk": "学习率"}
BLANKS = "\x85\xa0\u2003\u2009\u200b\u2028\u2029\u202f\u3000\ufeff"
SPELLINGS = {
    **{encoding: CLEAN.encode(encoding) for encoding in ENCODINGS},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "mixed line ends": CLEAN.replace("\n", "\r\n", 3).replace("true\n", "true\r"),
    "end-of-file mark": CLEAN + "\x1a",
    "two byte order marks": "\ufeff\ufeff" + CLEAN,
    **{f"comment in {page}": CLEAN.replace("Größe", word).encode(page) for page, word in COMMENTS.items()},
    "trailing blanks": CLEAN.replace("\n", " \t\n"),
    "tabs after the indentation": CLEAN.replace(": ", ":\t").replace("\n", "\t# why\n\t# more\n"),
    "a line of tabs": CLEAN.replace("lars:\n", "\t\nlars:\n\t\t\n"),
    "a tab after a dash": CLEAN.replace(' ["*.bias"]', '\n  -\t"*.bias"'),
    "blanks after folded text": CLEAN.replace('["*.bias"]', ">-\n    *.bias \t"),
    **{f"U+{ord(blank):04X} for a space": CLEAN.replace(" ", blank) for blank in BLANKS},
    "no-break spaces in cp1252": CLEAN.replace(" ", "\xa0").encode("cp1252"),
    "document markers": f"%YAML 1.1\n---\n{CLEAN}...\n---\n",
    "json": json.dumps(CONTENT, separators=(",", ":")),
    "json with tabs": json.dumps(CONTENT, indent="\t"),
    "json with comments": "// it's a /* note\n"
    + json.dumps(CONTENT, indent=1).replace(",\n", ', // "why"\n').replace("2", "2 /* or\n1 */"),
    "json with a trailing comma": json.dumps(CONTENT, indent=1).replace("\n}", ",\n}"),
    "json with comments and cr": "// note\r" + json.dumps(CONTENT),
    "json with both kinds of comment": f"# it's no /* comment\n{json.dumps(CONTENT)} /* this is */",
    "yes and no": CLEAN.replace("true", "yes").replace("false", "No"),
    "on and off": CLEAN.replace("true", "ON").replace("false", "off"),
    "quoted switches": CLEAN.replace("true", '"true"').replace("false", "'no'"),
    "quoted numbers": CLEAN.replace("0.0001", '"1e-4"').replace("2", "'2'"),
    "exponent": CLEAN.replace("0.0001", "1e-4"),
    "capital exponent": CLEAN.replace("0.0001", "1.E-04").replace("2", "2.0"),
    "capitalised choice": CLEAN.replace("adamw", "AdamW"),
    "one selector": CLEAN.replace('["*.bias"]', "'*.bias'"),
    "core tag": CLEAN.replace("0.0001", "!!float 1e-4"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_does_not_matter(write, name):
    assert settings(write(SPELLINGS[name])) == EXPECTED


@pytest.mark.parametrize("text", ["", "\n\n", "# nothing\n", "---\n", "{}", "\ufeff", "ranks:\n  # 0: x\n"])
def test_an_empty_file_is_plain_data_parallel(write, text):
    assert settings(write(text)) == schema.Settings()


def test_a_tiny_number_stays_a_number(write):
    assert settings(write("clip: {max_norm: 1e-9}")).clip.max_norm == 1e-9


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_pattern_keeps_its_letters(write, encoding):
    (selector,) = settings(write("lars: {exclude: größe_µ².*}".encode(encoding))).lars.exclude
    assert selector.pattern == "größe_µ².*"


@pytest.mark.parametrize(
    "text", ["{lars: {exclude: 'a//b /*c*/'}} // note", "lars:\n  exclude: a//b /*c*/\n"]
)
def test_slashes_in_yaml_text_are_no_comment(write, text):
    (selector,) = settings(write(text)).lars.exclude
    assert selector.pattern == "a//b /*c*/"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_message_has_the_line_that_an_editor_shows(write, encoding, end):
    text = CLEAN.replace("stage", "stag").replace("\n", end)
    with pytest.raises(StrategyError, match=r"s.yaml:9: sharded.stag: unknown key"):
        Strategy(write(text.encode(encoding)))


def test_json_escapes_in_a_pattern(write):
    exclude = settings(write(json.dumps({"lars": {"exclude": ["\U0001d6fc.*", "\ud835"]}}))).lars.exclude
    assert [selector.pattern for selector in exclude] == ["\U0001d6fc.*", "\ufffd"]


def test_slashes_in_quotes_are_no_comment(write):
    patterns = ["a//b", "/*", '"//', "*/"]
    exclude = settings(write(json.dumps({"lars": {"exclude": patterns}}))).lars.exclude
    assert [selector.pattern for selector in exclude] == patterns


def test_anchors_and_merge_keys(write):
    text = """\
ranks:
  0: &small {sharded: {share: 0.5}, overlap: true}
  1: &large {sharded: {share: 3}, kernel: fused}
  2: *small
  3: {overlap: false, <<: [*small, *large]}
"""
    ranks = resolved(write(text), 4).settings
    assert ranks[2] is ranks[0]
    assert (ranks[3].sharded.share, ranks[3].overlap, ranks[3].kernel) == (0.5, None, "fused")


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 10)}]\n" for n in range(1, 12)
)
ALIAS_TOWER = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 2000))
LONG = "x" * 500_000
TOO_MUCH_TEXT = r"s.yaml:2: with its aliases expanded, the file has over 2,097,152 characters"
REFUSED = {
    "tab": ("sharded:\n\tstage: 2\n", r"s.yaml:2: .*tab.*spaces"),
    "decimal comma": ("clip:\n  max_norm: 0,5\n", r"s.yaml:2: clip.max_norm: '0,5' has a comma"),
    "comma in braces": ("\nclip: {max_norm: 1,5}\n", r"s.yaml:2: '1,5' has a comma"),
    "comma in brackets": ("optimizer: {name: adam, betas: [0,9, 0,99]}", r"s.yaml:1: .*decimal points"),
    "thousands": ("timeout_s: 1,000", r"s.yaml:1: timeout_s: '1,000' has a comma"),
    "comma in a selector": ("ranks: {0,2: {overlap: true}}", r's.yaml:1: ranks.0: .*"0,2"'),
    "wrong case": ("\nSharded: true\n", r"s.yaml:2: Sharded: .*'sharded'.*lower case"),
    "wrong case of enabled": ("sharded: {Enabled: no}", r"s.yaml:1: .*'enabled'.*lower case"),
    "typeset minus": ("clip: {max_norm: 1e\u22124}", r"s.yaml:1: .*U\+2212"),
    "two merge keys": ("clip: &a {}\n<<: *a\n<<: *a", r"s.yaml:3: .*<<: \[\*first, \*second\]"),
    "settings under $schema": ("$schema: {sharded: true}", r"s.yaml:1: .*unknown key"),
    "duplicate": ("sharded: true\n\nsharded: false\n", r"s.yaml:3: 'sharded' is given twice.*line 1"),
    "duplicate selector": ("ranks:\n  0: {}\n  '0': {}\n", r"s.yaml:3: '0' is given twice"),
    "bare pattern": ("lars:\n  exclude: [*.bias]\n", r"s.yaml:2: .*quotes"),
    "bare star": ("lars:\n  exclude: [*]\n", r"s.yaml:2: .*quotes"),
    "no space": ("sharded: {stage:2}", r"s.yaml:1: .*a colon and a space"),
    "not a mapping": ("sharded=true", r"s.yaml:1: a strategy is a mapping"),
    "empty block": ("overlap: true\nsharded:\n", r"s.yaml:2: sharded: an empty value.*true, false"),
    "empty rate": ("optimizer:\n  name: sgd\n  lr:\n", r"s.yaml:3: optimizer.lr: the value is empty"),
    "markdown": ("```yaml\nsharded: true\n```\n", r"s.yaml:1: this is a Markdown fence"),
    "slashes": ("// note\nsharded: true\n", r"s.yaml:1: // does not start a comment"),
    "line after a comment": ('{/* a\nb */ "clip":\n{"norm": 1}}', r"s.yaml:3: clip.norm: unknown key"),
    "unclosed comment": ('{"clip": false}\n/* "sharded": true', r"s.yaml:2: "),
    "missing comma": ('{"lars": {"exclude": a\n"eps":1}}', r"s.yaml:2: .*from line 1.*missing comma"),
    "dotted key": ("sharded.stage: 2", r"s.yaml:1: .*sharded: \{stage: ...\}"),
    "not indented": ("clip: true\nmax_norm: 1\n", r"s.yaml:2: max_norm: .*under clip"),
    "indented too far": ("sharded:\n  overlap: true\n", r"s.yaml:2: sharded.overlap: .*not an option"),
    "unclosed": ("sharded: {stage: 2\noverlap: true\n", r"s.yaml:2: .*from line 1"),
    "two documents": ("sharded: true\n---\noverlap: true\n", r"s.yaml:3: a second YAML document"),
    "nan": ("clip: {max_norm: .nan}", r"s.yaml:1: .*not finite"),
    "overflow": ("clip: {max_norm: 1e999}", r"s.yaml:1: .*not finite"),
    "unit": ("bucket_mb: 25MB", r"s.yaml:1: bucket_mb: .*without a unit"),
    "control character": ("sharded: true\n\x07", r"s.yaml:2: .*U\+0007"),
    "cut utf-16": (CLEAN.encode("utf-16")[:-1], r"s.yaml:1: .*damaged.*UTF-8"),
    "unknown version": ("%YAML 1.9\n---\n", r"s.yaml.*not valid YAML"),
    "list as key": ("[0, 1]: 2", r"s.yaml:1: a key must be"),
    "merge of a scalar": ("<<: 3", r"s.yaml:1: << merges mappings only"),
    "too large": ("#" * (2**20 + 1), r"s.yaml: .*over 1 MB"),
    "too long": ("a:\n" + "- 1\n" * 200_000, r"s.yaml:19999: .*over 20,000 keys and values"),
    "too deep": ("a: " + "[" * 5000, r"s.yaml:1: .*more than 32 deep"),
    "deep through aliases": (ALIAS_TOWER, r"s.yaml:32: .*more than 32 deep"),
    "alias bomb": (BOMB, r"s.yaml:6: .*aliases expanded"),
    "aliases of a long text": (f"a: &a {LONG}\nunshared: [{'*a, ' * 15_000}]", TOO_MUCH_TEXT),
    "aliases of a list with a long text": (f"a: &a [['{LONG}']]\nb: [{'*a, ' * 9}]", TOO_MUCH_TEXT),
    "aliases of a long key": (f"a: {{? &a {LONG} : 1}}\nb: [{'*a, ' * 9}]", TOO_MUCH_TEXT),
    "merges of a long key": (f"a: &a {{? {LONG} : 1}}\nb: [{'{<<: *a}, ' * 9}]", TOO_MUCH_TEXT),
    "a long top level under many entries": (
        f"unshared: {LONG}\nranks:\n" + "".join(f"  {rank}: {{}}\n" for rank in range(100)),
        r"s.yaml:3: ranks: each entry repeats the top level",
    ),
    "alias of itself": ("a: &a [*a]", r"s.yaml:1: .*no such anchor"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal_names_the_cause_and_the_line(write, name):
    content, message = REFUSED[name]
    with pytest.raises(StrategyError, match=message):
        Strategy(write(content))


@pytest.mark.parametrize("item", [LONG, {LONG: 1}], ids=["value", "key"])
def test_a_dict_counts_a_text_each_time_that_it_has_it(item):
    with pytest.raises(StrategyError, match=r"the strategy dict: .* over 2,097,152 characters"):
        Strategy({"unshared": [item] * 15_000})


def test_no_tag_builds_an_object(write, tmp_path):
    with pytest.raises(StrategyError, match=r"s.yaml:1: the tag '!!python/object/apply:os.mkdir'"):
        Strategy(write("kernel: !!python/object/apply:os.mkdir [made]"))
    assert not (tmp_path / "made").exists()


def test_paths_that_are_no_strategy_file(write, tmp_path):
    write("")
    with pytest.raises(StrategyError, match=r"no such strategy file. Did you mean s.yaml\?"):
        Strategy("s.yml")
    with pytest.raises(StrategyError, match="cannot be read"):
        Strategy(tmp_path)
