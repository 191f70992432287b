"""What each rank announces before anything travels, and what follows from all the announcements.

Every rank sees the same rows and draws the same conclusions, so they go on, or raise, together.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import numpy as np

from distopt.runtime.site import Disagreement, Site
from distopt.transport import Control


class Op(IntEnum):
    BACKWARD = 0
    MICRO_STEP = 1
    UPDATE = 2
    CLIP = 3
    CHECK = 4
    CONSOLIDATE = 5
    ADD_GROUP = 6
    SAVE = 7
    LOAD = 8

    @property
    def needs_gradients(self) -> bool:
        """A rank in such a call takes part in the reductions of ranks that are still in backward."""
        return self <= Op.CLIP


_CALLS = {
    Op.BACKWARD: "backward",
    Op.MICRO_STEP: "a step() inside the accumulation window",
    Op.UPDATE: "step() or flush()",
    Op.CLIP: "clip_grad_norm_()",
    Op.CHECK: "check_replicas()",
    Op.CONSOLIDATE: "consolidate_state_dict()",
    Op.ADD_GROUP: "add_param_group()",
    Op.SAVE: "distopt.save()",
    Op.LOAD: "distopt.load()",
}


def new_row(buckets: int) -> np.ndarray:
    fields: list[Any] = [
        ("op", "u1"),
        ("closing", "?"),  # This micro-batch ends the window.
        ("unsent", "?"),  # The rank has gradients that are not reduced yet.
        ("cleared", "?"),  # The rank has cleared gradients that are.
        ("bystander", "?"),  # The rank's kept `.grad` lacks the edits that the others made after backward.
        ("gave", "?"),  # The rank's gradient is in everybody's kept `.grad`.
        ("touch", "u1"),  # What the user has done to that since.
        ("standing", "u1"),  # Buffers come from the first rank that has the highest.
        ("mass", "f8"),
        ("weight", "f8"),
        ("max_norm", "f8"),  # The clip that is left to the update, or NaN.
        ("hyper", "u8"),  # Digests, all four.
        ("buffers", "u8"),
        ("kept", "u8"),
        ("trainable", "u8"),
        ("live", "u1", (-(-buckets // 8),)),  # A bit per bucket that may get a gradient.
    ]
    return np.zeros(1, np.dtype(fields))


def describe(op: int) -> str:
    return _CALLS[Op(op)]


def require_same_call(site: Site, rows: np.ndarray, ddp: bool) -> None:
    ops = set(rows["op"].tolist())
    waiting = ops - {Op.BACKWARD}
    mixed = len(ops) > 1
    if len(waiting) > 1 or (mixed and not Op(max(ops)).needs_gradients) or _differ(rows["closing"]):
        calls = [f"{site.ranks(np.flatnonzero(rows['op'] == op))} in {describe(op)}" for op in sorted(ops)]
        raise Disagreement(
            f"The ranks are not in the same call: {'; '.join(calls)}. step(), flush(), clip_grad_norm_(), "
            "check_replicas(), consolidate_state_dict() and add_param_group() are collective: call them on "
            "every rank, in the same order."
        )
    if mixed and ddp:
        raise Disagreement(
            f"{site.ranks(np.flatnonzero(rows['op'] != Op.BACKWARD))} skipped a backward that the others "
            "ran, which DDP's own collectives do not allow. Run forward on every rank and use "
            "optimizer.backward(loss, weight=0), or pass the plain module to wrap()."
        )


def _differ(values: np.ndarray) -> bool:
    return bool((values != values[0]).any())


def require_equal(control: Control, digests: np.ndarray, values: Mapping[str, Any], remedy: str) -> None:
    """Raise on every rank, naming the first of the `values` that differs, unless all their digests agree."""
    if _differ(digests):
        odd, (first, other) = first_two(
            control, digests, {name: str(value) for name, value in values.items()}
        )
        ranks = control.group.ranks
        raise Disagreement(f"{_difference([first, other], [ranks[0], ranks[odd]])} {remedy}")


def first_two(control: Control, digests: np.ndarray, value: Any) -> tuple[int, tuple[Any, Any]]:
    """The first rank whose digest is not the first's, and both their values. All ranks' might not fit."""
    odd = int(np.argmax(digests != digests[0]))
    everyone = control.exchange(value if control.group.rank in (0, odd) else None, "the other ranks' values")
    return odd, (everyone[0], everyone[odd])


def _difference(everyone: Sequence[Mapping[str, str]], ranks: Sequence[int]) -> str:
    """A sentence on the first entry in which some rank's description differs from the first rank's."""
    first = everyone[0]
    for rank, other in zip(ranks, everyone, strict=True):
        for name in {**first, **other}:
            ours, theirs = (values.get(name, "missing") for values in (first, other))
            if ours != theirs:
                return f"The ranks differ in {name}: {ours} on rank {ranks[0]}, but {theirs} on rank {rank}."
    return "The ranks differ in the order of their parameters or options."
