"""The part of an update that backward has not made: on the spot, or on the lane behind the next forward."""

from functools import partial

import numpy as np
from torch import Tensor

from distopt.runtime.bucket import Bucket
from distopt.runtime.hyper import Hyper, Order
from distopt.runtime.lane import Ticket
from distopt.runtime.phases import phase
from distopt.runtime.update import Update
from distopt.transport import Pending


def apply(update: Update, hyper: Hyper) -> list[tuple[Bucket, Ticket]]:
    """Update and gather, in the order in which forward needs the buckets. Returns what is still under way."""
    site, window = update.site, update.window
    skip = None if update.offender is None else (update.offender >= 0).float()
    if skip is not None and site.device.type == "cpu":
        if skip:
            return []
        skip = None
    updated = window.settled is not None and site.timing == "backward"
    if not update.weight or (updated and site.policy.gathers_early):
        return []
    order = Order(hyper, update.coefficient, skip)
    gathers: dict[Bucket, Pending] = {}

    def advance(bucket: Bucket, grad: Tensor | None, used: np.ndarray) -> None:
        if not updated:
            bucket.update(grad, used, order)
        gathers[bucket] = bucket.gather(grad, used)

    def land(bucket: Bucket) -> None:
        gather = gathers.pop(bucket)
        if bucket.plan.sharded:
            with site.waiting(), phase("gather"):
                gather.wait()

    positions = [*reversed(window.schedule), *range(window.shared_buckets, len(window.buckets))]
    buckets = [window.buckets[position] for position in positions if window.buckets[position].updater]
    tasks = []
    for bucket in buckets:
        used = window.used[bucket.indices]
        bucket.touch(used)
        tasks.append(partial(advance, bucket, update.gradient(bucket), used))
    if site.timing != "forward":
        for task in tasks:
            task()
        for bucket in buckets:
            land(bucket)
        return []

    site.lane.borrow([order.coefficient, order.skip])
    site.lane.submit(tasks[0], "update")
    tickets = []
    for bucket, following in zip(buckets, [*tasks[1:], None], strict=True):
        # A bucket's weights travel while the next one is updated.
        if following is not None:
            site.lane.submit(following, "update")
        tickets.append((bucket, site.lane.submit(partial(land, bucket), *["gather"] * bucket.plan.sharded)))
    return tickets
