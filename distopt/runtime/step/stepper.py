"""From a reduced gradient to an update: the stages give their verdict, and the buckets follow it."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distopt._compat.dtensor import local_tensor
from distopt._compat.grad_ops import follow_scalers
from distopt._compat.tensors import scale_each
from distopt.plan import Timing
from distopt.runtime.core import bits
from distopt.runtime.core.agreement import require_equal
from distopt.runtime.core.header import Call, Section, Verdict
from distopt.runtime.core.hyperparams import Hyperparams, UpdateArgs, copy_group
from distopt.runtime.core.progress import StepResult
from distopt.runtime.grads import agreement
from distopt.runtime.grads.edits import gradients_of
from distopt.runtime.grads.pending_edits import Agreed, PendingEdits
from distopt.runtime.grads.window import AccumulationWindow, WindowState
from distopt.runtime.setup.inventory import Inventory
from distopt.runtime.step.buffer_sync import BufferSync
from distopt.runtime.step.drift import Drift
from distopt.runtime.step.grad_norms import GradNorms
from distopt.runtime.step.grad_stats import GradStats
from distopt.runtime.step.late_edits import LateEdits
from distopt.runtime.step.pending_params import PendingParams
from distopt.runtime.step.updates import Updates

_SAME_SCHEDULER = (
    "No weight has changed in this step. Give every rank's scheduler the same input: for "
    "ReduceLROnPlateau, all-reduce the loss first."
)


class UsedUp(NamedTuple):
    """Of the last update's gradient, which is still in the buckets: its norms, if known, and its edits."""

    squares: Tensor | None
    edits: PendingEdits


class _Options(NamedTuple):
    digest: int


class Stepper:
    """Owns what lies between one update and the next backward. For the model's threads.

    The caller has seen to it that all ranks are in the same call, and that all gradients are reduced.
    """

    def __init__(self, window: AccumulationWindow, inventory: Inventory, buffers: BufferSync) -> None:
        self._window, self._inventory = window, inventory
        self._context, self._program, self._progress = window.context, window.program, window.progress
        self.pending = PendingParams(self._context, inventory.module, self._program.params, inventory.ddp)
        self.buffers, self.norms = buffers, GradNorms(window)
        self.late_edits = LateEdits(window, inventory)
        self.drift = Drift(self._context, self._program, inventory.replicated())
        self._hyper: Hyperparams | None = None
        self._foreseen: GradStats | None = None
        self.used_up = UsedUp(None, PendingEdits())
        if self._context.chain.observers:
            follow_scalers()

    def wait(self) -> None:
        """Until the weights and the state are those of the last update."""
        self.pending.wait_for_all()
        if self._window.state is not WindowState.FIXED:
            self._program.write_back(self._inventory.groups)

    # The hyperparameters.

    def read_hyperparams(self) -> Hyperparams:
        """Those of the coming update. This is also the last look at the model before it."""
        if self._window.fixed is not None:
            return self._window.fixed.hyper
        self._inventory.require_same_groups()
        self._program.memory.take_in()
        self.drift.sample(not self._progress.apart, self._window.compared)
        self.buffers.refresh()
        self._program.follow_optimizers()
        self._hyper = Hyperparams(self._inventory.groups, self._inventory.rules, self._hyper)
        return self._hyper

    def section(self, call: Call) -> Section:
        if call.hyper is None:
            return Section(_Options(0), "Q")
        return Section(_Options(call.hyper.digest), "Q", partial(self._judge, call.hyper))

    def _judge(self, hyper: Hyperparams, verdict: Verdict) -> None:
        context, clones, remedy = self._context, self._program.clones, _SAME_SCHEDULER
        if verdict.in_backward and not context.schedule.fixed_in_backward:
            return  # Some ranks have yet to read theirs.
        if clones and (context.ownership.sharded or context.ownership.drifts):
            remedy += (
                f" If it is {type(clones[0].original).__name__} that writes this value, from the tensors "
                "that it sees, use a strategy without `sharded`, `overlap` and `local_sgd`."
            )
        require_equal(context.control, verdict[_Options].digest, hyper.values, remedy)

    # What the loop asks of the gradient.

    def clip(self, verdict: Verdict) -> Tensor:
        """Returns the norm. A kept `.grad` is scaled now, and a consumed one by the update."""
        window, program, stats = self._window, self._program, GradStats(self.norms, verdict.weight)
        with self._context.all_or_nothing():
            if verdict.weight:
                window.adopt_kept()
            norm = stats.measure()
        window.gradients.forget_limit()
        if verdict.weight and (max_norm := agreement.max_norm(verdict)) is not None:
            factor = stats.coefficient(norm, max_norm)
            kept = gradients_of(bits.pick(program.params, program.in_optimizer & ~program.consumed))
            scale_each([local_tensor(grad) for grad in kept if grad is not None], factor)
            edit = Agreed(window.edits.operand(factor, divides=False))
            window.edits.record(bits.members(program.consumed), edit)
        return self.as_result(norm)

    def as_result(self, norm: Tensor) -> Tensor:
        wide = any(bucket.plan.dtype == "float64" for bucket in self._program.optimized)
        return norm.to(torch.float64 if wide else torch.float32, copy=True)

    # The update.

    def _ask_stages(self, stats: GradStats) -> None:
        for stage in self._context.chain.stages:
            stage.before_update(stats)

    def foresee(self, hyper: Hyperparams) -> UpdateArgs:
        """The verdict before there is a gradient, for a rank that updates during backward."""
        self._ask_stages(stats := GradStats(self.norms, None))
        self._foreseen = stats
        return stats.arguments(hyper, {})

    def update(self, hyper: Hyperparams, verdict: Verdict, flushed: bool, options: Mapping[str, Any]) -> None:
        """Close the window. Depending on the timing, its update is over when this returns, or under way."""
        context, window, program, fixed = self._context, self._window, self._program, self._window.fixed
        weight = verdict.weight if fixed is None else fixed.weight
        complete = fixed is not None and context.schedule.gathers_in_backward
        figures = None
        self.buffers.hear(verdict)
        with context.all_or_nothing():
            stats = self._judged(verdict, weight) if weight else None
            if not self._progress.keeps_local:
                self.buffers.sync()
            if stats is not None:
                if not complete:
                    Updates(window, weight, stats.arguments(hyper, copy_group(options))).run(self.pending)
                figures = stats.figures()
        if weight:
            self.used_up = UsedUp(self.norms.known(), window.edits)
            window.gradients.note_used_up(window.contents.used)
        used_rows = partial(bits.pick, program.norm_rows, window.in_norm)
        weight /= context.split.ranks_per_batch
        self._progress.record(
            StepResult(self._progress, weight, figures, program.norm_names, flushed, used_rows)
        )
        window.restart()
        self.buffers.watch()
        if context.scratch.fresh_is_cheap:  # It would lie beside FSDP's next gradient.
            for bucket in program.averaged:
                bucket.release_gradient()
        if context.timing is not Timing.FORWARD or program.memory.owes():
            self.wait()
            if not complete:
                program.memory.hand_back()

    def _judged(self, verdict: Verdict, weight: float) -> GradStats:
        window = self._window
        if window.fixed is not None and self._foreseen is not None:
            return self._foreseen
        stats = GradStats(self.norms, weight)
        window.adopt_kept()
        # A limit from earlier in the window, unless `clip` has applied it to this very gradient.
        if (max_norm := agreement.max_norm(verdict)) is not None and window.findings.coefficient is None:
            stats.clip(max_norm)
        self._ask_stages(stats)
        return stats
