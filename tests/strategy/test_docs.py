import re

import pytest

from distopt import Strategy, StrategyError
from distopt.meta.chain import STAGES
from docs.generate import COMBINED, PAGE, STAGES_PAGE, page, stages_page
from tests.docs.examples import runs
from tests.strategy.helpers import resolved

TEXT = PAGE.read_text(encoding="utf-8")
first_example = runs("docs/strategy.md", example="last: {overlap: false}")


def test_the_reference_is_current():
    assert page() == TEXT, "Run python docs/generate.py."


def test_the_list_of_refused_pairs_is_current():
    assert stages_page() == STAGES_PAGE.read_text(encoding="utf-8"), "Run python docs/generate.py."


def test_that_list_and_the_page_leave_none_out():
    keys = {stage.key for stage in STAGES}
    assert {key for strategy in COMBINED.values() for key in strategy} == keys
    assert set(re.findall(r"`(\w+)`", STAGES_PAGE.read_text(encoding="utf-8").partition("<!--")[0])) >= keys


@first_example
def test_the_example_means_what_it_says(example, write):
    first, last = resolved(write(example.text), 2).settings
    assert (first.sharded.share, first.overlap.into, last.sharded.share, last.overlap) == (
        0.5,
        "backward",
        1,
        None,
    )


@first_example
def test_the_quoted_error_is_the_real_one(example, write):
    with pytest.raises(StrategyError) as caught:
        Strategy(write(example.text.replace("share", "shar")))
    assert str(caught.value).replace("s.yaml", "run.yaml") in TEXT
