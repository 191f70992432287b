"""How far a save, a load or an export has come: on one rank, and as a bar for all."""

import sys
import time
from typing import Any

_QUIET_S = 2.0


class Stopped(Exception):
    """The work is no longer wanted."""


class Meter:
    """Counts one rank's bytes, on any of its threads."""

    def __init__(self) -> None:
        self.done = self.total = 0
        self.moved, self.stopped = time.monotonic(), False

    def add(self, nbytes: int = 0) -> None:
        if self.stopped:
            raise Stopped
        self.done += nbytes
        self.moved = time.monotonic()


class Bar:
    """Appears on a terminal once the work has taken a while, and leaves nothing behind."""

    def __init__(self, title: str) -> None:
        self._title, self._began = title, time.monotonic()
        self._shown: Any = None

    def show(self, done: int, total: int) -> None:
        if self._shown is None:
            if time.monotonic() - self._began < _QUIET_S or not (sys.stderr and sys.stderr.isatty()):
                return
            from rich import console, progress

            self._shown = progress.Progress(
                *progress.Progress.get_default_columns(),
                console=console.Console(stderr=True),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._task = self._shown.add_task(self._title)
            self._shown.start()
        self._shown.update(self._task, completed=min(done, total), total=total or None, refresh=True)

    def close(self) -> None:
        if self._shown is not None:
            self._shown.stop()
            self._shown = None
