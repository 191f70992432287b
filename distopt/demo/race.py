"""Time several ways to train in turns, so that a machine's changing load falls on all of them alike."""

import random
import statistics
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
import torch.distributed as dist

WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second step.


class Runner(Protocol):
    def step(self) -> object:
        """Train on the next batch. On a GPU, read the loss, so that the host cannot run ahead."""

    def finish(self) -> object:
        """Wait for what the steps left pending, so that it is not timed as the next runner's."""


class Ratio(NamedTuple):
    """The quartiles, over the rounds, of one runner's time divided by another's in the same round."""

    low: float
    median: float
    high: float


def take_turns(runners: Mapping[str, Runner], rounds: int, steps: int) -> dict[str, list[float]]:
    """Each runner's seconds per step in each round, after a warm-up. Collective over the default group.

    In a round, each runner takes one turn: an untimed step and `steps` timed ones. The order is shuffled,
    alike on all ranks.
    """
    for runner in runners.values():
        for _ in range(WARM_UP_STEPS):
            runner.step()
        runner.finish()
    seconds: dict[str, list[float]] = {name: [] for name in runners}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(runners), len(runners)):
            seconds[name].append(_turn(runners[name], steps))
    return seconds


def _turn(runner: Runner, steps: int) -> float:
    """Seconds per step on the slowest rank, as in the middle of a long run.

    A step may leave work to the next. So the clock runs from the end of one step to the end of a later one,
    and takes in as much pending work as it leaves out.
    """
    dist.barrier()
    runner.step()
    start = time.perf_counter()
    for _ in range(steps):
        runner.step()
    elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    runner.finish()
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item() / steps


def ratio(seconds: Sequence[float], baseline: Sequence[float]) -> Ratio:
    ratios = [mine / theirs for mine, theirs in zip(seconds, baseline, strict=True)]
    if len(ratios) == 1:
        return Ratio(*ratios * 3)
    return Ratio(*statistics.quantiles(ratios, n=4, method="inclusive"))


def fastest(seconds: Mapping[str, Sequence[float]], among: Iterable[str] | None = None) -> str:
    """The runner with the least median time, of all or of those named."""
    return min(seconds if among is None else among, key=lambda name: statistics.median(seconds[name]))
