"""A scenario's outcome as a Markdown table."""

import statistics

from measure import BATCHES, Outcome, Result
from pages import Row
from scenarios import ORACLE, Scenario

from distopt.demo import race

CONTENDER, TRANSPORT = "Contender", "Transport"
TIMES_FLOOR, ABOVE_FLOOR = "Times the floor", "Above the floor (MiB)"


def table(scenario: Scenario, outcome: Outcome) -> str:
    figures = {name: result.figures for name, result in outcome.results.items()}
    peers = [name for name in figures if scenario.contenders[name].role == "peer"]
    best = race.fastest(figures, peers)
    cells = {"time": _time, "memory": _memory, "traffic": _traffic}[scenario.measure]
    rows = [
        {CONTENDER: scenario.contenders[name].title, TRANSPORT: result.transport or ""}
        | cells(result.figures, figures, best)
        | (_last_loss(result) if scenario.lossy else {})
        for name, result in outcome.results.items()
    ]
    rule = "|---|---|" + "--:|" * (len(rows[0]) - 2)
    return "\n".join([_line(list(rows[0])), rule, *(_line(list(row.values())) for row in rows)])


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _time(own: list[float], figures: dict[str, list[float]], best: str) -> Row:
    to_best, ms = race.ratio(own, figures[best]), statistics.median(own) * 1e3
    return {
        "Step (ms)": f"{ms:.1f}" if ms < 100 else f"{ms:.0f}",
        TIMES_FLOOR: f"{race.ratio(own, figures['floor']).median:.2f}",
        "Ratio to the best peer": f"{to_best.median:.2f}",
        "Its quartiles": f"{to_best.low:.2f} to {to_best.high:.2f}",
    }


def _last_loss(result: Result) -> Row:
    return {"Last loss": f"{statistics.mean(loss for own in result.losses for loss in own[-BATCHES:]):.3f}"}


def _memory(own: list[float], figures: dict[str, list[float]], best: str) -> Row:
    peak, floor, best_peak = map(statistics.median, (own, figures["floor"], figures[best]))
    above, best_above = peak - floor, best_peak - floor
    return {
        "Peak (MiB)": f"{peak:.0f}",
        "Its range": f"{min(own):.0f} to {max(own):.0f}",
        ABOVE_FLOOR: f"{above:.0f}",
        "Ratio to the best peer": f"{above / best_above:.2f}" if best_above > 0 else "",
    }


def _traffic(own: list[float], figures: dict[str, list[float]], best: str) -> Row:
    return {"Sent (MiB)": f"{own[0] / 2**20:.1f}", "Ratio to DDP": f"{own[0] / figures[ORACLE][0]:.2f}"}


def conditions(scenario: Scenario, outcome: Outcome) -> str:
    text = f"{scenario.ranks} rank{'s' * (scenario.ranks > 1)}"
    if scenario.measure == "time":
        text += f"; {scenario.rounds} rounds of {scenario.steps} timed step{'s' * (scenario.steps > 1)}"
    if scenario.measure == "memory":
        text += f"; {scenario.rounds} run{'s' * (scenario.rounds > 1)} of each"
    if outcome.link_gbit:
        text += f"; the link carried {outcome.link_gbit:.2f} Gbit/s each way"
    if outcome.round_trip_ms:
        text += f", with a round trip of {outcome.round_trip_ms:.0f} ms"
    return f"{text}."
