"""The model and its optimizers as this rank has them: names, groups, and what cannot be wrapped."""

import contextlib
import gc
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from distopt._compat.dtensor import is_dtensor, local_tensor
from distopt.errors import DistoptError, StrategyError
from distopt.functional.known import rule_for
from distopt.functional.rowwise_update import require_rows
from distopt.functional.rules import Granularity, Rule
from distopt.kernels.interface import is_zero
from distopt.meta import Chain
from distopt.meta.stage import ParamGroup
from distopt.plan import ParamSpec, Spread
from distopt.runtime.buckets.optimizer_attributes import own_methods
from distopt.runtime.core.params import ParamAdapter
from distopt.runtime.core.sharing import Sharing, plain_name
from distopt.runtime.setup import model_facts
from distopt.runtime.setup.layout import Layout
from distopt.runtime.setup.rnn_blocks import with_blocks
from distopt.runtime.setup.wrapped import WRAPPED, replaced_by


def unwrap(model: nn.Module) -> tuple[nn.Module, DistributedDataParallel | None]:
    """The user's own module, from inside DDP and `torch.compile`, and the DDP if there is one."""
    ddp = None
    while True:
        if isinstance(model, DistributedDataParallel):
            ddp, model = model, model.module
        elif isinstance(inner := dict(model.named_children()).get("_orig_mod"), nn.Module):
            model = inner
        else:
            return model, ddp


def named_parameters(module: nn.Module) -> dict[str, Tensor]:
    return {plain_name(name): param for name, param in module.named_parameters()}


def own_kernel(optimizer: Optimizer) -> str:
    """The `kernel` argument of a class in `distopt.optim`."""
    return getattr(optimizer, "kernel", "auto") if rule_for(optimizer) else "auto"


def own_state_format(optimizer: Optimizer) -> str | None:
    """The `state` argument of a class in `distopt.optim`."""
    return getattr(optimizer, "state_format", None) if rule_for(optimizer) else None


