"""Under `fast`, a loop may begin any habit at any update. It then equals the same script under plain torch,
and is never refused.

DISTOPT_DRAWS sets the number of draws per world size, for a longer run.
"""

import contextlib
import os
import random
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distopt
from tests.ranks import each_place, rank, run, world
from tests.runtime.oracle import OPTIMIZERS, TRANSPORTS, Net, Pair, build, loss_of

DRAWS = int(os.environ.get("DISTOPT_DRAWS", 30))
CHUNK, UPDATES = 30, 7


class Recomputing(Net):
    """On request, a checkpointed part reads the head's weight, long after its gradient is complete."""

    def embed(self, x):
        time.sleep(0.002)
        return x + (self.first(x)[:, :21] @ self.head.weight.detach().T).sum(1, keepdim=True).tanh()

    def forward(self, x, recompute=False):
        return super().forward(checkpoint(self.embed, x, use_reentrant=False) * 1 if recompute else x)


class Script:
    """One side: a rank of distopt, or one process that has all ranks' batches."""

    def __init__(self, model, module, optimizer, ranks):
        self.model, self.module, self.optimizer, self.ranks, self.log = model, module, optimizer, ranks, []

    def loss(self, *key, **options):
        return sum(loss_of(self.model, *key, one, **options) for one in self.ranks) / len(self.ranks)

    def iteration(self, update, habits):
        for habit in (habit for habit in BEFORE if habit in habits):
            habit(self, update)
        loss = self.loss(update, recompute="recomputes" in habits) * (torch.nan if "nan" in habits else 1)
        loss.backward()
        if loss.isfinite():
            for habit in (habit for habit in BETWEEN if habit in habits):
                habit(self, update)
            if "discards" not in habits:
                self.optimizer.step()
        self.optimizer.zero_grad()
        for habit in (habit for habit in AFTER if habit in habits):
            habit(self, update)


def out_of_memory(script, update):
    def fail(_):
        raise torch.OutOfMemoryError

    with script.module.first.weight.register_hook(fail), contextlib.suppress(torch.OutOfMemoryError):
        script.loss(98).backward()
    script.optimizer.zero_grad()


def accumulate(script, update):
    script.loss(update, 1).backward()


def accumulate_without_sync(script, update):
    with getattr(script.optimizer, "no_sync", contextlib.nullcontext)():
        script.loss(update, 2).backward()


def second_backward(script, update):
    script.loss(update, 3).backward()


def add_a_term(script, update):
    script.module.extra.bias.grad.add_(torch.ones_like(script.module.extra.bias))


def drop_a_gradient(script, update):
    script.module.head.bias.grad = None


def log_a_norm(script, update):
    script.log.append(script.module.second.weight.grad.norm().item())


def some(script):
    return [*script.module.first.parameters(), *script.module.second.parameters()]


def clip_by_norm(script, update):
    script.log.append(nn.utils.clip_grad_norm_(some(script), 0.1).item())


def clip_by_value(script, update):
    nn.utils.clip_grad_value_(some(script), 0.02)


def set_the_rate(script, update):
    script.optimizer.param_groups[0]["lr"] = 0.05 / (1 + update)


def decay_by_hand(script, update):
    script.module.head.weight.data.mul_(0.9)


def read_a_weight(script, update):
    script.log.append(script.module.second.weight.sum().item())


@torch.no_grad()
def evaluate(script, update):
    script.log.append(loss_of(script.module, 99).item())


def read_the_state(script, update):
    len(script.optimizer.state)


def backward_for_evaluation(script, update):
    script.loss(97).backward()
    script.optimizer.zero_grad()


BEFORE = [out_of_memory, accumulate, accumulate_without_sync]
BETWEEN = [
    *(second_backward, add_a_term, drop_a_gradient, log_a_norm, clip_by_norm, clip_by_value),
    *(set_the_rate, decay_by_hand, read_a_weight, evaluate, read_the_state),
]
AFTER = [backward_for_evaluation, decay_by_hand, evaluate]
HABITS = list(dict.fromkeys([*BEFORE, *BETWEEN, *AFTER, "nan", "discards", "recomputes"]))


def draw_habits(pick):
    """For each update, the habits that it has. Each begins at some update, and may skip some later ones."""
    drawn = {habit: (pick.randrange(UPDATES - 1), pick.choice([1, 2, 9])) for habit in pick.sample(HABITS, 4)}
    return [
        [
            habit
            for habit, (first, every) in drawn.items()
            if update >= first and (update - first) % every == 0
        ]
        for update in range(UPDATES)
    ]


def check_loop(seed):
    pick = random.Random(seed)
    habits = draw_habits(pick)
    strategy = distopt.Strategy("fast").to_dict() | {"bucket_mb": pick.choice([1e-6, 0.003, 1])}
    strategy["transport"] = pick.choice(TRANSPORTS)
    strategy["overlap"] = {"into": pick.choice(["auto", "forward"])}  # The second is as on several hosts.
    # DDP itself does not survive an exception in backward.
    ddp = pick.random() < 0.25 and not any(out_of_memory in own for own in habits)
    pair = Pair(strategy, pick.choice(sorted(OPTIMIZERS)), build(Recomputing), {} if ddp else None)
    ours = Script(pair.model, pair.module, pair.optimizer, [rank()])
    theirs = Script(pair.reference, pair.reference, pair.plain, range(world()))
    try:
        for update, own in enumerate(habits):
            for script in (theirs, ours):
                script.iteration(update, own)
        pair.check()
        assert ours.log == pytest.approx(theirs.log, rel=1e-9)
    except Exception as error:
        raise AssertionError(f"seed {seed}: {strategy}, DDP: {ddp}, {habits}") from error
    pair.optimizer.close()


def seeds_of(size, first):
    return range(size * 10**6 + first, size * 10**6 + first + CHUNK)


@pytest.mark.parametrize("first", range(0, DRAWS, CHUNK))
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@each_place
def test_a_loop_that_changes_in_mid_run_matches_one_process(on, size, first):
    run(size, lambda: list(map(check_loop, seeds_of(size, first))), on=on)


def test_the_draws_begin_every_habit_after_some_quiet_updates():
    late = set()
    for seed in (*seeds_of(2, 0), *seeds_of(3, 0)):
        habits = draw_habits(random.Random(seed))
        late |= {habit for own in habits[3:] for habit in own} - {one for own in habits[:3] for one in own}
    assert late == set(HABITS)
