"""Hands the fenced examples of a Markdown page to tests, and runs them.

    @on_ranks(2)
    @runs("docs/differences.md", code="ddp = ")  # The one example with this text becomes `code`.
    def test_the_first_example(code, tmp_path):
        names = code.python(tmp_path, model=build())
        assert "sharded" in str(names["optimizer"].plan)

test_pages.py fails for an example that no test asks for in this way.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt

import distopt
from tests.launch.commands import ROOT, call

CLAIMED = set()


@dataclass(frozen=True)
class Example:
    page: str  # Relative to the repository.
    line: int  # Of the opening fence.
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def replaced(self, changes):
        """A copy with its placeholders filled in, or its run made shorter."""
        text = self.text
        for old, new in changes.items():
            assert old in text, f"{self} no longer has {old!r}."
            text = text.replace(old, new)
        return Example(self.page, self.line, self.language, text)

    def python(self, folder, /, **names):
        """Runs it here, from `folder`, with `torch`, `distopt` and `names` set. Returns its globals."""
        names = {"__name__": "example", "torch": torch, "distopt": distopt, **names}
        code = compile("\n" * self.line + self.text, ROOT / self.page, "exec", dont_inherit=True)
        before = os.getcwd()
        os.chdir(like_the_checkout(folder))
        try:
            exec(code, names)
        finally:
            os.chdir(before)
        return names

    def shell(self, folder, replace=None, **options):
        """Runs it in bash, from `folder`, and returns its output. `replace` is as for `replaced`."""
        text = self.replaced(replace or {}).text
        return call("bash", "-euo", "pipefail", "-c", text, cwd=like_the_checkout(folder), **options)

    def save(self, path):
        """Writes it to a file, as for a strategy or a script."""
        Path(path).write_text(self.text, encoding="utf-8")
        return Path(path)


def like_the_checkout(folder):
    """Makes the paths in examples work from `folder`, so that what they write stays out of the checkout."""
    for name in ("configs", "launch"):
        with suppress(FileExistsError):
            Path(folder, name).symlink_to(ROOT / name)
    return folder


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def examples(page):
    fences = [token for token in tokens(page) if token.type == "fence"]
    return [Example(page, fence.map[0] + 1, fence.info.strip(), fence.content) for fence in fences]


def find(page, text):
    found = [example for example in examples(page) if text in example.text]
    assert len(found) == 1, f"{len(found)} examples in {page} have {text!r}, not one."
    return found[0]


def runs(page, **texts):
    """Passes the test one example per keyword: the only one on the page that has the given text."""
    return _parametrize(list(texts), [[find(page, text) for text in texts.values()]])


def runs_each(page, language, without="\0"):
    """Repeats the test for each of the page's examples in that language, passed as `example`."""
    found = [
        [example]
        for example in examples(page)
        if example.language == language and without not in example.text
    ]
    assert found, f"{page} has no {language} example."
    return _parametrize(["example"], found)


def _parametrize(names, cases):
    CLAIMED.update(example for case in cases for example in case)
    return pytest.mark.parametrize(names, [pytest.param(*case, id=str(case[0])) for case in cases])
