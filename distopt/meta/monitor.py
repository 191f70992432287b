"""The norm of each parameter's gradient, at every update and on every rank."""

from distopt.fields import Block
from distopt.meta.stage import Gradient, Stage


class MonitorBlock(Block):
    """Measure the gradient at every update, for `last_step.grad_norm` and `last_step.grad_norms`."""


class Monitor(Stage[MonitorBlock]):
    key = "monitor"
    schema = MonitorBlock
    position = 40
    observes = True

    def before_update(self, gradient: Gradient) -> None:
        gradient.report_each_norm()
