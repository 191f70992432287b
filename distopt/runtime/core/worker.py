"""Runs communication and updates in order, beside the model's own work."""

import contextlib
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from distopt.errors import DistoptError
from distopt.runtime.core.profiling import Handover, Stopwatch

_PATIENCE_S = 3.0


def has_thread(device: torch.device, backend: str) -> bool:
    return device.type == "cpu" or backend == "gloo"


@contextlib.contextmanager
def on_default_stream(device: torch.device) -> Iterator[None]:
    """In order with the current stream, for code that launches there whatever the current stream is."""
    if not hasattr(module := torch.get_device_module(device), "default_stream"):
        yield
        return
    own = module.default_stream(device)
    # The events of `torch.cuda` and those of `torch.Stream` do not mix.
    default = torch.Stream(own.stream_id, own.device_index, own.device_type)
    current = torch.accelerator.current_stream(device)
    default.wait_event(current.record_event())
    with default:
        yield
    current.wait_event(default.record_event())


class Task:
    """A call that the worker will make. It is a future without a result, for which one lock is enough."""

    __slots__ = ("_gate", "awaited_by", "done", "on_device", "read")

    def __init__(self) -> None:
        self.done = False
        self.on_device: Any = None
        """The event that follows its work on the worker's stream."""
        self.read: Any = None
        """An earlier event, after which it reads none of the model's tensors."""
        self.awaited_by = 0
        """How many of the model's streams have waited for it."""
        self._gate = threading.Lock()
        self._gate.acquire()

    def finish(self) -> None:
        self.done = True
        self._gate.release()

    def wait(self, seconds: float = -1) -> None:
        if not self.done and self._gate.acquire(timeout=seconds):
            self._gate.release()

    def is_over(self) -> bool:
        """On the device too. This does not wait."""
        return self.done and (self.on_device is None or self.on_device.query())


class Mark(NamedTuple):
    """A point in the work of the worker and of some streams, for which any thread can wait."""

    task: Task | None = None
    events: Sequence[Any] = ()

    def wait(self, seconds: float) -> None:
        """On the host."""
        if self.task is not None:
            self.task.wait(seconds)
            if not self.task.done:
                raise DistoptError("its update has not ended within `timeout_s`.")
        for event in filter(None, [self.task.on_device if self.task else None, *self.events]):
            event.synchronize()


