"""The manual as a whole: its links lead somewhere, and a test runs each of its examples."""

import re
from importlib import import_module
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.examples import CLAIMED, examples, find, tokens
from tests.launch.commands import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]

# Output, formulas and diagrams.
NOT_CODE = {"text", "math", "mermaid"}

# What a test cannot run as written: the page, some text of the example, and what covers it instead.
NOT_RUN = [
    ("README.md", "launch/run.py demo", "It installs packages. See tests/launch/test_run.py."),
    ("docs/contributing.md", "-fsanitize", "It builds the extension anew."),
    ("docs/performance.md", "benchmarks/step.py", "It takes minutes. See tests/launch."),
]


def anchors(page):
    """As GitHub makes them from the headings."""
    found, stream = [], tokens(page)
    for index, token in enumerate(stream):
        if token.type == "heading_open":
            words = "".join(part.content for part in stream[index + 1].children)
            found.append(re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-"))
    repeats = [found[:index].count(name) for index, name in enumerate(found)]
    return {f"{name}-{count}" if count else name for name, count in zip(found, repeats, strict=True)}


def relative_links(page):
    """The file and the anchor of each."""
    for token in tokens(page):
        for part in token.children or ():
            url = urlsplit(part.attrs.get("href") or part.attrs.get("src") or "")
            if not url.scheme and (url.path or url.fragment):
                path = (ROOT / page).parent / unquote(url.path) if url.path else ROOT / page
                yield path.resolve(), url.fragment


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in relative_links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    listed = {path for path, _ in relative_links("README.md")}
    assert [page for page in PAGES[1:] if (ROOT / page).resolve() not in listed] == []


def test_a_test_runs_each_example():
    for path in (ROOT / "tests").rglob("test_*.py"):
        if "tests.docs.examples" in path.read_text(encoding="utf-8"):
            import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
    covered = CLAIMED | {find(page, text) for page, text, _ in NOT_RUN}
    code = [example for page in PAGES for example in examples(page) if example.language not in NOT_CODE]
    left = [str(example) for example in code if example not in covered]
    assert not left, f"No test runs {', '.join(left)}. See tests/docs/examples.py."
