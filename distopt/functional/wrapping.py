"""Lets `wrap` take a functional optimizer, ours or torch's.

`as_optimizer` builds an ordinary `torch.optim.Optimizer` with the same parameters, options and state, and
changes nothing. Once `wrap` has accepted that one, `retire_functional` hands the original over to it.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, ClassVar, NoReturn, Protocol

import torch
from torch.optim import Optimizer

from distopt._compat import functional as compat
from distopt.errors import DistoptError, StrategyError
from distopt.functional import classes
from distopt.functional.known import RULES
from distopt.functional.rules import AdagradRule, AdamRule, Rule, SGDRule

_OURS = (
    classes._FunctionalAdam,
    classes._FunctionalAdamW,
    classes._FunctionalAdagrad,
    classes._FunctionalSGD,
)
_STEPS = ("step", "step_param")
_BETAS = ("beta1", "beta2")
# The keys of `defaults` that some functional optimizer reads.
_NUMBERS = (
    *("lr", "beta1", "beta2", "eps", "weight_decay", "momentum", "dampening", "alpha", "rho"),
    *("lr_decay", "initial_accumulator_value", "warmup_lr_multiplier", "warmup_num_iters"),
)


class Functional(Protocol):
    """For annotations: the functional optimizers have no common base class."""

    param_group: dict[str, list[torch.Tensor]]

    def step(self, gradients: list[torch.Tensor | None]) -> None: ...


class _Equivalent(Optimizer):
    """Holds a functional optimizer's group and state for `wrap`, which does the stepping."""

    rule: ClassVar[Rule]
    implied: ClassVar[dict[str, Any]] = {}
    """Options that torch's functional class lacks. Any saved group then sets all that its rule reads."""

    def __init__(self, params: list[torch.Tensor], **options: Any) -> None:
        super().__init__(params, {**self.implied, **options})

    def __init_subclass__(cls) -> None:
        RULES[cls] = cls.rule


class _UncheckedSGDRule(SGDRule):
    def validate(self, group: Any) -> None:
        """torch's functional SGD takes Nesterov with dampening, and without momentum."""
        super().validate({**group, "nesterov": False})


# These have the functional classes' names, which plans and messages show.
class _FunctionalAdam(_Equivalent):
    rule = AdamRule()
    implied: ClassVar = {"decoupled_weight_decay": False}


class _FunctionalAdamW(_Equivalent):
    rule = AdamRule(decoupled=True)
    implied: ClassVar = {"decoupled_weight_decay": True}


class _FunctionalAdagrad(_Equivalent):
    rule = AdagradRule()
    implied: ClassVar = {"warmup_lr_multiplier": 1.0, "warmup_num_iters": 0.0}


class _FunctionalSGD(_Equivalent):
    rule = _UncheckedSGDRule()


_EQUIVALENTS: dict[str, Callable[..., Optimizer]] = {
    **{cls.__name__: cls for cls in _Equivalent.__subclasses__()},
    # There are no kernels for these. torch's two forms of each call one function, on the same state.
    "_FunctionalAdadelta": torch.optim.Adadelta,
    "_FunctionalAdamax": torch.optim.Adamax,
    "_FunctionalRMSprop": torch.optim.RMSprop,
    "_FunctionalRprop": torch.optim.Rprop,
}


class _LiveDefaults(MutableMapping[str, Any]):
    """A `defaults` that reads and writes a parameter group, where `beta1` and `beta2` are `betas`.

    Keys that are no options are only stored, as in the dict that it replaces.
    """

    def __init__(self, group: dict[str, Any], options: Iterable[str], others: dict[str, Any]) -> None:
        self._group, self._options, self._others = group, list(options), others

    def _is_beta(self, key: str) -> bool:
        return key in _BETAS and "betas" in self._group

    def __getitem__(self, key: str) -> Any:
        if self._is_beta(key):
            return self._group["betas"][_BETAS.index(key)]
        return self._group[key] if key in self._options else self._others[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if self._is_beta(key):
            self._group["betas"] = tuple(value if name == key else self[name] for name in _BETAS)
        elif key in self._options:
            self._group[key] = value
        else:
            self._others[key] = value

    def __delitem__(self, key: str) -> None:
        if key in self._options or self._is_beta(key):
            raise DistoptError(f"The optimizer needs its {key}. Assign a value, and do not remove it.")
        del self._others[key]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._options, *self._others])

    def __len__(self) -> int:
        return len(self._options) + len(self._others)

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> dict[str, Any]:
        return dict(self)


class _MovedState(Mapping[Any, Any]):
    """Raises when it is read. That also stops a scripted function, which has its own copy of `step`."""

    def __init__(self, refuse: Callable[..., NoReturn]) -> None:
        self._refuse = refuse

    def __getitem__(self, key: Any) -> NoReturn:
        self._refuse()

    def __iter__(self) -> NoReturn:
        self._refuse()

    def __len__(self) -> int:
        return 0


