"""Two ways into torch's dispatcher: for all operators on one tensor, and for all of one thread."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet  # type: ignore[attr-defined]
from torch.utils._python_dispatch import TorchDispatchMode

from distopt._compat.autograd import no_torch_function
from distopt._compat.tensors import tensors_in

# torch keeps this key free, and runs its handler before all others. Unlike the key of a tensor subclass, it
# comes and goes with an assignment to `.data`.
_TRAP = "TESTING_ONLY_GenericWrapper"
_TRAP_KEYS = DispatchKeySet(torch._C._dispatch_key_parse(_TRAP))  # type: ignore[arg-type]
_libraries: list[torch.library.Library] = []
listeners: list[Callable[[str, list[Tensor]], None]] = []
"""Before any operator runs on `trapped` tensors, each is given its name and those tensors."""


def past_traps() -> AbstractContextManager:
    return torch._C._ExcludeDispatchKeyGuard(_TRAP_KEYS)


@cache
def traps_work(device: torch.device) -> bool:
    """Install the handler for all operators, for good, and try it. torch may change what it rests on."""
    seen: list[str] = []

    def listen(name: str, _: object) -> None:
        seen.append(name)

    listeners.append(listen)
    try:
        _install()
        with torch.inference_mode(False):
            param = torch.nn.Parameter(torch.zeros(2, device=device))
            param.data = trapped(param.detach())
            torch.stack([param.neg(), param])
    except Exception:
        return False
    finally:
        listeners.remove(listen)
    return {"neg", "stack"} <= set(seen)


@cache
def _install() -> None:
    def handle(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        with past_traps():
            for listener in tuple(listeners):
                listener(operator._opname, list(filter(_has_trap, tensors_in((args, kwargs)))))
            return operator(*args, **kwargs)

    def handle_named(name: str, /, *args: Any, **kwargs: Any) -> Any:
        packet, _, overload = name.partition(".")
        return handle(getattr(getattr(torch.ops.aten, packet), overload or "default"), *args, **kwargs)

    _libraries.extend(torch.library.Library(space, "IMPL") for space in ("_", "aten"))
    _libraries[0].fallback(handle, _TRAP)
    # Under a dispatch mode, or beside a tensor subclass, torch finds only a handler for the very operator.
    for space, _, name in (full.partition("::") for full in torch._C._dispatch_get_all_op_names()):
        if space == "aten":
            passes = name == "_has_compatible_shallow_copy_type"
            _libraries[1].impl(
                name, torch.library.fallthrough_kernel if passes else partial(handle_named, name), _TRAP
            )


def _has_trap(tensor: Tensor) -> bool:
    return bool(torch._C._dispatch_keys(tensor).raw_repr() & _TRAP_KEYS.raw_repr())


class _Keys(Tensor):
    """Only a subclass can be made with further keys."""

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> bool:  # type: ignore[override]
        return True  # It is only asked whether it can be assigned to `.data`.


def trapped(like: Tensor) -> Tensor:
    """A tensor over the same memory, with the trap. Only where `traps_work`."""
    tensor, options = like.new_empty(0), {"dtype": like.dtype, "device": like.device}
    keyed = Tensor._make_wrapper_subclass(_Keys, (0,), _extra_dispatch_keys=_TRAP_KEYS, **options)  # type: ignore[arg-type]
    tensor.data = keyed
    with past_traps():
        return tensor.set_(like.untyped_storage(), like.storage_offset(), like.shape, like.stride())  # type: ignore[arg-type]


class _OfThisThread(TorchDispatchMode):
    """The base class also sets flags for the whole process, which torch.compile reads on other threads."""

    def __enter__(self) -> Any:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


class Watching(_OfThisThread):
    """Inside, `note` sees each operator with its arguments first, and may raise."""

    def __init__(self, note: Callable[[Any, Any, Any], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note(operator, args, kwargs or {})
        return operator(*args, **kwargs or {})


class Draws(_OfThisThread):
    """Inside, this thread's random operators take `generator(device, given)` for the one they were given.

    `check` sees each operator with its tensors first, and may raise.
    """

    def __init__(
        self,
        generator: Callable[[torch.device, torch.Generator | None], torch.Generator | None],
        check: Callable[[Any, list[Tensor]], None] | None = None,
    ) -> None:
        super().__init__()
        self._generator, self._check = generator, check

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if self._check is not None:
            self._check(operator, tensors_in((args, kwargs)))
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **kwargs)
        names = [argument.name for argument in operator._schema.arguments]
        if "generator" in names:
            kwargs |= dict(
                zip(names[names.index("generator") :], args[names.index("generator") :], strict=False)
            )
            args = args[: names.index("generator")]
            devices = [arg.device for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
            device = torch.device(kwargs.get("device") or (devices[0] if devices else "cpu"))
            kwargs["generator"] = self._generator(device, kwargs.get("generator"))
        elif operator.has_kernel_for_dispatch_key(DispatchKey.CompositeExplicitAutograd):
            with self:  # As for `randn_like`: it is made of operators that take a generator.
                return operator._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        return operator(*args, **kwargs)
