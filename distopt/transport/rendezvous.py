"""Names that no earlier attempt of a job has used.

torchrun keeps its store over a restart, with the addresses of ranks that are dead by now.
"""

import atexit
import os
import sys
import time
import uuid
from datetime import timedelta

import torch
import torch.distributed as dist

from distopt._compat.distributed import abort_all_groups, environment
from distopt.transport.interface import gloo_settings


def may_be_restarted() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def fresh_name(store: dist.Store, topic: str, rank: int, size: int, timeout_s: float) -> str:
    """The first rank's random token. It answers each other rank's own token, so no old key can be taken."""
    store, timeout = dist.PrefixStore(topic, store), timedelta(seconds=timeout_s)
    token = uuid.uuid4().hex
    if rank != 0:
        store.set(f"token/{rank}", token)
        store.wait([f"answer/{token}"], timeout)
        name = store.get(f"answer/{token}").decode()
        store.add(f"joined/{name}", 1)
        return name
    keys, deadline = [f"token/{other}" for other in range(1, size)], time.monotonic() + timeout_s
    answered: set[bytes] = set()
    while store.add(f"joined/{token}", 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("Timed out waiting for the other ranks.")
        store.wait(keys, timeout)
        for theirs in set(store.multi_get(keys)) - answered:
            store.set(f"answer/{theirs.decode()}", token)
            answered.add(theirs)
        time.sleep(0.005)
    return token


def bound(device: torch.device | None) -> torch.device | None:
    """As the `device_id` of a group, which only an accelerator can be."""
    return None if device is None or device.type == "cpu" else device


def start_default_group(backend: str, device: torch.device | None = None) -> None:
    store, rank, size = next(dist.rendezvous("env://"))
    if may_be_restarted():
        store = dist.PrefixStore(
            fresh_name(store, "distopt", rank, size, store.timeout.total_seconds()), store
        )
    with environment(gloo_settings(store, "distopt", rank == size - 1, store.timeout)):
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, device_id=bound(device))


def end_default_group_at_exit(device: torch.device) -> None:
    """NCCL's destroy would wait for the host's other ranks, and this one may be the only one to leave."""

    @atexit.register
    def end() -> None:
        if dist.is_initialized() and device.type == "cpu":
            dist.destroy_process_group()
        elif dist.is_initialized():
            if not hasattr(sys, "last_value"):  # After an uncaught exception, a collective may never end.
                torch.accelerator.synchronize(device)
            abort_all_groups()
