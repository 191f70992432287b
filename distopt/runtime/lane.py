"""Runs communication and updates in order, beside the model's own work."""

import contextlib
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distopt._compat.tensors import dense_parts
from distopt.runtime.phases import Handover, Stopwatch


class Ticket:
    """Like a `threading.Event`, at a fraction of the cost."""

    def __init__(self) -> None:
        self.done = False
        self.on_device: Any = None
        self._gate = threading.Lock()
        self._gate.acquire()

    def finish(self) -> None:
        self.done = True
        self._gate.release()

    def wait(self, seconds: float = -1) -> None:
        if not self.done and self._gate.acquire(timeout=seconds):
            self._gate.release()


class Lane:
    """A thread where the back end blocks the host, a stream where there is a device, or both.

    With a stream alone, tasks are issued by the caller, so that their order against the user's own
    collectives does not depend on timing. After a task fails, the rest are dropped and every wait raises.
    """

    def __init__(
        self, device: torch.device, threaded: bool, on_error: Callable[[BaseException], None]
    ) -> None:
        self.device, self.threaded, self.on_error = device, threaded, on_error
        self.stream: Any = None if device.type == "cpu" else torch.Stream(device)
        self.error: BaseException | None = None
        self._last: Ticket | None = None
        self._tasks: queue.SimpleQueue[tuple[Handover, Callable[[], None]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="distopt", daemon=True)
        self.waiting = Stopwatch(self._thread)
        if threaded:
            self._thread.start()

    def submit(self, task: Callable[[], None], *phases: str) -> Ticket:
        """Run `task` after the earlier ones, and after what the caller's stream has been given so far."""
        ready = None if self.stream is None else self._callers_stream().record_event()
        self._last = ticket = Ticket()
        if self.threaded:
            self._tasks.put((Handover(phases), partial(self._run, task, ready, ticket)))
        else:
            self._run(task, ready, ticket)
        return ticket

    def borrow(self, tensors: list[Any]) -> None:
        """Keep the allocator from reusing tensors of the caller's stream while a task still reads them."""
        for tensor in tensors if self.stream is not None else ():
            if isinstance(tensor, Tensor):
                for part in dense_parts(tensor):
                    part.record_stream(self.stream)

    def wait(self, ticket: Ticket | None) -> None:
        # Each wait inside a task has a timeout, so this one ends too.
        if ticket is not None and threading.current_thread() is not self._thread:
            if not ticket.done:
                with self.waiting():
                    ticket.wait()
            if ticket.on_device is not None:
                self._callers_stream().wait_event(ticket.on_device)
        if self.error is not None:
            raise self.error

    def join(self) -> None:
        self.wait(self._last)
        self._last = None

    def close(self) -> None:
        self._tasks.put(None)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()

    def _callers_stream(self) -> Any:
        return torch.accelerator.current_stream(self.device)

    def _serve(self) -> None:
        while (item := self._tasks.get()) is not None:
            with item[0]:
                item[1]()
            del item  # It holds gradients.

    def _run(self, task: Callable[[], None], ready: Any, ticket: Ticket) -> None:
        try:
            if self.error is None:
                with torch.no_grad(), self.stream or contextlib.nullcontext():
                    if self.stream is not None:
                        self.stream.wait_event(ready)
                    task()
                    if self.stream is not None:
                        ticket.on_device = self.stream.record_event()
        except BaseException as error:
            self.error = error
            self.on_error(error)
        finally:
            ticket.finish()
