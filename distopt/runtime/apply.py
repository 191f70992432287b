"""The part of an update that backward has not made: on the spot, or on the lane behind the next forward."""

from functools import partial
from itertools import zip_longest

import numpy as np
from torch import Tensor

from distopt.runtime.bucket import Bucket
from distopt.runtime.hyper import Hyper, Order
from distopt.runtime.lane import Ticket
from distopt.runtime.phases import phase
from distopt.runtime.update import Update
from distopt.transport import Pending

# Over a link, forward has to wait for its first bucket. That is time for this many updates.
_UPDATES_AHEAD = 16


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

    def expect() -> None:
        # Gloo sends only once it has heard of the receive. Later, that news would queue behind weights.
        for bucket, grad, used in work:
            if not bucket.expect(grad, used):
                break

    def land(bucket: Bucket) -> None:
        gather = gathers.pop(bucket)
        if bucket.plan.sharded:
            with site.waiting(), phase("gather"):
                gather.wait()

    positions = [*reversed(window.schedule), *range(window.shared_buckets, len(window.buckets))]
    buckets = [window.buckets[position] for position in positions if window.buckets[position].updater]
    work = []
    for bucket in buckets:
        used = window.used[bucket.indices]
        bucket.touch(used)
        work.append((bucket, update.gradient(bucket), used))
    tasks = [partial(advance, *item) for item in work]
    if site.timing != "forward":
        for task in tasks:
            task()
        for bucket in buckets:
            land(bucket)
        return []

    site.lane.borrow([order.coefficient, order.skip])
    site.behind = site.update_count + 1
    site.lane.submit(expect)
    # A bucket's weights travel while later ones are updated. An exchange of norms would queue behind them.
    on_a_link = site.transport.overlaps and not any(bucket.specs[0].layerwise for bucket in buckets)
    ahead = _UPDATES_AHEAD if on_a_link else 1
    for task in tasks[:ahead]:
        site.lane.submit(task, "update")
    tickets = []
    for bucket, following in zip_longest(buckets, tasks[ahead:]):
        if following is not None:
            site.lane.submit(following, "update")
        tickets.append((bucket, site.lane.submit(partial(land, bucket), *["gather"] * bucket.plan.sharded)))
    site.lane.submit(partial(setattr, site, "behind", None))
    return tickets