class CommWorker:
    """A thread where the back end blocks the host, a stream where there is a device, or both.

    With a stream alone, tasks are issued by the caller, so that their order against the user's own
    collectives does not depend on timing. After a task fails, the rest are dropped and every wait raises.

    The model may use several streams. A task follows all that the worker has seen, and all wait for it.
    """

    def __init__(
        self, device: torch.device, threaded: bool, on_error: Callable[[BaseException], None]
    ) -> None:
        self.device, self.threaded, self.on_error = device, threaded, on_error
        # The model's stream may come to wait for this one, which therefore has the higher priority.
        self.stream: Any = None if device.type == "cpu" else torch.Stream(device, priority=-1)
        self.error: BaseException | None = None
        self._last: Task | None = None
        self._running = Task()
        self._held: dict[Task, list[Any]] = {}
        """The tensors that each task reads."""
        self._models_streams: list[Any] = []
        self._queue: queue.SimpleQueue[tuple[Handover | None, Callable[[], None], list[Any], Task] | None]
        self._queue = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="distopt", daemon=True)
        self.waiting = Stopwatch(self._thread)
        if threaded:
            self._thread.start()

    def submit(self, work: Callable[[], None], phases: Sequence[str] = (), reads: Sequence[Any] = ()) -> Task:
        """Run `work` after the earlier tasks, and after what the model's streams have been given so far.

        `reads` are the model's tensors that it reads. On a device, they stay alive until `let_go` or `join`.
        """
        self._last = task = Task()
        ready = [stream.record_event() for stream in self.note_stream()]
        if reads and self.stream is not None:
            self._held[task] = list(reads)
        if self.threaded:
            self._queue.put((Handover.of(phases), work, ready, task))
        else:
            with torch.no_grad():
                self._run(work, ready, task)
        return task

    def note_stream(self) -> list[Any]:
        """Take the caller's stream for one of the model's. Returns all of those."""
        if self.stream is not None:
            current = torch.accelerator.current_stream(self.device)
            if current not in self._models_streams and current != self.stream:
                self._models_streams.append(current)
        return self._models_streams

    def mark(self) -> Mark:
        """After all that the worker and the model's streams have been given."""
        return Mark(self._last, [stream.record_event() for stream in self.note_stream()])

    def mark_here(self) -> Mark:
        """After all that the current stream has been given."""
        if self.stream is None:
            return Mark()
        return Mark(None, [torch.accelerator.current_stream(self.device).record_event()])

    def note_read(self) -> None:
        """Inside a task: it has launched all that needs its `reads`."""
        if self.stream is not None and self._running.read is None:
            self._running.read = self.stream.record_event()

    def let_go(self, task: Task) -> None:
        """Drop what a finished task reads. The model waits until that is read, and may then reuse the memory.

        `record_stream` would not do. It keeps memory out of use for as long as the device lags behind the
        host, and has no effect on the outputs of a CUDA graph.
        """
        if task in self._held and task.on_device is not None:
            for stream in self._models_streams[task.awaited_by :]:
                stream.wait_event(task.read or task.on_device)
        self._held.pop(task, None)

    def is_this_thread(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def wait(self, task: Task | None, on_host: bool = False) -> None:
        """On a device it is the model's streams that wait, unless the host is to do so too."""
        # Each wait inside a task has a timeout, so this one ends too.
        if task is not None and not self.is_this_thread():
            if not task.done:
                with self.waiting():
                    task.wait()
            if task.on_device is not None:
                for stream in self.note_stream()[task.awaited_by :]:
                    stream.wait_event(task.on_device)
                task.awaited_by = len(self._models_streams)
                if on_host and self.error is None:
                    task.on_device.synchronize()
        if self.error is not None:
            raise self.error

    def join(self) -> None:
        self.wait(self._last)
        self._last = None
        self._let_all_go()

    def _let_all_go(self) -> None:
        while self._held:
            self.let_go(next(iter(self._held)))

    def drain(self) -> None:
        """Let the host wait until the device has run all our work. After an exception, it soon gives up."""
        if self.stream is None:
            return
        for stream in self.note_stream():  # `step()` launches collectives from these too.
            self.stream.wait_event(stream.record_event())
        if sys.exc_info()[0] is None and not hasattr(sys, "last_value"):
            self.stream.synchronize()
            return
        # The other ranks may never launch their part of a collective.
        done, deadline = self.stream.record_event(), time.monotonic() + _PATIENCE_S
        while not done.query() and time.monotonic() < deadline:
            time.sleep(0.01)

    def close(self) -> None:
        self._queue.put(None)
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join()
        self._let_all_go()

    @torch.no_grad()
    def _serve(self) -> None:
        if self.stream is not None:  # A thread begins on the first GPU, and would make a context there.
            torch.accelerator.set_device_index(self.device)
        while (item := self._queue.get()) is not None:
            if item[0] is None:
                self._run(*item[1:])
            else:
                with item[0]:
                    self._run(*item[1:])
            del item  # It holds gradients.

    def _run(self, work: Callable[[], None], ready: list[Any], task: Task) -> None:
        try:
            if self.error is not None:
                return
            if self.stream is None:
                work()
                return
            self._running = task
            with self.stream:
                for event in ready:
                    self.stream.wait_event(event)
                try:
                    work()
                finally:
                    task.on_device = self.stream.record_event()
        except BaseException as error:
            self.error = error
            self.on_error(error)
        finally:
            task.finish()
