"""Process groups, DDP and the optimizer's base class."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.nn.parallel import DistributedDataParallel

from distopt._compat.names import require_members

# torch 2.13 renames both.
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
LAZY_GLOO = "TORCH_GLOO_LAZY_INIT"
"""If it is 1, Gloo connects two ranks when they first talk."""


@contextlib.contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    """torch reads Gloo's settings from the environment whenever it makes a group, and takes no options."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)


def _options(group: dist.ProcessGroup, device: torch.device) -> Any:
    backend: Any = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend).options  # TORCH_DISTRIBUTED_DEBUG wraps it.


def nccl_options(group: dist.ProcessGroup, device: torch.device) -> Any:
    """Those with which the user made a group, or None if its back end for that device has no such options."""
    with contextlib.suppress(RuntimeError, AttributeError):
        options = _options(group, device)
        return options if hasattr(options, "config") else None
    return None


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    """The longest of its back ends', or torch's default where none tells."""
    found = []
    for device in group._device_types:
        with contextlib.suppress(RuntimeError, AttributeError):
            found.append(_options(group, device)._timeout)
    return max(found, default=dist.constants.default_pg_timeout)


def new_named_group(
    ranks: list[int], backend: str, name: str, timeout: timedelta, like: Any = None, device: Any = None
) -> dist.ProcessGroup:
    """A group that only its members create. `like` are the `nccl_options` of another.

    `new_group` names such a group after the number of groups in the process. Members need not agree on that
    number, and it repeats once a group is destroyed; either way, they would hang.

    Without a `device`, the NCCL back end of torch 2.15 connects on the GPU that LOCAL_RANK or the rank names.
    """
    default: Any = c10d._get_default_group()
    # With a bound device, NCCL would split the default group, and wait for the ranks outside this one.
    bound, default.bound_device_id = default.bound_device_id, None
    create: Any = c10d._new_process_group_helper
    options = None
    if like is not None:  # torch writes a group's name and ranks into its options, so they cannot be shared.
        options = type(like)()
        options.is_high_priority_stream = like.is_high_priority_stream
        options.config = copy.deepcopy(like).config  # NCCL may free the strings in it.
        options._timeout = timeout
    try:
        index, store = ranks.index(dist.get_rank()), default_store()
        arguments = (len(ranks), index, ranks, dist.Backend(backend), store, name, options, timeout)
        group, _ = create(*arguments, device_id=device)
    finally:
        default.bound_device_id = bound
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def new_hidden_gloo(name: str, rank: int, size: int, timeout: timedelta, lazy: bool) -> Any:
    """A group for sends and receives, which outlasts `destroy_process_group`."""
    gloo: Any = dist.ProcessGroupGloo
    options, interface = gloo._Options(), os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]
    device = gloo.create_device(interface=interface, lazy_init=lazy) if interface else None
    options._devices, options._timeout = [device or gloo.create_default_device(lazy)], timeout
    options._threads = 0  # Those run collectives only.
    # A lazy group reads the store later, when another thread may be waiting in the default one.
    store = default_store().clone() if lazy else default_store()  # type: ignore[attr-defined]
    return gloo(dist.PrefixStore(name, store), rank, size, options)


def gloo_back_ends() -> list[Any]:
    """Of all groups that torch.distributed knows."""
    found = [group._get_backend(device) for group in c10d._world.pg_map for device in group._device_types]
    return [one for one in found if isinstance(one, dist.ProcessGroupGloo)]


def default_store() -> dist.Store:
    return c10d._get_default_store()


def abort_all_groups() -> None:
    c10d._abort_process_group()


def is_registered(group: dist.ProcessGroup) -> bool:
    return group in c10d._world.pg_map


IGNORE_LIST = "_ddp_params_and_buffers_to_ignore"


def ignore_list(module: torch.nn.Module) -> list[str]:
    """The names of the parameters and buffers that a DDP around this module would leave alone."""
    return list(getattr(module, IGNORE_LIST, ()))


def has_comm_hook(ddp: DistributedDataParallel) -> bool:
    """It is the first that `wrap` asks of a DDP."""
    require_members(ddp, "_comm_hooks _get_ddp_logging_data _has_rebuilt_buckets")
    require_members(ddp, "_delay_all_reduce_params _use_python_reducer")
    return bool(ddp._comm_hooks or ddp._get_ddp_logging_data().get("comm_hook"))


def bypasses_comm_hook(ddp: DistributedDataParallel) -> str | None:
    """The option, if any, with which DDP reduces some gradients without calling its hook."""
    if ddp._delay_all_reduce_params:
        return "delay_all_reduce_named_params"
    if ddp._use_python_reducer:
        return "the Python reducer"
    return "skip_all_reduce_unused_params" if getattr(ddp, "skip_all_reduce_unused_params", False) else None


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """Tell the schedulers of `optimizer` that a step came before theirs."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def replace_step(optimizer: torch.optim.Optimizer, step: Callable[..., Any]) -> None:
    """Swap the `step` of one optimizer, in a way that its schedulers accept."""
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
    optimizer.step = step  # type: ignore[method-assign]


def step_without_hooks(optimizer: torch.optim.Optimizer, /, **options: Any) -> None:
    """The class's own `step`, without the hooks that torch runs around it."""
    step: Any = type(optimizer).step
    (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer, **options)


def move_hooks(source: torch.optim.Optimizer, target: torch.optim.Optimizer) -> None:
    """Let the step and state-dict hooks of `source` run on `target`."""
    for name, hooks in vars(source).items():
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            getattr(target, name).update(hooks)
            hooks.clear()


def hooks_around(optimizer: torch.optim.Optimizer, method: str) -> tuple[list[Callable], list[Callable]]:
    """The hooks to run before and after `state_dict` or `load_state_dict`."""
    before, after = (getattr(optimizer, f"_optimizer_{method}_{when}_hooks") for when in ("pre", "post"))
    return list(before.values()), list(after.values())


def has_rebuilt_buckets(ddp: DistributedDataParallel) -> bool:
    return ddp._has_rebuilt_buckets
