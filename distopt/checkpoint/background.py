"""Saves that go on while training does, on a thread and a process group of their own."""

import atexit
import contextlib
import ctypes
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from distopt._compat.threads import before_executors_end
from distopt.checkpoint.ranks import Ranks
from distopt.errors import CheckpointError
from distopt.optimizer import DistributedOptimizer, engine_of
from distopt.runtime import Engine
from distopt.transport import Control, Group

_THREAD = "distopt-save"


def _exit_with_failure() -> None:
    """Python's exit handlers cannot set the status. One of C's can, and runs after them."""
    if os.name != "posix":
        sys.stdout.flush()
        os._exit(1)
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)


class PendingSave:
    """What `distopt.save(..., blocking=False)` returns. Neither method is collective."""

    def __init__(self, path: Path, write: Callable[[], None]) -> None:
        self.path = path
        """Where the checkpoint will be."""
        self._failure: tuple[str, BaseException | None] | None = None
        self._reported = False
        atexit.register(self._at_exit)
        # Not a daemon, so that a script that ends first still finishes its last checkpoint.
        self._thread = threading.Thread(target=self._run, args=[write], name=_THREAD, daemon=False)
        self._thread.start()

    def _run(self, write: Callable[[], None]) -> None:
        try:
            write()
        except Exception as error:
            # Without the traceback, whose frames hold the snapshot.
            cause = error.__cause__ and error.__cause__.with_traceback(None)
            self._failure = (f"The background save of {self.path} failed. {error}", cause)
        else:
            atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        """Nobody has heard of the failure, and a job's scheduler must not take the run for a success."""
        self._thread.join()
        if self._failure is not None and not self._reported:
            print(f"distopt.CheckpointError: {self._failure[0]}", file=sys.stderr, flush=True)
            _exit_with_failure()

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return not self._thread.is_alive()

    def wait(self) -> Path:
        """The checkpoint, once it is published. Raises `CheckpointError` if any rank failed to write it."""
        self._thread.join()
        self._reported = True
        if self._failure is not None:
            raise CheckpointError(self._failure[0]) from self._failure[1]
        return self.path


class Background:
    """One optimizer's saves. At most one is under way, so at most one snapshot takes up memory."""

    def __init__(self) -> None:
        self.pending: PendingSave | None = None
        self.group: Group | None = None
        self.connected = False
        self.own: set[str] = set()
        """The checksums of the manifests that this optimizer has saved or resumed from."""

    def finish(self, report: bool = True) -> None:
        """Wait for the save under way, and `report` its failure unless the user has seen that."""
        pending = self.pending
        # The cycle collector may close an optimizer on any thread.
        if pending and not pending._reported and pending._thread is not threading.current_thread():
            pending._thread.join()
            if report:
                pending.wait()

    def connect(self, like: Group) -> None:
        """Collective. The optimizer's own groups are in use by training."""
        if self.group is not None:
            self.group.close()
        self.group, self.connected = Group(like.ranks, like.rank, "gloo", like.timeout_s, mesh=False), True

    def start(self, path: Path, write: Callable[[Ranks], None]) -> PendingSave:
        assert self.group is not None
        ranks = Ranks(Control(self.group), self._guard, "save", shown=False)
        self.pending = PendingSave(path, lambda: write(ranks))
        return self.pending

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            assert self.group is not None
            self.connected = False
            self.group.abort()
            raise

    def close(self, engine: Engine) -> None:
        """Where an exception would only be printed, as at exit, a failure is left to the exit status."""
        try:
            self.finish(report=engine.all_close)
        finally:
            if self.group is not None:
                self.group.close()


_backgrounds: weakref.WeakKeyDictionary[DistributedOptimizer, Background] = weakref.WeakKeyDictionary()


def wait_for_saves_into(root: Path) -> None:
    """Those of all optimizers of this process."""
    for pending in [background.pending for background in list(_backgrounds.values())]:
        if pending and not pending.done() and str(pending.path.parent.resolve()) == str(root.resolve()):
            pending._thread.join()


@before_executors_end
def _finish_at_exit() -> None:
    """A store's client looks up host names on an executor."""
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join()


def background_of(optimizer: DistributedOptimizer) -> Background:
    if optimizer not in _backgrounds:
        _backgrounds[optimizer] = Background()
        engine = engine_of(optimizer)
        engine.on_close(partial(_backgrounds[optimizer].close, engine))
    return _backgrounds[optimizer]
