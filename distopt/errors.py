"""The errors that distopt raises. Each message names the cause and ends with the remedy."""

import contextlib
import re
from collections.abc import Iterator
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


class DistoptError(RuntimeError):
    """Base of every error that distopt raises itself."""

    __module__ = "distopt"

    def __init__(self, *args: Any) -> None:
        named = (
            re.sub(r"(?<![\w.])wrap\(\)", Caller.latest, one) if type(one) is str else one for one in args
        )
        super().__init__(*named)

    def __init_subclass__(cls) -> None:
        """A traceback shows the public class that a user can catch. pickle finds a private one inside it."""
        if cls.__module__.startswith("distopt."):
            if cls.__module__ != __name__:
                setattr(public := cls.__bases__[0], cls.__name__, cls)
                cls.__qualname__ = f"{public.__qualname__}.{cls.__name__}"
            cls.__module__ = "distopt"


class StrategyError(DistoptError):
    """A strategy is invalid or cannot be applied, or the ranks disagree about what to run."""


class CommunicationError(DistoptError):
    """A peer died or did not answer in time."""


class CheckpointError(DistoptError):
    """Saved state cannot be written, read or fitted to this model and optimizer."""
