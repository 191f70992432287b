"""A user's own stage."""

from collections.abc import Callable
from typing import Any, TypeVar

from distopt.errors import StrategyError
from distopt.meta.stage import Job, Outcome, Replica, Stage, Workload, label
from distopt.plan import Policy
from distopt.strategy import register_block

_METHODS = ("transform", "after_update")
_CLASSES: dict[str, type] = {}
Class = TypeVar("Class", bound=type)


def register_stage(key: str) -> Callable[[Class], Class]:
    """A class decorator that lets a strategy's block `key` turn the class on.

    The block's options are the constructor's keyword arguments. The constructor also runs when a strategy
    is read, to validate them: raise `ValueError` for a bad one. The class has one or both of:

    - `transform(name, weight, grad)`, which edits in place the reduced and clipped gradient of one whole
      parameter, on each rank that updates it. It must not communicate.
    - `after_update(model, update_count)`, called on every rank once the new weights are in place.
    """

    def register(cls: Class) -> Class:
        if not any(callable(getattr(cls, name, None)) for name in _METHODS):
            raise StrategyError(
                f"The stage {key!r} would do nothing. Give {cls.__name__} a method "
                "transform(name, weight, grad) or after_update(model, update_count)."
            )
        register_block(key, lambda options: cls(**options))
        _CLASSES[key] = cls
        return cls

    if not isinstance(key, str):
        raise StrategyError('register_stage takes the key of the block. Write @register_stage("my_stage").')
    return register


def custom_stages(job: Job) -> list["Custom"]:
    """The user's stages that are on, in the order in which they were registered."""
    return [Custom(job, key) for key in _CLASSES if any(key in settings.custom for settings in job.settings)]


class Custom(Stage[dict[str, Any]]):
    def __init__(self, job: Job, key: str) -> None:
        self.job, self.name = job, key
        self.blocks = [settings.custom.get(key) for settings in job.settings]
        self.block = next(block for block in self.blocks if block is not None)
        self.instance = _CLASSES[key](**self.block)
        self.transform = getattr(self.instance, "transform", None)
        self.follows_update = hasattr(self.instance, "after_update")

    def shape(self, policy: Policy) -> None:
        self.job.require_equal(self.name, dict(enumerate(self.blocks)), "Set it once, outside `ranks`.")
        if self.transform is not None:
            policy.whole_tensors = True

    def check(self, workload: Workload) -> None:
        for spec in workload.optimized if self.transform else ():
            if spec.sparse:
                raise self.job.refusal(
                    self.name, f"a transform takes dense gradients, and {spec.name} has none. Make it dense."
                )

    def describe(self, index: int) -> str | None:
        return label(self.name, self.block)

    def after_update(self, replica: Replica, outcome: Outcome) -> None:
        if self.follows_update and outcome.applied:
            replica.synchronize()
            self.instance.after_update(replica.model, replica.update_count)
