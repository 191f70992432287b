"""Weights whose update is still under way, behind the next forward pass. guards.py has their guards."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import sub
from typing import Any

from torch import Tensor, jit, nn

from distopt._compat.autograd import native_holders
from distopt._compat.dispatch import trapped, traps_work
from distopt._compat.distributed import has_rebuilt_buckets
from distopt._compat.dtensor import local_tensor
from distopt.plan import Timing
from distopt.runtime.buckets.flat_params import FlatParams
from distopt.runtime.core import graphs
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.worker import Task
from distopt.runtime.step import guards
from distopt.runtime.step.module_gates import ModuleGates
from distopt.runtime.step.waits import await_all, settle_all


def _end_weakly(pending: "weakref.ref[PendingParams]", task: Task, on_host: bool, lifts: bool) -> None:
    if (alive := pending()) is not None:
        alive.wait_for(task, on_host, lifts)


class PendingParams:
    """Guards the parameters of buckets that the worker has yet to finish. For the model's threads."""

    def __init__(self, context: RankContext, model: nn.Module, params: Sequence[Tensor], ddp: Any) -> None:
        self._worker, self._ddp, self._gates = context.worker, ddp, ModuleGates(model, params)
        self._can_guard = context.timing is Timing.FORWARD and traps_work(context.device)
        if self._can_guard:
            guards.install()
            graphs.before_capture.add(settle_all)
            graphs.before_replay.add(await_all)  # It reads the weights past all guards.
        scripted = [module for module in model.modules() if isinstance(module, jit.ScriptModule)]
        self._scripted = {id(param) for module in scripted for param in module.parameters()}
        self._holders = {id(param): native_holders(param) for param in map(local_tensor, params)}
        self._pending: dict[Task, list[Callable[[], None]]] = {}
        """What lifts each task's guards, in the worker's order."""
        self._known: dict[FlatParams, tuple[list[Tensor], list[int], bool]] = {}

    def _facts(self, bucket: FlatParams) -> tuple[list[Tensor], list[int], bool]:
        """Its parameters' traps, their `native_holders` at `wrap`, and whether a scripted module has any."""
        if bucket not in self._known:
            self._known[bucket] = (
                [trapped(bucket.view(slot)) for slot in range(len(bucket.params))],
                [self._holders[id(param)] for param in bucket.params],
                not self._scripted.isdisjoint(map(id, bucket.objects)),
            )
        return self._known[bucket]

    def _out_of_sight(self, bucket: FlatParams) -> bool:
        """Whether code may read a parameter past its guard: through an alias, or in a scripted module."""
        _, holders, scripted = self._facts(bucket)
        if scripted or bucket.aliased():
            return True
        # DDP lists its parameters once more to rebuild its buckets, from its first backward on.
        extra = self._ddp is not None and has_rebuilt_buckets(self._ddp)
        return max(map(sub, map(native_holders, bucket.params), holders)) > extra

    def guard(self, tasks: Sequence[tuple[Task, tuple[FlatParams, ...]]], possible: bool) -> None:
        """Let whatever reads one of a task's parameters wait for that task, or else wait for it now."""
        gated = self._gates.by_task([own for _, own in tasks]) if possible and self._can_guard else None
        for position, (task, buckets) in enumerate(tasks):
            if gated is None or task.is_over() or any(map(self._out_of_sight, buckets)):
                self._worker.wait(task)
                self.release_all()  # The worker goes in order.
                continue
            opens = [gate.close() for gate in gated[position]]
            end = partial(_end_weakly, weakref.ref(self), task)
            made = (
                guards.BucketGuard(bucket, self._facts(bucket)[0], end, self._worker.is_this_thread)
                for bucket in buckets
            )
            self._pending[task] = [*(guard.lift for guard in made), *opens]

    def wait_for(self, task: Task, on_host: bool, lifts: bool) -> None:
        # The user's code may read a parameter on the worker too, which cannot wait for its own later tasks.
        if task not in self._pending or self._worker.is_this_thread():
            return
        try:
            self._worker.wait(task, on_host)
        except Exception:
            self._release(task)
            raise
        if not (lifts or task.is_over()):
            return
        # The worker goes in order. Those that it has finished meanwhile need not hold forward up at all.
        for other in list(self._pending):
            if task not in self._pending and (self._worker.error is not None or not other.is_over()):
                break
            self._release(other)

    def _release(self, task: Task) -> None:
        for lift in self._pending.pop(task, ()):
            lift()

    def wait_for_all(self) -> None:
        try:
            self._worker.join()
        except Exception:
            self.release_all()
            raise
        self.release_all()

    def release_all(self) -> None:
        for task in list(self._pending):
            self._release(task)