class Inventory:
    """`params` are those with gradients to handle: the optimizers', and the model's other trainable ones.

    They are in the model's order, and a plan numbers them so.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        chain: Chain,
        dry: bool,
        layout: Layout | None = None,
    ) -> None:
        self.model, self.optimizers, self.layerwise = model, list(optimizers), bool(chain.recipes)
        self.dry = dry
        """Only a plan is wanted, so the parameters need no values."""
        self.module, self.ddp = unwrap(model)
        self.layout, self._dtensors_at_wrap = layout or Layout(), self._dtensors()
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        self.replaces = replaced_by(param for group in groups for param in group["params"])
        """Earlier wrappers of the optimizers' parameters. They are closed once all checks have passed."""
        for wrapper in self.replaces:
            wrapper.finish_update()
        self.sharing = Sharing(
            self.module, self.ddp, chain.job.settings[0], chain.spread, bool(chain.policy.split.fsdp)
        )
        self.sharing.check(chain.job)
        # One optimizer shares the list itself, and not only the dicts in it.
        self.groups = optimizers[0].param_groups if len(optimizers) == 1 else groups
        self.owners = [position for position, one in enumerate(optimizers) for _ in one.param_groups]
        """For each group, its optimizer."""
        self.params: list[Tensor] = []
        self.adapters: list[ParamAdapter] = []
        self.specs: list[ParamSpec] = []
        self.notes: list[str] = []
        self.cohort = -1
        self.extend()

    def _is_taken(self, param: Tensor) -> bool:
        if id(param) not in WRAPPED or WRAPPED[id(param)] in self.replaces:
            return False
        gc.collect()  # The other optimizer may only be waiting to be collected.
        return id(param) in WRAPPED

    def replace_groups(self, groups: list[dict[str, Any]]) -> None:
        self.groups = groups

    def add_group(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        # The optimizer may call methods of its own on the new group, which `wrap` has forwarded.
        own = vars(optimizer)
        forwarded = {name: own.pop(name) for name in own_methods(type(optimizer)) if name in own}  # type: ignore[arg-type]
        try:
            type(optimizer).add_param_group(optimizer, group)
        finally:
            own.update(forwarded)
        if self.groups is not optimizer.param_groups:
            self.groups.append(optimizer.param_groups[-1])
        self.owners.append(self.optimizers.index(optimizer))
        self.extend()

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        before = dict(vars(self))
        lists: list[list[Any]] = [
            self.groups,
            self.owners,
            self.notes,
            *(o.param_groups for o in self.optimizers),
        ]
        lengths = list(map(len, lists))
        try:
            yield
        except Exception:
            vars(self).update(before)
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            raise

    def stage_groups(self) -> list[ParamGroup]:
        groups = []
        for values, rule, owner in zip(self.groups, self.rules, self.owners, strict=True):
            optimizer = self.optimizers[owner]
            started = any(optimizer.state.get(param) for param in values["params"])
            groups.append(
                ParamGroup(values, rule, type(optimizer).__name__, started, own_state_format(optimizer))
            )
        return groups

    def shared_parameters(self) -> dict[str, Tensor]:
        """All that are not `unshared`, frozen ones too."""
        own = self.sharing.own_parameters()
        return {name: param for name, param in named_parameters(self.module).items() if id(param) not in own}

    def spread(self, name: str, tensor: Tensor) -> Spread | None:
        by_torch, by_strategy = self.layout.spread(name, tensor), self.sharing.spread(name, tensor.ndim)
        if by_strategy and is_dtensor(tensor):
            raise StrategyError(
                f"{name} is under {by_strategy.cause.value}, but is a DTensor. Leave it a plain tensor, as "
                "FSDP does with its ignored_params."
            )
        return by_torch or by_strategy

    def replicated(self) -> dict[Spread | None, dict[str, Tensor]]:
        """This rank's elements of the shared parameters, by which other ranks have the same."""
        found: dict[Spread | None, dict[str, Tensor]] = {None: {}}
        for name, param in self.shared_parameters().items():
            found.setdefault(self.spread(name, param), {})[name] = local_tensor(param)
        return found

    def run_on_parts(self, optimizers: Container[int]) -> None:
        """These treat each element by itself, and so need no other rank's."""
        self.specs = [
            replace(spec, joint=False, piecewise=True)
            if spec.joint and spec.optimizer in optimizers
            else spec
            for spec in self.specs
        ]

    def members(self, optimizer: int) -> list[tuple[Tensor, ParamSpec]]:
        return [pair for pair in zip(self.params, self.specs, strict=True) if pair[1].optimizer == optimizer]

    def require_untouched_by_forward(self) -> None:
        shared = {id(param) for param, spec in zip(self.params, self.specs, strict=True) if not spec.local}
        for name, part in self.module.named_modules():
            table = isinstance(part, nn.Embedding | nn.EmbeddingBag)
            if table and part.max_norm is not None and id(part.weight) in shared:
                raise StrategyError(
                    f"{name or 'The model'} has max_norm, so each rank's forward would rewrite other rows, "
                    "and the replicas would drift apart. Remove it, and renormalise all rows after step()."
                )

    def require_same_groups(self) -> None:
        if [len(group["params"]) for group in self.groups] != self._sizes:
            raise DistoptError(
                "Parameters or groups were added to or removed from `param_groups` directly. "
                "Add them with add_param_group(); to stop training one, freeze it."
            )

    def require_split_as_before(self) -> None:
        """Splitting a module replaces its parameters, and the optimizer's would get no gradients."""
        if new := self._dtensors() - self._dtensors_at_wrap:
            raise DistoptError(
                f"{min(new)} has become a DTensor since wrap(). Call fully_shard() or parallelize_module() "
                "first, then build the optimizer, and then call wrap()."
            )

    def _dtensors(self) -> set[str]:
        return {name for name, param in named_parameters(self.module).items() if is_dtensor(param)}

    def require_same_parameters(self) -> None:
        """A model whose parameters were replaced gives the optimizer no gradients, and would never learn."""
        self.layout.reshard()
        self.require_split_as_before()
        present = {id(param) for param in self.module.parameters()}
        if not any(id(param) in present for param in self.params):
            raise DistoptError(
                "The model's parameters were replaced after wrap(), as load_state_dict(assign=True) does. "
                "Load without `assign`, or before building the optimizer."
            )

    def extend(self) -> None:
        """Take in the parameters that are new to the optimizer. Those that were there keep their place."""
        named = named_parameters(self.module)
        group_of = self._group_of_each({id(param) for param in named.values()})
        shared = {id(param) for param in self.shared_parameters().values()}
        tables, looked_up = model_facts.sparse_tables(self.module), model_facts.only_looked_up(self.module)
        known = {id(param): index for index, param in enumerate(self.params)}
        adapters, specs = list(self.adapters), list(self.specs)
        self.rules = [rule_for(self.optimizers[owner]) for owner in self.owners]
        self.cohort += 1
        for name, param in named.items():
            group, index = group_of.get(id(param)), known.get(id(param))
            if index is not None and (group is None or specs[index].optimizer is not None):
                continue
            if group is None and not (param.requires_grad and id(param) in shared):
                continue
            if not (param.is_floating_point() or param.is_complex()):
                continue
            model_facts.require_plain(name, param, index is None and self._is_taken(param), self.dry)
            rule = None if group is None else self.rules[group]
            adapter = self.layout.adapter(param, id(param) in shared) if index is None else adapters[index]
            spec = self._spec(name, adapter, group, rule, id(param) in tables)
            spec = replace(spec, table=id(param) in looked_up)
            if index is None:
                adapters.append(adapter)
                specs.append(spec)
            else:
                specs[index] = spec
        if not any(spec.optimizer is not None for spec in specs):
            raise StrategyError("The optimizer has no floating-point parameters. Give it the model's.")
        params = [adapter.param for adapter in adapters]
        devices = {str(param.device): spec.name for param, spec in zip(params, specs, strict=True)}
        if len(devices) > 1 and not self.dry:
            places = " and ".join(f"{name} on {device}" for device, name in devices.items())
            raise StrategyError(f"The model has {places}. Put all trainable parameters on one device.")
        model_facts.require_own_memory(
            self.module, {id(p) for p, s in zip(params, specs, strict=True) if s.group >= 0}
        )
        self.params, self.adapters = params, adapters
        self.specs = with_blocks(self.module, params, specs, self.cohort, self.notes)
        self._sizes = [len(group["params"]) for group in self.groups]

    def _group_of_each(self, in_model: set[int]) -> dict[int, int]:
        group_of: dict[int, int] = {}
        for index, group in enumerate(self.groups):
            if group.get("differentiable"):
                raise StrategyError(
                    "differentiable=True needs a graph through the update, and distopt updates in place, "
                    "across ranks. Use that optimizer without wrap()."
                )
            for position, param in enumerate(group["params"]):
                where = f"Parameter {position} of group {index}"
                if id(param) not in in_model:
                    raise StrategyError(
                        f"{where} does not belong to the model. Pass a module that holds all of the "
                        "optimizer's parameters, such as an nn.ModuleList, and build the optimizer after "
                        "replacing any."
                    )
                if id(param) in group_of:
                    raise StrategyError(
                        f"{where} is also in group {group_of[id(param)]}. "
                        "List each parameter once, in one optimizer."
                    )
                group_of[id(param)] = index
        return group_of

    def _spec(
        self, name: str, adapter: ParamAdapter, group: int | None, rule: Rule | None, table: bool
    ) -> ParamSpec:
        param = adapter.param
        facts: dict[str, Any] = {"sparse": table}
        if group is not None:
            values, optimizer = self.groups[group], self.optimizers[self.owners[group]]
            facts.update(optimizer=self.owners[group], group=group, states=None)
            facts["rows_only"] = table and (rule is not None or type(optimizer) is torch.optim.SparseAdam)
            spread = self.layout.spread(name, param)
            facts["joint"] = rule is None and spread is not None and spread.count > 1
            if rule is not None:
                rule.validate(values)
                facts["states"] = len(rule.state(values))
                if rule.row_wise:
                    require_rows(name, param)
                    facts["row_wise"] = True
                elif rule.granularity is Granularity.MATRIX:
                    facts |= self._of_matrices(name, param, rule.options(values), table)
                elif table and not self._updates_rows(name, rule, values):
                    facts.update(sparse=False, rows_only=False)
                if own_state_format(optimizer) and param.dtype.to_real() == torch.float64:
                    raise StrategyError(
                        f"{name} is float64, and `state` works in fp32. Leave that argument out."
                    )
                facts["state_format"] = own_state_format(optimizer)
                layerwise = self.layerwise or rule.trust(values) is not None
                facts["layerwise"] = layerwise and not facts["sparse"]
        return ParamSpec(
            name,
            tuple(adapter.like.shape),
            str(param.dtype.to_real()).removeprefix("torch."),
            adapter.shape.numel(),
            frozen=not param.requires_grad,
            local=not adapter.shared,
            cohort=self.cohort,
            spread=self.spread(name, param),
            padding=self.layout.padding(adapter),
            dtensor=self.layout.cuts(param) is not None,
            **facts,
        )

    def _of_matrices(self, name: str, param: Any, options: Any, table: bool) -> dict[str, Any]:
        if table or param.is_complex():
            kind = "has sparse gradients" if table else "is complex"
            raise StrategyError(f"{name} {kind}, which Muon does not take. Give it to another optimizer.")
        try:
            cost, dims = options.operations(param.shape), options.row_dims(param.ndim)
        except DistoptError as error:
            raise StrategyError(f"{name}: {error}") from None
        spread = self.layout.spread(name, param)
        parts = spread.count if spread else 1
        # A stack that is cut between its matrices needs no other rank.
        joint = parts > 1 and any(side >= dims - 1 for side, _ in self.layout.cuts(param) or ())
        facts = {"cost": max(1, cost if joint else cost // parts), "joint": joint, "row_dims": dims}
        return facts | {"states": 1, "row_states": int(options.row_beta is not None)}

    def _updates_rows(self, name: str, rule: Rule, group: dict[str, Any]) -> bool:
        options, trust = rule.options(group), rule.trust(group)
        problem = f"{name} has sparse gradients, which"
        if rule.name == "adam":
            raise StrategyError(
                f"{problem} Adam does not take. Give it to Adagrad, SGD or SparseAdam, "
                "and pass a list of optimizers."
            )
        if trust is not None and not group.get("exclude"):
            raise StrategyError(
                f"{problem} a trust ratio does not take. Put it in a group with exclude=True."
            )
        # A stage that gives trust ratios insists that a table is excluded, which takes its decay away.
        if trust is None and not self.layerwise and not is_zero(options.weight_decay):
            raise StrategyError(
                f"{problem} weight_decay would make dense. Put it in a group with weight_decay=0."
            )
        if is_zero(getattr(options, "momentum", 0.0)):
            return True
        self.notes.append(
            f"Momentum moves all rows of {name} at every step, so it travels as a dense tensor."
        )
        return False
