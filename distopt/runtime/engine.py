"""All that the public optimizer, checkpoints and the frameworks' adapters can ask of the runtime."""

import contextlib
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from distopt.errors import CheckpointError, DistoptError
from distopt.plan import INSTEAD, TOO_LATE, Plan
from distopt.runtime.backward import scheduled
from distopt.runtime.backward.backward_pass import BackwardPass, BackwardState
from distopt.runtime.backward.coordinator import Coordinator
from distopt.runtime.backward.ddp_hook import CommHook, DDPHooks
from distopt.runtime.backward.fsdp_links import FsdpLinks
from distopt.runtime.backward.grad_requests import GradRequests
from distopt.runtime.backward.hooks import FsdpHooks, Hooks, ModuleHooks, weighted_backward
from distopt.runtime.backward.unit_order import UnitOrder
from distopt.runtime.buckets import replicas
from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.core.agreement import together
from distopt.runtime.core.context import RankContext
from distopt.runtime.core.header import CALLS, Call, Op, Verdict
from distopt.runtime.core.progress import Progress, StepResult
from distopt.runtime.grads import agreement
from distopt.runtime.grads.wholes import Wholes
from distopt.runtime.grads.window import AccumulationWindow, WindowState
from distopt.runtime.setup.add_param_group import plan_with_group
from distopt.runtime.setup.aliases import aliases_kept, shared_memory_kept, shared_memory_kept_on_error
from distopt.runtime.setup.build import build_program
from distopt.runtime.setup.inventory import Inventory
from distopt.runtime.setup.planner import Planner
from distopt.runtime.setup.wrapped import WRAPPED
from distopt.runtime.state import sleep
from distopt.runtime.state.frozen import Frozen
from distopt.runtime.state.optimizer_state import OptimizerState
from distopt.runtime.state.own_methods import MethodCall
from distopt.runtime.state.state_dicts import StateDicts
from distopt.runtime.step.buffer_sync import BufferSync
from distopt.runtime.step.notices import Notices
from distopt.runtime.step.stepper import Stepper

_OF_THE_STATE = (Op.SAVE, Op.LOAD, Op.EXPORT)
_NOTHING_NEW = (
    "No rank ran backward, so step() made no update, although `.grad` still has values. Call zero_grad() "
    "after each update. To step on gradients of your own, assign them: param.grad = tensor."
)


