"""Running code around the calls of some modules, for a while.

Unlike a hook, that changes neither what a module computes nor what a copy of it has.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from distopt._compat.autograd import before_compiling, was_compiled

_IN_PLACE = "_compiled_call_impl"
"""If a module has it, a call runs that in place of `_call_impl`. Copies and pickles leave it out."""
Around = Callable[..., Any]
"""Takes the call that it stands before, and that call's arguments."""


class _Call(partial[Any]):
    before: Any
    """What the module had there."""
    arounds: tuple[Around, ...]

    def __reduce__(self) -> Any:
        return type(None), ()  # For a module whose own `__getstate__` does not leave it out.


def _install(module: nn.Module, before: Any, arounds: tuple[Around, ...]) -> None:
    if not arounds:
        vars(module)[_IN_PLACE] = before
        return
    call = before or module._call_impl
    for around in arounds[:-1]:
        call = partial(around, call)
    own = vars(module)[_IN_PLACE] = _Call(arounds[-1], call)
    own.before, own.arounds = before, arounds


def intercept(module: nn.Module, around: Around) -> None:
    """The latest runs first."""
    own = vars(module).get(_IN_PLACE)
    _install(module, *((own.before, (*own.arounds, around)) if type(own) is _Call else (own, (around,))))


def release(module: nn.Module, around: Around) -> None:
    if type(own := vars(module).get(_IN_PLACE)) is _Call:  # Or the user has compiled it.
        _install(module, own.before, tuple(one for one in own.arounds if one != around))


def is_compiled(module: nn.Module) -> bool:
    """Whether it has had `module.compile()`, or is the result of `torch.compile(module)`."""
    own = vars(module).get(_IN_PLACE)
    return (own.before if type(own) is _Call else own) is not None or "dynamo_ctx" in vars(module)


def was_traced(module: nn.Module) -> bool:
    return any(map(was_compiled, module.parameters()))


class _Gates:
    def __init__(self, modules: Iterable[nn.Module], enter: Callable[[nn.Module], Any]) -> None:
        self._arounds = {module: partial(_enter, enter, module) for module in modules}
        for module, around in self._arounds.items():
            intercept(module, around)

    def open(self) -> None:
        while self._arounds:
            release(*self._arounds.popitem())


_hidden: "weakref.WeakSet[_Gates]" = weakref.WeakSet()


def _hide(*_: object) -> None:
    for gates in list(_hidden):
        gates.open()


@torch.compiler.disable
def _eagerly(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _enter(enter: Any, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return call(*args, **kwargs)
    after = _eagerly(enter, module)
    try:
        return call(*args, **kwargs)
    finally:
        if after is not None:
            _eagerly(after)


torch._dynamo.eval_frame.skip_code(_enter.__code__)  # Unless it is inside what is compiled, it runs as it is.


def before_calls(
    modules: Iterable[nn.Module], enter: Callable[[nn.Module], Callable[[], None] | None], hide: bool
) -> Callable[[], None]:
    """Call `enter` before each of these, and what it returns afterwards, until the result is called.

    It is not called from inside compiled code. With `hide`, it all ends when the compiler begins to trace.
    """
    gates = _Gates(modules, enter)
    if hide:
        before_compiling(_hide)
        _hidden.add(gates)
    return gates.open
