"""One step of one parameter group: create missing state, sort the tensors into batches, run a kernel."""

from collections import defaultdict
from collections.abc import MutableMapping
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from distopt._compat import ops
from distopt.functional.rules import Group, Rule
from distopt.functional.sparse import gather, touched
from distopt.kernels import available, select
from distopt.kernels.checks import check, expect_like
from distopt.kernels.interface import ArgumentError, Batch, Kernel, Scalar, Scaling, is_zero, state_names
from distopt.kernels.operands import scalar
from distopt.kernels.reference import ReferenceKernel
from distopt.kernels.scalars import check_form, snapshot

Entry = dict[str, Any]
States = MutableMapping[Tensor, Entry]

_TRACEABLE = ReferenceKernel()
_kind = attrgetter("dtype", "device", "layout")


def check_implementation(group: Group, kernel: str) -> None:
    """Refuse requests for an implementation that contradict each other."""
    if group.get("fused") and group.get("foreach"):
        raise ArgumentError("`fused` and `foreach` cannot be `True` together. Drop one of them.")
    if group.get("differentiable") and (group.get("fused") or kernel not in ("auto", "reference")):
        other = "`fused`" if group.get("fused") else f"The {kernel} kernel"
        raise ArgumentError(f"{other} does not support `differentiable`. Drop one of them.")


class StateForm:
    """What a parameter's state tensors are like. These are as in torch.optim."""

    def fits(self, value: Any, param: Tensor) -> bool:
        return isinstance(value, Tensor) and _kind(value) == _kind(param)

    def new(self, name: str, param: Tensor, fill: float) -> Tensor:
        return torch.full_like(
            param, complex(fill, fill) if param.is_complex() else fill, requires_grad=False
        )

    def adopted(self, name: str, param: Tensor, given: Any, step: Tensor) -> Any:
        """From a value that does not fit. If it stays unfit, the kernel says why."""
        if name == "sum" and isinstance(given, Tensor) and step == 0:
            # Adagrad's sums exist from the start, and the model may have been moved or cast since.
            return given.to(param.device, param.dtype)
        return given.to(param.device) if isinstance(given, Tensor) and param.dim() == 0 else given


_PLAIN = StateForm()


@ops.never_compiled
def complete_state(
    rule: Rule, group: Group, params: list[Tensor], states: States, form: StateForm = _PLAIN
) -> None:
    """Give each parameter what its state lacks. Some callers, such as ZeRO, write foreign state directly."""
    initial = rule.state(group)
    for param in params:
        entry = states.setdefault(param, {})
        step, unfit = entry.get("step"), [name for name in initial if not form.fits(entry.get(name), param)]
        counts = isinstance(step, Tensor) and _kind(step) == (torch.float32, param.device, torch.strided)
        if counts and entry["step"].dim() == 0 and not unfit:
            continue
        imported = rule.import_state(entry)
        entry.clear()
        entry.update(imported, step=imported["step"].to(param.device))
        for name in unfit:
            if name in entry:
                entry[name] = form.adopted(name, param, entry[name], imported["step"])
                continue
            entry[name] = form.new(name, param, initial[name])
            if name == "momentum_buffer":
                entry["step"].zero_()  # The first gradient enters undamped, whenever it comes.


