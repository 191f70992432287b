"""The methods that an unknown optimizer's class adds, such as a schedule-free optimizer's `eval()`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from distopt._compat.autograd import version
from distopt._compat.dtensor import local_tensor
from distopt._compat.tensors import tree_leaves, tree_map
from distopt.errors import DistoptError
from distopt.runtime.backward.backward_pass import BackwardPass
from distopt.runtime.backward.coordinator import Coordinator
from distopt.runtime.buckets.optimizer_clone import OptimizerClone
from distopt.runtime.buckets.optimizer_generic import GenericBucketOptimizer
from distopt.runtime.core.header import Call, Op
from distopt.runtime.grads.placeholder import ConsumedGrad
from distopt.runtime.grads.window import WindowState
from distopt.runtime.setup.probe import Probe, same

_Action = Callable[[Optimizer, Mapping[int, Tensor]], Any]
"""Takes a copy of the optimizer, and its stand-ins by the ids of their parameters."""


def _on_clone(action: _Action, clone: OptimizerClone, optimizer: Optimizer) -> Any:
    return action(optimizer, clone.stand_in_of)


class MethodCall:
    """Runs a method on each clone of an optimizer. If it moves weights, their owners then send them.

    `before` is called before the optimizer's code looks at the state. For the user's thread.
    """

    def __init__(
        self,
        backward: BackwardPass,
        coordinator: Coordinator,
        groups: Sequence[dict[str, Any]],
        original: Optimizer,
        probe: Probe,
        name: str,
        before: Callable[[], object],
    ) -> None:
        self._backward, self._probe, self._name = backward, probe, name
        self._window, self._context, self._program = backward.window, backward.context, backward.program
        self._coordinator, self._groups, self._before = coordinator, groups, before
        self._clones = [clone for clone in self._program.clones if clone.original is original]
        members = [member for clone in self._clones for member in clone.members]
        self._members = cast(list[GenericBucketOptimizer], members)
        self._label = f"{type(original).__name__}.{name}()"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        named = [param for param in tree_leaves((args, kwargs)) if isinstance(param, nn.Parameter)]
        # A clone that lacks a parameter which the call names may do as it likes to a copy.
        spares = {id(param): nn.Parameter(param.detach().clone()) for param in named}
        results = {}

        def action(optimizer: Optimizer, stand_ins: Mapping[int, Tensor]) -> Any:
            own = {**spares, **stand_ins} if named else {}
            given, options = tree_map(lambda item: own.get(id(item), item), (args, kwargs))
            results[optimizer] = getattr(optimizer, self._name)(*given, **options)
            return results[optimizer]

        result = self._everywhere(action)
        if isinstance(result, AbstractContextManager):
            return self._entered(results)
        if named and result is not None and self._clones[0].in_parts:
            raise self._needs_all()
        return result

    @contextlib.contextmanager
    def _entered(self, managers: dict[Optimizer, Any]) -> Iterator[Any]:
        result = self._everywhere(lambda optimizer, _: managers[optimizer].__enter__())
        try:
            yield result
        finally:
            self._everywhere(lambda optimizer, _: managers[optimizer].__exit__(None, None, None))

    def _everywhere(self, action: _Action) -> Any:
        self._backward.await_update()
        self._before()
        self._program.follow_optimizers()
        clones = self._clones
        effect = self._probe.effect(action, [self._groups[i] for i in clones[0].groups], clones[0].counters())
        if effect.needs_all and clones[0].in_parts:
            raise self._needs_all()
        if effect.moves_weights and any(member.team for member in self._members):
            raise DistoptError(
                f"{self._label} may move weights, and of a DTensor it would see none. Make that change in "
                "your loop, on the model's parameters. An element-wise optimizer's methods do work, under "
                "tensor parallelism only without `sharded`."
            )
        # If it moves weights, the ranks meet first, and so none is reading.
        alone = effect.changes_state and not effect.moves_weights
        rewriting = self._context.shelf.rewriting() if alone else contextlib.nullcontext()
        with torch.inference_mode(False), torch.no_grad(), self._context.busy, rewriting:
            if effect.moves_weights:
                self._before_moving()
            else:
                for member in self._members:
                    member.store.keeper.follow_model()
            results, moved = self._run(action)
            if moved and not effect.moves_weights:
                self._begin()
            if moved or effect.moves_weights:
                self._after_moving()
        if not all(same(results[0], result) for result in results[1:]):
            raise self._needs_all()
        return results[0]

    def _needs_all(self) -> DistoptError:
        return DistoptError(
            f"The result of {self._label} depends on all parameters, and under `sharded` or `overlap` it "
            "would see only some. Compute it from optimizer.state, or use a strategy without those two."
        )

    def _begin(self) -> None:
        self._window.require_own_weights(self._label)
        if self._window.state is WindowState.FIXED:
            raise DistoptError(f"The update has begun during backward. Call step() before {self._label}.")
        if self._context.ownership.sharded or self._context.split:
            self._coordinator.meet(Call(Op.METHOD))

    def _before_moving(self) -> None:
        self._begin()
        self._program.memory.take_in()
        for member in self._members:
            member.store.keeper.follow_model()
            member.prepare()

    def _run(self, action: _Action) -> tuple[list[Any], bool]:
        """Each clone's result, and whether a stand-in was seen to change."""
        stand_ins = [stand_in for member in self._members for stand_in in _with_gradients(member)]
        before = list(map(version, stand_ins))
        try:
            results = [clone.run(partial(_on_clone, action, clone), self._groups) for clone in self._clones]
        finally:
            for member in self._members:
                member.take_weights(moved=False)
        self._program.write_back(self._groups)
        return results, before != list(map(version, stand_ins))

    def _after_moving(self) -> None:
        context = self._context
        with context.all_or_nothing():
            for bucket in self._program.optimized:
                if isinstance(bucket.optimizer, GenericBucketOptimizer) and bucket.optimizer in self._members:
                    bucket.optimizer.take_weights(moved=True)
                    bucket.store.keeper.show()
                    bucket.bump_version(bucket.all_slots)
                    bucket.gather_now(f"the weights of {bucket.label} after {self._label}")
            self._program.memory.hand_back()


def _with_gradients(member: GenericBucketOptimizer) -> Iterator[torch.Tensor]:
    """The stand-ins, each with what its parameter has in `.grad`."""
    for param, stand_in, _, _ in member.pairs():
        if member.team is not None:
            pass  # Only one rank has this stand-in, and no other would take part in a fetch of its weight.
        elif isinstance(grad := param.grad, ConsumedGrad):
            grad = next(one for one in member.store.adapters if one.param is param).own_part(grad)
            stand_in.grad = grad.data if grad.dtype == stand_in.dtype else grad.to(stand_in.dtype)
        elif grad is not None:
            stand_in.grad = local_tensor(grad).to(stand_in.dtype)
        yield stand_in