class _Source:
    """A functional optimizer, and how to read it."""

    def __init__(self, functional: Any, cls: type) -> None:
        self.functional, self.cls = functional, cls
        self.name = type(functional).__name__
        self.defaults = functional.defaults
        unused = () if cls in _OURS else compat.UNUSED_DEFAULTS
        self.numbers = [key for key in _NUMBERS if key in self.defaults and key not in unused]

    def flags(self) -> dict[str, Any]:
        if self.cls not in _OURS:
            return compat.flags(self.cls, self.functional)
        return {key: value for key, value in self.functional.flags.items() if key not in ("foreach", "fused")}

    def options(self) -> dict[str, Any]:
        """Under the names of torch.optim."""
        options = {key: self.defaults[key] for key in self.numbers}
        if "beta1" in options:
            options["betas"] = tuple(options.pop(key) for key in _BETAS)
        return options | self.flags()

    def retire(self, optimizer: Optimizer, refuse: Callable[..., NoReturn]) -> None:
        (group,) = optimizer.param_groups
        others = {key: value for key, value in self.defaults.items() if key not in self.numbers}
        self.functional.defaults = _LiveDefaults(group, self.numbers, others)
        self._seen = self._out_of_reach()
        self.functional.state.clear()
        self.functional.state = _MovedState(refuse)
        for name in _STEPS:
            if hasattr(self.functional, name):
                setattr(self.functional, name, refuse)

    def _out_of_reach(self) -> dict[str, Any]:
        """All that the functional optimizer would read at a step, and that the group does not follow."""
        return {
            "`defaults`": type(self.functional.defaults),
            "list of parameters": len(self.functional.param_group["params"]),
            **{f"`{key}`": value for key, value in self.flags().items()},
            **{
                f"`{key}` in the `defaults` from before wrap()": self.defaults.get(key)
                for key in self.numbers
            },
        }

    def require_unchanged(self) -> None:
        for what, value in self._out_of_reach().items():
            before = self._seen.get(what)
            if value is not before and (torch.is_tensor(value) or torch.is_tensor(before) or value != before):
                raise DistoptError(
                    f"The {what} of this {self.name} was replaced or changed, which does not reach what "
                    'wrap() returned. Write functional.defaults["lr"] = ..., or set the option in '
                    "optimizer.param_groups. For more parameters, call optimizer.add_param_group()."
                )


_sources: MutableMapping[Optimizer, _Source] = weakref.WeakKeyDictionary()


def functional_class(cls: type) -> type | None:
    """The functional optimizer that `cls` is, or derives from."""
    return next((base for base in cls.__mro__ if base in _OURS or compat.is_torchs(base)), None)


def as_optimizer(given: Any) -> Any:
    """The ordinary optimizer that computes what a functional one would. Anything else comes back as it is."""
    if isinstance(given, Optimizer):
        return given
    if (scripted := compat.scripted_class_name(given)) in _EQUIVALENTS:
        raise StrategyError(
            f"This {scripted} lives inside TorchScript, where wrap() cannot take over its state. "
            "Pass the Python instance, without torch.jit.script()."
        )
    cls = functional_class(type(given))
    if cls is None:
        return given
    source = _Source(given, cls)
    params = list(given.param_group["params"])
    _check(source, params)
    try:
        optimizer = _EQUIVALENTS[cls.__name__](params, **source.options())
    except (TypeError, ValueError) as error:
        raise StrategyError(
            f"This {source.name} cannot be wrapped: {error}. Correct its arguments."
        ) from None
    optimizer.state.update((param, dict(entry)) for param, entry in given.state.items())
    # What wrap() returns shows these too, and often takes over the functional optimizer's variable.
    live: Any = _LiveDefaults(optimizer.param_groups[0], optimizer.defaults, {})
    optimizer.defaults = live
    optimizer.register_step_pre_hook(lambda *_: source.require_unchanged())
    _sources[optimizer] = source
    return optimizer


def _check(source: _Source, params: list[torch.Tensor]) -> None:
    functional, cls, name = source.functional, source.cls, source.name
    if isinstance(source.defaults, _LiveDefaults):
        raise StrategyError(
            f"This {name} is wrapped already. Use what that wrap() returned, or build a new one."
        )
    for method in _STEPS:
        if method in vars(functional) or getattr(type(functional), method, None) is not getattr(
            cls, method, None
        ):
            raise StrategyError(
                f"{name} has a {method}() of its own, which wrap() would not call. Pass a plain "
                f"{cls.__name__}, or write it as a subclass of torch.optim.Optimizer."
            )
    listed = set(map(id, params))
    if not params or any(id(param) not in listed for param in functional.state):
        problem = "has stepped tensors that are not in its list" if params else "has no parameters"
        raise StrategyError(
            f"This {name} {problem}, and wrap() updates only the listed ones. Build it with all that it "
            "is to update, as in list(model.parameters())."
        )


def retire_functional(optimizer: Optimizer, refuse: Callable[..., NoReturn]) -> None:
    """If `optimizer` stands for a functional one, make that follow its group, and `refuse` to step."""
    if (source := _sources.get(optimizer)) is not None:
        source.retire(optimizer, refuse)


def find_equivalent(given: Any, optimizers: Iterable[Optimizer]) -> Any:
    """Which of `optimizers` stands for `given`, if that is a functional optimizer. Otherwise `given`."""
    return next((one for one in optimizers if one in _sources and _sources[one].functional is given), given)
