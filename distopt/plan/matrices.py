"""Deals whole tensors to the ranks that compute their updates, so that each has the same work."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from distopt.plan.ownership import Dealer
from distopt.plan.policy import Policy
from distopt.plan.spread import Spread


def team(spread: Spread, policy: Policy, rank: int) -> Sequence[int]:
    """The ranks that bring a cut tensor together on one of them, and then all get their parts of the result.

    Ranks that have copies of the same parts share the work too, unless they shard it or go their own ways.
    """
    ownership, timings = policy.ownership, policy.schedule.timings
    apart = ownership.sharded or ownership.drifts or len({*timings}) > 1 or len({*policy.residences}) > 1
    return spread.across(rank) if apart else range(ownership.size)


def deal(
    rooms: Mapping[int, int], costs: Mapping[int, int], dealer: Dealer, limit: float
) -> Iterator[dict[int, int]]:
    """Buckets of about `limit` elements, each with the worker of every parameter. Those come in order.

    As far as they go round, a bucket has equally many tensors of one size for each worker.
    """
    workers, classes = len(dealer.shares), defaultdict[tuple[int, int], list[int]](list)
    for index, room in rooms.items():
        classes[room, costs[index]].append(index)
    dealt = dict(zip(rooms, dealer.deal([costs[index] for index in rooms]), strict=True))
    left: dict[int, list[int]] = defaultdict(list)
    for (room, _), members in sorted(classes.items(), reverse=True):
        counts = Counter(dealt[index] for index in members)
        rounds = min(counts.values()) if len(counts) == workers else 0
        even, rest = members[: rounds * workers], iter(members[rounds * workers :])
        size = workers * math.ceil(limit / (workers * max(room, 1)))
        for start in range(0, len(even), size):
            yield {index: turn % workers for turn, index in enumerate(even[start : start + size])}
        for turn in range(rounds, max(counts.values())):
            for worker in sorted(worker for worker, count in counts.items() if count > turn):
                left[worker].append(next(rest))
    while left:
        most, bucket = max(limit / workers, *(rooms[own[0]] for own in left.values())), {}
        for worker, own in left.items():
            free = most
            for index in own:
                if rooms[index] <= free:
                    bucket[index], free = worker, free - rooms[index]
        yield bucket
        left = {worker: kept for worker, own in left.items() if (kept := [i for i in own if i not in bucket])}
