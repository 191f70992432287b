"""The exchange of headers with which every backward and every collective call begins."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from operator import attrgetter
from typing import Any

import numpy as np

from distopt.runtime import header
from distopt.runtime.header import Op
from distopt.runtime.hyper import Hyper
from distopt.runtime.kept import Touch
from distopt.runtime.site import Disagreement, digest
from distopt.runtime.window import Window


class Opening:
    """Posts this rank's header at once. `read` waits for the rest, and leaves a disagreement in `error`."""

    def __init__(
        self,
        window: Window,
        op: Op,
        ddp: bool,
        hyper: Hyper | None = None,
        buffers: Mapping[str, Any] | None = None,
    ) -> None:
        self.window, self.site, self.op, self.ddp = window, window.site, op, ddp
        self.hyper, self.buffers = hyper, buffers or {}
        self.closing = op is not Op.MICRO_STEP and (op is not Op.BACKWARD or window.closing)
        self.error: Disagreement | None = None
        self.agreed_on_frozen = False
        self.live = self._live()
        self._cleared = window.gradients.cleared & window.contributed
        self._kept = window.kept_mask() if op in (Op.UPDATE, Op.CLIP) else np.zeros_like(self.live)
        self._rows = self.site.control.post_rows(self._row(), self.site.during(header.describe(op)))
        self._read = False
        self._arrival: Future | None = None

    def _live(self) -> np.ndarray:
        """The parameters for which this rank may hand in a gradient."""
        window, peek = self.window, self.window.gradients.peek
        if self.op is Op.BACKWARD:
            live = list(map(attrgetter("requires_grad"), window.params))
            if not all(live):
                live = [trainable or peek(index) is not None for index, trainable in enumerate(live)]
        elif self.op.needs_gradients and window.gradients.weight and window.settled is None:
            # Everything consumed has left, unless the gradients say otherwise.
            candidates = range(len(window.params)) if window.gradients.unsent else window.gradients.kept
            live = [False] * len(window.params)
            for index in candidates:
                live[index] = peek(index) is not None
        else:
            live = [False] * len(window.params)
        return np.array(live, bool) | window.folded | window.gradients.zeroed

    def _row(self) -> np.ndarray:
        window, gradients = self.window, self.window.gradients
        together = ~window.apart()
        row = header.new_row(window.shared_buckets)
        row["op"], row["closing"] = self.op, self.closing
        if self.op.needs_gradients and window.settled is None:
            row["unsent"] = gradients.unsent or window.unsent.any()
            row["cleared"] = self._cleared.any()
        # A rank that gave nothing may clear its copy of the average, and get it back.
        lost = (self._kept != (window.used & window.in_optimizer & ~window.consumed)).any()
        row["bystander"] = window.bystander or (lost and not window.contributed.any())
        row["gave"] = (window.contributed & together & window.in_optimizer & ~window.consumed).any()
        row["touch"] = min(gradients.touch, Touch.ZEROED)
        row["standing"] = 2 * (not window.bad_batch) + (window.weight > 0)
        row["mass"] = window.weight if self.site.policy.local_window else gradients.weight
        row["weight"] = window.weight
        row["max_norm"] = np.nan if window.max_norm is None else window.max_norm
        row["hyper"] = 0 if self.hyper is None else self.hyper.digest
        row["buffers"] = digest(self.buffers)
        row["kept"] = digest(self._kept[together].tobytes())
        row["trainable"] = digest(self.live[window.shared].tobytes())
        shared = window.buckets[: window.shared_buckets]
        row["live"] = np.packbits(np.array([self.live[bucket.indices].any() for bucket in shared], bool))
        return row

    def arrives_within(self, seconds: float) -> bool:
        """Whether all headers are here; only the first call waits. It takes a thread, as Gloo cannot poll."""
        if self._arrival is not None:
            return self._arrival.done()
        pool = ThreadPoolExecutor(1)
        self._arrival = pool.submit(self._rows)
        self._rows = self._arrival.result
        pool.shutdown(wait=False)
        with self.site.waiting():
            return bool(wait([self._arrival], seconds).done)

    def read(self) -> None:
        if self._read:
            return
        self._read = True
        with self.site.waiting():
            self.rows = rows = self._rows()[:, 0]
        self.masses: list[float] = rows["mass"].tolist()
        self.weight = float(rows["weight"].sum())
        self.in_backward = bool((rows["op"] == Op.BACKWARD).any())
        self.reduces = self.in_backward or bool(rows["unsent"].any() or rows["cleared"].any())
        self.live_buckets = np.unpackbits(np.bitwise_or.reduce(rows["live"], axis=0)).tolist()
        self.agreed_on_frozen = bool((rows["trainable"] == rows["trainable"][0]).all())
        try:
            self._check()
            if rows["cleared"].any():
                self._drop_cleared()
        except Disagreement as error:
            self.error = error

    def _check(self) -> None:
        site, rows = self.site, self.rows
        header.require_same_call(site, rows, self.ddp)
        if self.hyper is not None and (site.policy.early or not self.in_backward):
            remedy = (
                "No weight has changed in this step. Give every rank's scheduler the same input: for "
                "ReduceLROnPlateau, all-reduce the loss first."
            )
            header.require_equal(site.control, rows["hyper"], self.hyper.values, remedy)
        self._check_touches()
        if self.reduces:
            return
        remedy = (
            "Buffers are synced at each update, so they need one shape. "
            "Keep a cache that grows in a plain attribute."
        )
        header.require_equal(site.control, rows["buffers"], self.buffers, remedy)
        speakers = rows["kept"][~rows["bystander"]]
        if self.weight and len(speakers) and (speakers != speakers[0]).any():
            window = self.window
            named = {
                f"the gradient of {window.specs[int(i)].name}": "set" for i in np.flatnonzero(self._kept)
            }
            header.require_equal(site.control, rows["kept"], named, _CLEAR_ALIKE)

    def _check_touches(self) -> None:
        if not self.op.needs_gradients:
            return
        gave, touch = self.rows["gave"], self.rows["touch"]
        cleared, edited = gave & (touch == Touch.ZEROED), gave & (touch == Touch.EDITED)
        if cleared.any() and (cleared != gave).any():
            raise Disagreement(
                f"Only {self.site.ranks(np.flatnonzero(cleared))} cleared `.grad`. {_CLEAR_ALIKE}"
            )
        if self.reduces and edited.any() and (edited != gave).any():
            raise Disagreement(
                f"`.grad` was edited on {self.site.ranks(np.flatnonzero(edited))}, while other ranks went on "
                "to another backward. Run all but each rank's last backward under optimizer.no_sync()."
            )

    def max_norm(self) -> float | None:
        """The tightest of the ranks' limits. One that has cleared its gradients since has none."""
        limit = float(np.fmin.reduce(self.rows["max_norm"]))
        return None if np.isnan(limit) else limit

    def bystanders(self) -> np.ndarray:
        """The ranks whose kept `.grad` may lack what the user did to the others'."""
        rows = self.rows
        edits = (rows["gave"] & (rows["touch"] != Touch.NONE)).any()
        behind = (rows["touch"] == Touch.NONE) & edits
        return rows["bystander"] | behind | (~rows["gave"] & (rows["touch"] == Touch.ZEROED))

    def _drop_cleared(self) -> None:
        """Clearing discards a micro-batch, but once it is reduced only all ranks together can."""
        window, site = self.window, self.site
        zeroed = self._cleared & window.gradients.zeroed & bool(window.gradients.weight)
        own = (self._cleared, window.contributed & ~self._cleared, zeroed)
        flags = np.stack([mask[window.shared] for mask in own])
        common = site.control.post_maximum(flags, site.during("the cleared gradients"))().astype(bool)
        # Judged on the common flags alone, so that every rank reaches the same verdict.
        split = np.flatnonzero(common[0] & common[1] & ~window.apart()[window.shared])
        if len(split):
            name = window.specs[window.shared[split[0]]].name
            ranks = site.ranks(np.flatnonzero(self.rows["cleared"]))
            raise Disagreement(
                f"Only some ranks cleared the gradient of {name} (see {ranks}). {_CLEAR_ALIKE}"
            )
        cleared, _, zeroed = (window.merge(mine, theirs) for mine, theirs in zip(own, common, strict=True))
        window.drop(cleared)
        window.used |= zeroed


_CLEAR_ALIKE = (
    "After backward, a rank's gradient is part of everybody's average and cannot be taken out again. "
    "Clear gradients alike on all ranks; to leave out one rank's batch, use "
    "optimizer.backward(loss, weight=0), or skip its backward."
)
