"""Run a function on several ranks of this machine, through torchrun's Python entry point."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher import LaunchConfig, elastic_launch

from distopt.errors import CommunicationError, DistoptError

Result = TypeVar("Result")

_LOOPBACK_INTERFACES = {"linux": "lo", "darwin": "lo0"}
_KILLED = 9  # SIGKILL, which Windows does not name.


def run_on_ranks(nproc: int, function: Callable[..., Result], *args: Any) -> list[Result]:
    """Each rank's result, from fresh processes of one thread each that have joined the default group.

    A rank's `DistoptError` is raised here.
    """
    # The ranks meet through files, because torch's TCP store listens on every network interface.
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=nproc,
            run_id="distopt",
            rdzv_backend="c10d",
            rdzv_endpoint=os.path.join(folder, "rendezvous"),
            rdzv_configs={"store_type": "file"},
            local_addr="127.0.0.1",
            max_restarts=0,
            logs_specs=DefaultLogsSpecs(log_dir=folder),
        )
        try:
            by_rank = elastic_launch(config, _run_rank)(os.path.join(folder, "store"), function, *args)
        except SignalException as error:
            raise SystemExit(128 + error.sigval) from None
        except ChildFailedError as error:
            killed = [rank for rank, failure in error.failures.items() if failure.exitcode == -_KILLED]
            if not killed:
                raise
            raise DistoptError(
                f"Rank {killed[0]} was killed, as the system does when memory runs out. "
                "Start fewer ranks, or give each less to hold."
            ) from None
    results = [by_rank[rank] for rank in range(nproc)]
    if (cause := root_cause(results)) is not None:
        raise cause
    return results


def root_cause(outcomes: Iterable[object]) -> DistoptError | None:
    """The error to show among what the ranks came to: when one fails, the others only see it go silent."""
    errors = (outcome for outcome in outcomes if isinstance(outcome, DistoptError))
    return min(errors, key=lambda error: isinstance(error, CommunicationError), default=None)


def _run_rank(store: str, function: Callable[..., Result], *args: Any) -> Result | DistoptError:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends a rank without a traceback.
    if sys.platform in _LOOPBACK_INTERFACES:
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ[variable] = _LOOPBACK_INTERFACES[sys.platform]
    torch.set_num_threads(1)
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    dist.init_process_group(
        backend, store=dist.FileStore(store, world_size), rank=rank, world_size=world_size
    )
    try:
        result = function(*args)
    except DistoptError as error:
        return error
    dist.destroy_process_group()
    return result