class Engine:
    """Puts the parts together, and orders their calls. It runs on the user's thread.

    A collective call begins with a handshake, in which a rank also joins the reductions that it has missed.
    """

    def __init__(
        self,
        context: RankContext,
        inventory: Inventory,
        planner: Planner,
        plan: Plan,
        comm_hook: CommHook | None,
    ) -> None:
        """Collective. The model gets the first rank's weights, and hooks, unless this raises."""
        self.context, self.inventory = context, inventory
        self.chain, self.model = context.chain, inventory.module
        self._planner, self._comm_hook = planner, comm_hook
        self.progress, self._dicts = Progress(context.chain), StateDicts(context)
        self.notices, self.frozen = Notices(context.rank), Frozen(self.model)
        self._closing, self.all_close = contextlib.ExitStack(), False
        self.saves_beside_gradients = False
        while inventory.replaces:
            inventory.replaces.pop().give_way()
        with torch.no_grad(), shared_memory_kept_on_error(inventory.adapters):
            with context.all_or_nothing(), shared_memory_kept(inventory.adapters, context.control):
                context.transport.prime(context.device)
                new = self._build(plan, None)
            together(context.control, lambda: self.state.adopt(new))
            with context.all_or_nothing():
                for spread, named in inventory.replicated().items():
                    replicas.equalise(context, spread, list(named.values()), "the first rank's weights")
                self._buffers.sync()
                self._links = FsdpLinks(context, inventory.layout.units)
            self._program.memory.take_in()
            for bucket in new:
                bucket.store.follow_model()
        self._take_over()
        self._buffers.defer()
        self._buffers.watch()
        self._closing.callback(self._release)
        context.waiting.take()

    def _build(self, plan: Plan, earlier: AccumulationWindow | None) -> list[OptimizedBucket]:
        """Returns the new buckets. Their parameters have moved, but keep their values."""
        inventory, before = self.inventory, earlier.program if earlier else None
        pairs = zip(inventory.adapters, inventory.specs, strict=True)
        with aliases_kept([one for one, spec in pairs if spec.cohort == inventory.cohort], self.model):
            program, new = build_program(self.context, inventory, self._planner, plan, before)
        self.plan, self._program = plan, program
        self._window = window = AccumulationWindow(self.context, program, self.progress)
        if earlier is None:
            self._buffers = BufferSync(window, inventory)
        else:
            self._hooks.close()
            window.gradients.take_over(earlier.gradients)
        if self.context.ownership.sharded or self.context.split:
            self.context.shelf.serve()
        self._buffers.window, wholes = window, Wholes(window)
        self._stepper = stepper = Stepper(window, inventory, self._buffers)
        self.state = self._dicts.state = OptimizerState(window, inventory)
        self._order = UnitOrder(inventory.params)
        sections: tuple[Any, ...] = (
            partial(agreement.consumed_section, window),
            stepper.section,
            partial(agreement.kept_section, window),
            stepper.buffers.section,
            stepper.drift.section,
            wholes.section,
            self.notices.section,
            *[self._order.section] * bool(inventory.layout.units),
        )
        flush, ddp = self._dicts.flush, inventory.ddp is not None
        self._coordinator = Coordinator(window, stepper, wholes, sections, flush, ddp)
        self._backward = BackwardPass(window, self._coordinator, stepper.wait)
        self._buffers.syncing = partial(getattr, weakref.proxy(self._backward), "syncing")
        self._requests = GradRequests(self._backward, stepper, wholes)
        return new

    def _take_over(self) -> None:
        """What cannot be undone comes last."""
        self._hooks: Hooks
        if ddp := self.inventory.ddp:
            self._hooks = DDPHooks(self._backward, ddp, self._comm_hook)
        elif units := self.inventory.layout.units:
            self._hooks = FsdpHooks(self._backward, units, self._order)
        else:
            self._hooks = ModuleHooks(self._backward)
        if self.context.pipe is not None:
            self.on_close(scheduled.follow(self.context.pipe.schedule, self._backward))
        WRAPPED.update(dict.fromkeys(map(id, self._program.params), self))
        for optimizer in self.inventory.optimizers:
            optimizer.state.clear()

    @property
    def update_count(self) -> int:
        return self.progress.update_count

    def synchronize(self) -> None:
        """Wait until the weights and the state are those of the last update, and count it."""
        self.context.require_working()
        self._backward.synchronize()

    @contextlib.contextmanager
    def collective(self, op: Op) -> Iterator[None]:
        """Around a collective call that has nothing to do with gradients."""
        self._require_idle(CALLS[op], CheckpointError if op in _OF_THE_STATE else DistoptError)
        with self.context.busy:
            self._meet(op)
            yield

    def _meet(self, op: Op) -> None:
        self.synchronize()
        self._require_outside_backward(CALLS[op])
        self._dicts.flush()
        if op is Op.LOAD:
            self._dicts.before_load()
        self._window.gradients.inspect()
        self._coordinator.meet(Call(op))
        if op in _OF_THE_STATE:
            self._meet_stages(op)
        self.inventory.layout.reshard()

    def _meet_stages(self, op: Op, verdict: Verdict | None = None) -> bool:
        """Returns whether a rank of any stage of a pipeline has asked to stop."""
        if self.context.pipe is None:
            return False
        facts = (bool(verdict.weight), self.notices.asked(verdict)) if verdict else (False, False)
        with self.context.all_or_nothing(), self.context.waiting():
            return self.context.pipe.meet(op, CALLS, *facts)

    def _require_idle(self, action: str, error: type[DistoptError]) -> None:
        if self.context.busy:
            raise error(
                f"{action} was called in the middle of another call of this optimizer, as by a signal "
                "handler. There, call optimizer.request_stop(). Then save in the loop, after the step() for "
                "which optimizer.last_step.stop_requested is true."
            )

    def _require_outside_backward(self, action: str) -> None:
        if self._backward.state is not BackwardState.IDLE:
            raise CheckpointError(f"{action} was called during backward. Call it after step().")

    # Backward.

    def backward(self, loss: Tensor, weight: float) -> None:
        self.synchronize()
        if not all(unit.syncs for unit in self.inventory.layout.units):
            raise DistoptError(
                "FSDP's gradient sync is off, so it would keep this gradient where no weight can reach it. "
                "Leave set_requires_gradient_sync() on, or call loss.backward()."
            )
        with contextlib.ExitStack() as stack:
            for unit in self.inventory.layout.units:
                stack.enter_context(unit.taking_mean(self.context.size // self.context.split.ranks_per_batch))
            weighted_backward(self._backward, loss, weight)

    def scaled_pass(self) -> AbstractContextManager[float]:
        """Around a pass that adds to the earlier ones, as a plain one does. Gives the factor for its loss."""
        self.synchronize()
        self._window.require_own_weights("the next backward")
        return self._backward.weighted(1.0, adds=True)

    @contextlib.contextmanager
    def synced(self, syncing: bool) -> Iterator[None]:
        """Inside, backward reduces the gradients, or leaves them on this rank."""
        self.context.require_working()
        with self._backward.synced(syncing), contextlib.nullcontext() if syncing else self._hooks.no_sync():
            yield

    def before_zero_grad(self) -> None:
        """Tidy up if the last backward ended in an exception."""
        self.context.require_working()
        self._backward.recover()

    # The update.

    def _inspect(self, action: str) -> None:
        self.synchronize()
        self._window.require_own_weights(action)
        if not self._window.count:
            self.inventory.require_split_as_before()
        gradients = self._window.gradients
        gradients.inspect_outside_backward()
        if gradients.by_hand:
            self.chain.check_unweighted(by_hand=True)
        elif not gradients.ran:
            self.inventory.require_same_parameters()

    def clip(self, max_norm: float) -> Tensor:
        self.context.require_working()
        stepper, window = self._stepper, self._window
        if self.context.schedule.fixed_in_backward:
            if max_norm == math.inf and (squares := window.findings.observed) is not None:
                return stepper.as_result(stepper.norms.total(squares))
            raise DistoptError(
                f"clip_grad_norm_() comes too late: {TOO_LATE}. To clip, {INSTEAD}. "
                "To read the norm, turn on `monitor`."
            )
        with self.context.busy:
            self._inspect("clip_grad_norm_()")
            window.gradients.limit_norm(max_norm)
            if not window.closing:
                return torch.full((), math.nan, device=self.context.device)
            self._meet_stages(Op.CLIP, verdict := self._coordinator.meet(Call(Op.CLIP)))
            return stepper.clip(verdict)

    def step(self, flush: bool, options: Mapping[str, Any]) -> None:
        with self.context.busy:
            self._inspect("step()")
            if not (flush or self._window.closing):
                self._end_micro_batch()
                return
            verdict, complaint = self._update(flush, options)
        result = self.progress.result
        for call in self.chain.after_update:  # They may run the user's code, which may save.
            call(self, result)
        result.wait_s = self.context.waiting.take()
        result.stop_requested |= self.notices.hear(verdict)
        for explain in self._stepper.drift.parted(verdict):
            self._meet(Op.CHECK)
            with self.context.all_or_nothing():
                complaint = explain()
        if complaint is not None:
            raise DistoptError(complaint)

    def _end_micro_batch(self) -> None:
        if self._window.reduces:
            self._coordinator.meet(Call(Op.MICRO_STEP))
        self._window.end_micro_batch()
        self.progress.record(StepResult(self.progress))
        self.progress.result.wait_s = self.context.waiting.take()

    def _update(self, flush: bool, options: Mapping[str, Any]) -> tuple[Verdict, str | None]:
        """Also returns what the update has not taken into account."""
        stepper, gradients, late = self._stepper, self._window.gradients, None
        self.inventory.layout.reshard()
        self.frozen.before_update()
        idle = not (flush or gradients.ran or self._window.micro_batches)
        if self._dicts.view.edited_too_late() | self._dicts.flush():
            late = "optimizer.state was edited"
        elif options:
            late = f"`{next(iter(options))}` was given"
        complaint, hyper = stepper.late_edits.complaint(late), stepper.read_hyperparams()
        verdict = self._coordinator.meet(Call(Op.UPDATE, hyper))
        stops = self._meet_stages(Op.UPDATE, verdict)
        stepper.update(hyper, verdict, flush, options)
        self.progress.result.stop_requested = stops
        if self.progress.result.weight:
            self._dicts.expire()
        elif idle and gradients.has_leftovers():
            complaint = _NOTHING_NEW
        if self.chain.after_update or self.progress.result.is_known:
            self.progress.learn()
        return verdict, complaint

    def add_param_group(self, group: dict[str, Any], taker: Optimizer | None) -> None:
        with self.collective(Op.ADD_GROUP):
            self._add_param_group(group, taker)

    def _add_param_group(self, group: dict[str, Any], taker: Optimizer | None) -> None:
        window = self._window
        window.require_own_weights("add_param_group()")
        window.gradients.inspect()
        between_updates = not (window.micro_batches or window.gradients.counts or window.fixed)
        plan = plan_with_group(self.context, self.inventory, self._planner, group, taker, between_updates)
        self._dicts.expire()
        with self.context.all_or_nothing():
            new = self._build(plan, window)
            self.state.adopt(new)
            self._take_over()

    def require_no_use_of_closure(self) -> None:
        for index, probe in self._planner.probes.items():
            if probe.uses_closure:
                raise DistoptError(
                    f"{type(self.inventory.optimizers[index]).__name__} goes by the closure's loss, or runs "
                    "the closure again, and distopt runs it once, before the update. Use another optimizer."
                )

    def call_own_method(self, original: Optimizer, name: str, /, *args: Any, **kwargs: Any) -> Any:
        self.context.require_working()
        self.inventory.layout.reshard()
        probe = self._planner.probes[self.inventory.optimizers.index(original)]
        parts = (self._backward, self._coordinator, self.inventory.groups)
        return MethodCall(*parts, original, probe, name, self._before_own_method)(*args, **kwargs)

    def _before_own_method(self) -> None:
        self._dicts.flush()
        self._dicts.expire()

    # The replicas.

    def average_weights(self) -> None:
        self.synchronize()
        with self.context.all_or_nothing():
            replicas.average_weights(self.context, self._program, self.progress.step)
            self._stepper.buffers.sync()

    def check_replicas(self) -> None:
        with self.collective(Op.CHECK), self.context.all_or_nothing():
            error = replicas.compare_weights(self.context, self.inventory.replicated())
        if error is not None:
            raise error

    @contextlib.contextmanager
    def showing(self, name: str, call: str) -> Iterator[None]:
        with self.collective(Op.SHOW):
            self._window.require_own_weights("entering it again")
        if self._window.fixed is not None:
            raise DistoptError(f"The update has begun during backward. Call step() before {call}.")
        with (
            replicas.showing(self.context, self._program, name, self.progress.apart),
            self._buffers.preserved(self.model),
            self._window.suspended(call),
        ):
            try:
                yield
            finally:
                self.inventory.layout.reshard()

    def mean_weights(self) -> AbstractContextManager[None]:
        """Collective. Inside, replicas that have drifted apart hold the mean of their weights."""
        self.synchronize()
        shown = self._window.state is WindowState.SUSPENDED
        return (
            self.showing("", "distopt.export()")
            if self.progress.apart and not shown
            else contextlib.nullcontext()
        )

    # The state.

    @contextlib.contextmanager
    def asleep(self) -> Iterator[None]:
        self._require_idle("asleep()", DistoptError)
        self.synchronize()
        self._window.require_own_weights("asleep()")
        if self._window.fixed or self._window.micro_batches or self.state.has_gradients():
            raise DistoptError(
                "The optimizer has gradients that no update has used. Call step() before asleep()."
            )
        self.inventory.layout.reshard()
        self._links.release()
        with (
            sleep.on_the_host(self.context, self._program, self._dicts.view),
            self._window.suspended("optimizer.asleep()"),
        ):
            yield

    def live_state(self) -> dict[Any, Any]:
        self.context.require_working()
        self._backward.await_update()
        return self._dicts.live(self._window.fixed is not None)

    def replace_state(self, entries: dict[Any, Any]) -> None:
        self.live_state()
        self._dicts.view.entries = entries

    def state_dicts(self, call: str) -> StateDicts:
        """For a call that saves the state."""
        self._require_idle(call, CheckpointError)
        self.synchronize()
        if self.context.schedule.fixed_in_backward:
            self._require_outside_backward(call)
        self.state.require_closed_window("saving the state")
        return self._dicts

    def require_no_extras(self) -> None:
        self._dicts.require_no_extras()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.synchronize()
        self._dicts.load(state_dict)

    def overwritten(self, state: bool) -> None:
        """Say that all ranks are loading the model, and perhaps the state, after a handshake."""
        if state:
            self._dicts.view.restart()
            self._dicts.expire()
        self._buffers.defer()
        self._buffers.watch()

    # The end.

    def on_close(self, callback: Callable[[], object]) -> None:
        """It is called before anything is released."""
        self._closing.callback(callback)

    def close(self) -> None:
        self._closing.close()
        if self.all_close:
            self.context.shelf.await_others()

    def updates(self, params: set[int]) -> bool:
        return any(id(param) in params for group in self.inventory.groups for param in group["params"])

    def finish_update(self) -> None:
        """For a later `wrap`, which is about to look at the weights, whatever has become of this one."""
        with contextlib.suppress(Exception):
            self._backward.await_update()

    def give_way(self) -> None:
        self.context.note_replaced()
        with contextlib.suppress(DistoptError):
            self.close()
        warnings.warn(
            "These parameters were wrapped before, with another optimizer. That one is now closed, and the "
            "new one starts from its own state. To train with both, pass them to one wrap(), as a list.",
            stacklevel=5,
        )

    def expect_all_to_close(self) -> None:
        """Without this, as at exit or for an optimizer that is dropped, `close` waits for no other rank."""
        self.all_close = True

    def _release(self) -> None:
        context, pending = self.context, self._stepper.pending
        try:
            if self._backward.state is BackwardState.REDUCING:
                context.fail(DistoptError("the optimizer was closed during backward"))
            if context.failure is None:
                pending.wait_for_all()
                self._window.gradients.let_go()
        finally:
            self._dicts.view.restart()
            context.close(self.all_close)
            pending.release_all()
            if self._backward.reduction is not None:
                self._backward.reduction.rereads.lift()
            if context.failure is not None:
                for bucket in self._program.optimized:
                    bucket.flat_params.withdraw()  # A slow owner may not have heard of the failure yet.
            self._hooks.close()
            self._window.gradients.lift()
            for param in self._program.params:
                WRAPPED.pop(id(param), None)
            self._dicts.expire()
            del self._dicts.state, self._program, self._window, self._stepper, self._coordinator
            del self._backward, self._requests, self._hooks, self.state, self._buffers
