"""A throw-away copy of the user's optimizer, on a few made-up tensors."""

import contextlib
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from distopt._compat import storage
from distopt._compat.dispatch import Draws
from distopt._compat.distributed import step_without_hooks
from distopt._compat.dtensor import local_tensor
from distopt.runtime.buckets import lookups
from distopt.runtime.buckets.optimizer_attributes import attributes, translate
from distopt.runtime.core import noise
from distopt.runtime.core.hyperparams import copy_group

STEPS = 6
# Of the gradients of consecutive tensors. A statistic over several then differs from each one's own.
_SCALES = (1.0, 30.0, 0.03)


class Communicates(BaseException):
    """Raised in place of a collective. The code that called it is not to catch this."""


class Dummy(NamedTuple):
    """How to make up a tensor for one parameter. Its values follow from `number`."""

    param: Tensor
    name: str
    number: int
    group: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    sparse: bool
    state: Mapping[str, Any]

    def values(self, *key: int) -> Tensor:
        if self.device.type == "meta":
            return torch.empty(self.shape, device=self.device)
        generator = torch.Generator().manual_seed(hash((self.number, *key)) % 2**32)
        return torch.randn(self.shape, generator=generator, dtype=torch.float32, device="cpu")

    def gradient(self, step: int) -> Tensor:
        """Some keep their direction, and others hardly do."""
        values = self.values(0) + self.number % 3 * self.values(step + 1)
        values = (values * _SCALES[self.number % len(_SCALES)]).to(self.device, self.dtype)
        return values.to_sparse(1) if self.sparse else values


class TrialOptimizer:
    """Nothing that it does reaches the original, the model, a global generator or another rank."""

    def __init__(self, original: Optimizer, dummies: Sequence[Dummy], empty_groups: bool) -> None:
        self.dummies, self._empty_groups = dummies, empty_groups
        self.params = [nn.Parameter((one.values() / 64).to(one.device, one.dtype)) for one in dummies]
        self.draws: set[str] = set()
        self.draws_unseen = self.looks_up = False
        self._original = original
        self.optimizer: Any = object.__new__(type(original))
        everything = (param for group in original.param_groups for param in group["params"])
        stand_ins: dict[int, Tensor] = {id(param): nn.Parameter(torch.empty(0)) for param in everything}
        for dummy, param in zip(dummies, self.params, strict=True):
            stand_ins[id(dummy.param)] = param
            vars(param).update(vars(dummy.param))
        memo = {id(original): self.optimizer} | stand_ins | {id(one): one for one in stand_ins.values()}
        for name, value in attributes(original).items():
            if name.startswith("_optimizer_"):  # torch's tables of hooks, which may hold a whole trainer.
                value = type(value)()
            vars(self.optimizer)[name] = translate(value, stand_ins)
            with contextlib.suppress(Exception):  # A process group or an open file stays shared.
                vars(self.optimizer)[name] = copy.deepcopy(vars(self.optimizer)[name], memo)
        loose = {key: value for key, value in original.state.items() if not isinstance(key, Tensor)}
        states = {param: dict(dummy.state) for dummy, param in zip(dummies, self.params, strict=True)}
        self.optimizer.state = defaultdict(dict, copy.deepcopy(loose | states, memo))
        self.set_groups(original.param_groups)

    def set_groups(self, groups: Sequence[Mapping[str, Any]]) -> None:
        self.optimizer.param_groups = []
        self.groups: dict[int, dict[str, Any]] = {}
        for index, group in enumerate(groups):
            own = [pair for pair in zip(self.dummies, self.params, strict=True) if pair[0].group == index]
            values = {key: copy.copy(value) for key, value in copy_group(group).items()}
            values["params"] = [param for _, param in own]
            if "param_names" in group:
                values["param_names"] = [dummy.name for dummy, _ in own]
            if own or self._empty_groups:
                self.optimizer.param_groups.append(self.groups.setdefault(index, values))

    def train(self, steps: int = STEPS, /, **options: Any) -> "TrialOptimizer":
        for group in self.optimizer.param_groups:
            if isinstance(group.get("lr"), int | float | Tensor) and not group["lr"]:
                group["lr"] = group["lr"] + (group.get("initial_lr") or 1e-3)  # A warm-up starts from 0.
        if all(callable(getattr(self.optimizer, name, None)) for name in ("train", "eval")):
            self.run(type(self.optimizer).train)
        for step in range(steps):
            for dummy, param in zip(self.dummies, self.params, strict=True):
                param.grad = dummy.gradient(step)
            self.run(partial(step_without_hooks, **options), step)
        return self

    def of_groups(self) -> list[tuple[list[Tensor], list[dict[str, Any]]]]:
        """Each one's parameters, and their entries."""
        members = (group["params"] for group in self.optimizer.param_groups)
        return [(params, [self.optimizer.state[param] for param in params]) for params in members]

    def shock(self, factor: float) -> None:
        """One more step, in which the first parameter's gradient is that much larger."""
        for dummy, param in zip(self.dummies, self.params, strict=True):
            param.grad = dummy.gradient(STEPS) * (1 if dummy.number else factor)
        self.run(step_without_hooks, STEPS)

    def run(self, action: Callable[[Any], Any], seed: int = 0) -> Any:
        with self._sealed(seed), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            return action(self.optimizer)

    @contextlib.contextmanager
    def _sealed(self, seed: int) -> Iterator[None]:
        """Each random operator starts from the same seed, so their order does not matter."""

        def generator(device: torch.device, given: torch.Generator | None) -> torch.Generator:
            if given is None:
                self.draws.add(noise.TORCH)
            return torch.Generator(device).manual_seed(seed)

        groups = self._original.param_groups
        real = {
            storage.handle(local_tensor(param).untyped_storage())
            for group in groups
            for param in group["params"]
        }
        has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

        def check(operator: Any, tensors: list[Tensor]) -> None:
            if has_peers and "c10d" in operator.namespace:
                raise Communicates
            dense = (
                one for one in tensors if one.layout == torch.strided and type(one) in (Tensor, nn.Parameter)
            )
            if not real.isdisjoint(storage.handle(one.untyped_storage()) for one in dense):
                raise RuntimeError("it reaches the model's own parameters past its groups")

        own = {id(param) for group in groups for param in group["params"]}

        def notice(found: Any) -> None:
            self.looks_up |= id(found) in own

        sources = noise.sources(torch.device("cpu") if self.params[0].is_meta else self.dummies[0].device)
        before = [source.get() for source in sources]
        try:
            with Draws(generator, check), lookups.noticing(notice):
                yield
        finally:
            for source, state in zip(sources, before, strict=True):
                if source.get() != state:
                    source.set(state)
                    self.draws.add(source.name)
                    self.draws_unseen = True
