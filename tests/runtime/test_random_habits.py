"""The random loops of test_random_loops.py, with users' habits mixed in: each matches one process, or raises.

DISTOPT_DRAWS sets the number of draws per world size, for a longer run.
"""

import warnings

import pytest
import schedulefree
import torch

import distopt
from tests.places import own_device
from tests.ranks import each_device, rank, run
from tests.runtime import habits
from tests.runtime.oracle import Both
from tests.runtime.test_optimizer_habits import ByDepth
from tests.runtime.test_random_loops import CHUNK, DRAWS, Loop


def moments(model, optimizer):
    for one in optimizer if isinstance(optimizer, list) else [optimizer]:
        entry = one.state.get(model.first.weight, {})
        yield from (entry[key] for key in ("momentum_buffer", "exp_avg_sq") if key in entry)


def damp_the_state(model, optimizer, held):
    for moment in moments(model, optimizer):
        moment.data.mul_(0.5)


def zero_rows_of_the_state(model, optimizer, held):
    for moment in moments(model, optimizer):
        moment[:7] = 0


def read_past_python(model, optimizer, held):
    held["read"] = [torch.func.grad(lambda bias: bias.square().sum())(model.head.bias).detach()]


def evaluate(model, optimizer, held):
    own = optimizer[0] if isinstance(optimizer, list) else optimizer
    if hasattr(own, "eval"):
        own.eval()
        held["average"] = [model.first.weight.detach().clone()]
        own.train()


def register_a_buffer(model, optimizer, held):
    model.first.register_buffer(
        "seen", torch.tensor(0 if isinstance(optimizer, list) else rank()).to(own_device())
    )


HABITS = [
    *habits.ON_WEIGHTS,
    damp_the_state,
    zero_rows_of_the_state,
    read_past_python,
    evaluate,
    register_a_buffer,
]


class HabitualLoop(Loop):
    def __init__(self, seed):
        super().__init__(seed)
        self.kind, self.held, self.done = (
            self.pick.choice([*["stock"] * 4, "schedule-free", "coupled"]),
            [{}, {}],
            [],
        )
        if self.kind == "schedule-free":
            self.late = "trained"  # A group that is added later would start in its other mode.

    def optimizers(self, params):
        main, table = super().optimizers(params)
        if self.kind == "schedule-free":
            main = schedulefree.AdamWScheduleFree(main.param_groups[0]["params"], lr=0.02, eps=0.1)
            main.train()
        return Both([ByDepth(main.param_groups[0]["params"]) if self.kind == "coupled" else main, table])

    def after_update(self, pair):
        for habit in self.pick.sample(HABITS, 2):
            # Gradients that were zeroed in place, and DDP's buckets, keep the old strides.
            if habit is not habits.other_strides or (self.set_to_none and not self.ddp):
                self.done.append(habit.__name__)
                habits.practise(pair, habit, self.held)
        habits.check_held(self.held)

    def may_raise(self, error):
        in_parts = self.strategy["sharded"] or self.strategy["overlap"]
        return in_parts and self.kind == "coupled" and "ByDepth cannot be wrapped" in str(error)


def check_loops(seeds):
    raised = 0
    for seed in seeds:
        loop = HabitualLoop(seed)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", ".*after wrap")
                loop.check()
        except Exception as error:
            if not (isinstance(error, distopt.DistoptError) and loop.may_raise(error)):
                raise AssertionError(f"seed {seed}: {vars(loop) | {'held': None}}") from error
            raised += 1
    assert raised <= len(seeds) / 2


@pytest.mark.parametrize("first", range(0, DRAWS, CHUNK))
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@each_device
def test_a_loop_with_habits_matches_one_process_or_raises(on, size, first):
    run(size, lambda: check_loops(range(size * 10**7 + first, size * 10**7 + first + CHUNK)), on=on)
