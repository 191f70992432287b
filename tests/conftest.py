"""Which tests a run has, in which order, and which of them it may skip."""

import random
import time
from collections import defaultdict
from fnmatch import fnmatchcase
from itertools import chain, zip_longest

import pytest


class FailuresAtOnce:
    def pytest_runtest_logreport(self, report):
        if report.failed:
            print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)


class OnlyListedSkips:
    """A test that is skipped unseen would rot."""

    def __init__(self, lines):
        self.listed = [line.split(": ", 1) for line in lines]

    def judged(self, report):
        if report.skipped and isinstance(report.longrepr, tuple):
            found = report.nodeid, report.longrepr[2].removeprefix("Skipped: ")
            if not any(all(map(fnmatchcase, found, patterns)) for patterns in self.listed):
                report.outcome = "failed"
                report.longrepr = f"Skipped, but not under listed_skips in pyproject.toml: {': '.join(found)}"
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self):
        return self.judged((yield))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self):
        return self.judged((yield))


class MostTellingFirst:
    """Runs one case of every test, then a second of each, and so on until the time is up."""

    def __init__(self, seconds):
        self.seconds, self.start = seconds, None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        tests = defaultdict(list)
        for item in items:
            tests[item.path, item.originalname].append(item)
        for cases in tests.values():
            random.Random(0).shuffle(cases)
            cases.sort(key=lambda case: bool(case.get_closest_marker("slow")))
        items[:] = filter(None, chain.from_iterable(zip_longest(*tests.values())))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self):
        self.start = self.start or time.monotonic()
        if time.monotonic() > self.start + self.seconds:
            pytest.skip("out of time")


def pytest_addoption(parser):
    parser.addoption("--only-listed-skips", action="store_true", help="Fail any other skip.")
    parser.addoption("--for-seconds", type=float, help="Run the most telling cases for that long.")
    parser.addini("listed_skips", "Patterns for a test's id and the reason of its skip.", "linelist")
    parser.addini("failures_at_once", "Print a failure's cause when it happens.", "bool", False)


def pytest_configure(config):
    option = config.option
    if config.getini("failures_at_once"):
        config.pluginmanager.register(FailuresAtOnce())
    if option.only_listed_skips:
        config.pluginmanager.register(OnlyListedSkips(config.getini("listed_skips")))
    if option.for_seconds is not None:
        config.pluginmanager.register(MostTellingFirst(option.for_seconds))
    if not (option.file_or_dir or option.markexpr or option.keyword or getattr(option, "lf", False)):
        option.markexpr = "not slow"


@pytest.hookimpl(tryfirst=True)  # Before -m looks at the marks.
def pytest_collection_modifyitems(items):
    # Then only the pools of one place need be alive at a time.
    items.sort(key=lambda item: (place_of(item) != "cpu", place_of(item)))
    tables = defaultdict(list)
    for item in items:
        tables[item.path, item.originalname, place_of(item)].append(item)
    for (path, name, place), cases in tables.items():
        random.Random(0).shuffle(cases)
        if place != "cpu" and (path, name, "cpu") in tables:
            keep_one_fast(cases)
        elif cases[0].get_closest_marker("mostly_slow") or arguments_of(cases[0]).keys() & {"size", "on"}:
            keep_a_sample_fast([case for case in cases if not case.get_closest_marker("slow")])


def arguments_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def place_of(item):
    return arguments_of(item).get("on", "cpu")


def keep_one_fast(cases):
    """Of a test that runs on the CPU too."""
    for case in [case for case in cases if not case.get_closest_marker("slow")][1:]:
        case.add_marker(pytest.mark.slow)


def keep_a_sample_fast(cases):
    """A fixed eighth of the cases stays fast, and as many more as it takes to have every argument value."""
    seen = set()
    for position, case in enumerate(cases):
        values = {(name, id(value)) for name, value in case.callspec.params.items()}
        if position >= len(cases) // 8 and values <= seen:
            case.add_marker(pytest.mark.slow)
        seen |= values