class Update:
    """Reads and validates the group's options when it is made."""

    form = _PLAIN

    def __init__(self, rule: Rule, group: Group, kernel: str = "auto") -> None:
        self.rule, self.group, self.kernel = rule, group, kernel
        self.differentiable = bool(group.get("differentiable"))
        with torch.set_grad_enabled(self.differentiable):
            self.options, self.trust = rule.options(group), rule.trust(group)
        self.names = state_names(self.options)

    def apply(
        self,
        params: list[Tensor],
        grads: list[Any],
        states: States,
        grad_scale: Scalar | None = None,
        found_inf: Scalar | None = None,
    ) -> None:
        """Step the parameters whose gradient is not None. If a tensor is unfit, none is stepped."""
        if type(None) in list(map(type, grads)):
            params = [param for param, grad in zip(params, grads, strict=True) if grad is not None]
            grads = [grad for grad in grads if grad is not None]
        if not params:
            return
        if found_inf is not None:
            check_form("found_inf", found_inf)
        scalars = [None if grad_scale is None else snapshot("grad_scale", grad_scale), found_inf]
        with torch.set_grad_enabled(self.differentiable):
            self._step(params, grads, states, scalars)

    def complete(self, params: list[Tensor], states: States) -> None:
        """Give each parameter what its state lacks."""
        # The options as they were read: a momentum tensor that holds 0 starts no buffer.
        complete_state(self.rule, {**self.group, **vars(self.options)}, params, states, self.form)

    def _step(self, params: list[Tensor], grads: list[Tensor], states: States, scalars: list[Any]) -> None:
        # Looking at each entry first would cost more than updating a small tensor does.
        try:
            return self._apply(params, grads, states, scalars)
        except (KeyError, ArgumentError):
            pass
        self.complete(params, states)
        self._apply(params, grads, states, scalars)

    def _apply(self, params: list[Tensor], grads: list[Tensor], states: States, scalars: list[Any]) -> None:
        entries = _entries(states, params)
        whole = Batch(
            params,
            grads,
            {name: [entry[name] for entry in entries] for name in self.names},
            [entry["step"] for entry in entries],
        )
        if _seem_alike(grads):
            try:  # The compiler of torch 2.9 cannot trace contextlib.suppress.
                return self._kernel(whole).step(
                    self.options, self.trust, whole, scaling_on(scalars, params[0].device)
                )
            except ArgumentError:
                pass  # Sorting will either get round it, or name the culprit.
        batches, scatters = self._sort(whole)
        for batch in batches:
            check(self.options, batch, Scaling())
        for batch, kernel in [(batch, self._kernel(batch)) for batch in batches]:
            kernel.step(self.options, self.trust, batch, scaling_on(scalars, batch.params[0].device))
        for table, index, rows in scatters:
            table.index_put_(index, rows)

    def _sort(self, whole: Batch) -> tuple[list[Batch], list[tuple[Tensor, Any, Tensor]]]:
        """Real, dense batches of one dtype and device each, and the rows to put back into sparse tables."""
        rows: dict[Any, list[list[Tensor]]] = defaultdict(list)
        scatters = []
        columns = (whole.steps, whole.grads, whole.params, *whole.state.values())
        for number, (step, grad, *stored) in enumerate(zip(*columns, strict=True)):
            expect_like(f"grads[{number}]", grad, stored[0], dense=False)
            for name, tensor in zip(self.names, stored[1:], strict=True):
                expect_like(f"{name}[{number}]", tensor, stored[0])
            if grad.layout != torch.strided:
                self._check_sparse()
                if "momentum_buffer" in self.names:
                    grad = grad.to_dense()  # Momentum moves rows that this gradient does not touch.
                else:
                    index, grad = touched(grad, bool(self.group.get("coalesce_grad", True)))
                    tables, stored = stored, [gather(table, index) for table in stored]
                    scatters += [(table, tuple(index), x) for table, x in zip(tables, stored, strict=True)]
            row = [grad, *stored]
            if grad.is_complex():
                row = [torch.view_as_real(tensor) for tensor in (grad.resolve_conj(), *stored)]
            rows[row[0].dtype, row[0].device].append([step, *row])
        batches = []
        for alike in rows.values():
            steps, grads, params, *state = map(list, zip(*alike, strict=True))
            batches.append(Batch(params, grads, dict(zip(self.names, state, strict=True)), steps))
        return batches, scatters

    def _check_sparse(self) -> None:
        if self.rule.name == "adam":
            raise ArgumentError(
                "Only Adagrad and SGD support sparse gradients. Use one of them, or build the embedding with "
                "sparse=False."
            )
        if self.trust is not None and not self.group.get("exclude"):
            raise ArgumentError(
                "A trust ratio takes no sparse gradients. Put the embedding in a group with exclude=True."
            )
        if self.trust is None and not is_zero(self.options.weight_decay):
            raise ArgumentError(
                "The weight_decay option is not compatible with sparse gradients. Put the embedding in a "
                "group with weight_decay=0."
            )

    def _kernel(self, batch: Batch) -> Kernel:
        if self.differentiable or torch.compiler.is_compiling():
            return _TRACEABLE
        name, device, dtype = self.kernel, batch.params[0].device, batch.params[0].dtype
        if name == "auto" and self.group.get("foreach"):
            name = "foreach"
        elif name == "auto" and self.group.get("fused"):
            name = "native" if "native" in available(device, dtype) else "fused"
        return select(name, device, dtype)


def in_memory_order(param: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """A flat view of a parameter's reals, and its gradient in the same order."""
    like = torch.empty_like(param, device="meta") if not param.is_contiguous() else param
    if type(param.data) is not Tensor or like.stride() != param.stride():
        raise ArgumentError(
            f"A parameter ({type(param).__name__}, strides {param.stride()}) does not fill one range of this "
            "process's memory, which compact or row-wise state needs. Clone it, or use plain state."
        )
    if grad.stride() != param.stride() or grad.is_conj() or grad.is_neg():
        grad = torch.empty_like(param).copy_(grad)
    first, second = (torch.view_as_real(x) if x.is_complex() else x for x in (param.detach(), grad))
    return first.as_strided([first.numel()], [1]), second.as_strided([first.numel()], [1])


def _entries(states: States, params: list[Tensor]) -> list[Entry]:
    # Hashing a tensor runs Python code. A group that holds all the state, in order, can do without.
    if not torch.compiler.is_compiling() and len(states) == len(params) and all(map(is_, states, params)):
        return list(states.values())
    return [states[param] for param in params]


def _seem_alike(grads: list[Tensor]) -> bool:
    """Whether to try one batch. The kernel checks every tensor anyway, so of a long list a sample will do."""
    sample = grads if torch.compiler.is_compiling() else grads[:: 1 + len(grads) // 128]
    first = sample[0]
    if not all(isinstance(grad, Tensor) for grad in sample) or first.is_complex():
        return False
    kind = (first.dtype, first.device, torch.strided)
    return all((grad.dtype, grad.device, grad.layout) == kind for grad in sample)


def scaling_on(scalars: list[Scalar | None], device: torch.device) -> Scaling:
    grad_scale, found_inf = (None if x is None else scalar(x, device).float() for x in scalars)
    return Scaling(grad_scale, found_inf)
