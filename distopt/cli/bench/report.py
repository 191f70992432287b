"""The table of a race, and what may be concluded from it."""

import math
import operator
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distopt.demo.race import WARM_UP_STEPS, ratio
from distopt.plan.plan import show_bytes
from distopt.runtime import Phase
from distopt.strategy.schema import Settings

_CHANCE = 0.05


@dataclass(frozen=True)
class Result:
    """A strategy that ran. Times are per batch of one rank."""

    name: str
    settings: Sequence[Settings]
    seconds: list[float]
    """In each round."""
    wait_s: float
    state_bytes: int
    finite: bool
    timelines: list[list[Phase]]


@dataclass(frozen=True)
class Outcome:
    results: list[Result]
    """In the order given. The others are compared with the first."""
    problems: dict[str, str]
    device: str


def without_drift(results: list[Result]) -> list[Result]:
    """Scales each round to the pace of the median round. A ratio within a round stays what it was."""
    rounds = zip(*(result.seconds for result in results), strict=True)
    paces = [statistics.geometric_mean(times) for times in rounds]
    scales = [statistics.median(paces) / pace for pace in paces]
    return [replace(r, seconds=list(map(operator.mul, r.seconds, scales))) for r in results]


def _trained(settings: Settings) -> dict[str, Any]:
    """The keys that change the weights that a run ends with."""
    return {
        "optimizer": settings.optimizer,
        "accumulate": settings.accumulate.steps if settings.accumulate else 1,
        "precision": settings.precision,
        "clip": settings.clip,
        "lars": settings.lars,
        "compress": settings.compress,
        "local_sgd": settings.local_sgd,
        **settings.custom,
    }


def differences(result: Result, first: Result) -> list[str]:
    """The keys by which `result` trains something else than `first`."""
    pairs = [(_trained(a), _trained(b)) for a, b in zip(result.settings, first.settings, strict=True)]
    return list({key: None for mine, its in pairs for key in mine | its if mine.get(key) != its.get(key)})


def clearly_slower(result: Result, best: Result) -> bool:
    """A sign test: an equal strategy would seldom lose that many rounds."""
    rounds = len(result.seconds)
    lost = sum(mine > its for mine, its in zip(result.seconds, best.seconds, strict=True))
    return sum(math.comb(rounds, count) for count in range(lost, rounds + 1)) / 2**rounds <= _CHANCE


def report(outcome: Outcome) -> str:
    results = outcome.results
    parts = [
        _table(results) if results else [],
        [f"{name} {why}" for name, why in outcome.problems.items()],
        list(_remarks(results)),
        list(_verdict([result for result in results if result.finite])),
    ]
    return "\n\n".join("\n".join(part) for part in parts if part)


def _table(results: list[Result]) -> list[str]:
    rows = [("strategy", "step", "waiting", "state", "against the first (quartiles)")]
    for result in sorted(results, key=lambda result: statistics.median(result.seconds)):
        low, median, high = ratio(result.seconds, results[0].seconds)
        rows.append(
            (
                result.name,
                f"{statistics.median(result.seconds) * 1e3:.1f} ms",
                f"{result.wait_s * 1e3:.1f} ms",
                show_bytes(result.state_bytes),
                "1" if result is results[0] else f"{median:.2f} ({low:.2f} to {high:.2f})",
            )
        )
    width = max(len(row[0]) for row in rows)
    return [f"{name:<{width}}" + "  {:>9}  {:>9}  {:>9}  {}".format(*rest) for name, *rest in rows]


def _remarks(results: list[Result]) -> Iterator[str]:
    for result in results:
        if keys := differences(result, results[0]):
            yield f"{result.name} trains something else than {results[0].name}, by its {', '.join(keys)}."
        if result.settings[0].compress:
            yield f"{result.name} sends 8-bit numbers, which changes the result a little. Compare its loss."
        if not result.finite:
            yield f"{result.name} ended with a loss that is not finite, so its time does not count."
        local = result.settings[0].local_sgd
        if local and local.begin_step > WARM_UP_STEPS * local.steps:
            yield (
                f"{result.name} averages gradients as usual for {local.begin_step} updates, which are timed "
                "too. To time what follows, set local_sgd.begin_step to 0."
            )


def _fastest(results: list[Result]) -> Result:
    return min(results, key=lambda result: statistics.median(result.seconds))


def _verdict(finite: list[Result]) -> Iterator[str]:
    if len(finite) < 2:
        return
    first = finite[0]
    alike = [result for result in finite if not differences(result, first)]
    best, overall = _fastest(alike), _fastest(finite)
    if len(alike) == 1:
        yield f"No other strategy trains what {first.name} trains, so none is named the best."
    else:
        among = "" if len(alike) == len(finite) else f" of those that train what {first.name} trains"
        yield f"Fastest{among}: {best.name}"
        close = [result.name for result in alike if result is not best and not clearly_slower(result, best)]
        if close:
            yield "These are within the noise of it, which more --rounds would reduce:"
            yield from (f"  {name}" for name in close)
    if overall is not best:
        noise = "" if clearly_slower(best, overall) else ", within the noise"
        yield f"{overall.name} takes less time per batch{noise}, but it trains something else."
