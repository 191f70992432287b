"""The errors that distopt raises. Each message names the cause and ends with the remedy."""

import contextlib
import re
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import Any


class Caller:
    """Under a framework, the user never calls `wrap`, so messages name the call that does it for them."""

    latest = coming = "wrap()"

    @classmethod
    @contextlib.contextmanager
    def named(cls, call: str) -> Iterator[None]:
        cls.latest = cls.coming = call
        try:
            yield
        finally:
            cls.coming = "wrap()"


def _rebuilt(home: str, args: tuple[Any, ...]) -> BaseException:
    return resolve_name(home)(*args)


class DistoptError(RuntimeError):
    """Base of every error that distopt raises itself."""

    __module__ = "distopt"

    def __init__(self, *args: Any) -> None:
        named = (
            re.sub(r"(?<![\w.])wrap\(\)", Caller.latest, one) if type(one) is str else one for one in args
        )
        super().__init__(*named)

    def __init_subclass__(cls) -> None:
        """A traceback shows the public class that a user can catch."""
        if cls.__module__.startswith("distopt."):
            if cls.__module__ != __name__:
                cls._home = f"{cls.__module__}:{cls.__name__}"  # type: ignore[attr-defined]
                cls.__name__ = cls.__qualname__ = cls.__bases__[0].__name__
            cls.__module__ = "distopt"

    def __reduce__(self) -> Any:
        """A private class cannot be found under the name that it shows."""
        home = vars(type(self)).get("_home")
        return (_rebuilt, (home, self.args), vars(self)) if home else super().__reduce__()


class StrategyError(DistoptError):
    """A strategy is invalid or cannot be applied, or the ranks disagree about what to run."""


class CommunicationError(DistoptError):
    """A peer died or did not answer in time."""


class CheckpointError(DistoptError):
    """Saved state cannot be written, read or fitted to this model and optimizer."""
