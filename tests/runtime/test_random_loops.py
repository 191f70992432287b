"""Random training loops equal one process: several backwards to a step, no_sync, discards, flushes, thawing.

DISTOPT_DRAWS sets the number of draws per world size, for a longer run.
"""

import contextlib
import os
import random

import pytest
import torch
from torch import nn

from tests.places import is_simulated
from tests.ranks import each_place, rank, run, world
from tests.runtime.oracle import TRANSPORTS, Both, Pair, build

DRAWS = int(os.environ.get("DISTOPT_DRAWS", 25))
CHUNK = 25


class Model(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.table = nn.Embedding(40, 6, sparse=sparse)
        self.first, self.late = nn.Linear(6, 40), nn.Linear(40, 40)
        self.head, self.extra = nn.Linear(40, 3), nn.Linear(40, 3)

    def forward(self, key, extra):
        rows = torch.randint(40, (4,), generator=torch.Generator().manual_seed(hash(key) % 2**31))
        hidden = self.late(self.first(self.table(rows.to(self.head.bias.device))).tanh()).tanh()
        return (self.head(hidden) + (self.extra(hidden) if extra else 0) - 1).square().mean()


class Loop:
    """Every rank makes the same draws, and acts on those that concern it."""

    def __init__(self, seed):
        self.pick = pick = random.Random(seed)
        into = pick.choice([None, None, "backward", "forward", "auto"])
        self.early = into == "backward"
        self.steps = pick.choice([1, 1, 2, 3])
        self.clip = not self.early and pick.choice(["stage", "method", "torch", None])
        self.strategy = {
            "monitor": self.chance(0.3),
            "bucket_mb": pick.choice([1e-6, 0.003, 1]),
            "transport": pick.choice(TRANSPORTS),
            "sharded": pick.choice([False, {"stage": 1}, {"stage": 2}]),
            "overlap": bool(into) and {"into": into},
            "accumulate": self.steps > 1 and {"steps": self.steps, "reduce": pick.choice(["last", "every"])},
            "precision": not self.early and self.chance(0.3) and {"loss_scale": 64},
            "ranks": {0: pick.choice([{}, {}, {"sharded": False}, {"overlap": False}])},
        } | ({"clip": {"max_norm": 0.3}} if self.clip == "stage" else {})
        self.ddp = self.chance(0.3) and {
            "find_unused_parameters": True,
            "gradient_as_bucket_view": self.chance(),
        }
        self.sparse, self.set_to_none = not self.ddp and self.chance(0.4), self.chance(0.7)
        self.sparse &= not is_simulated()  # That device has no sparse tensors.
        if self.clip == "torch" and self.strategy["sharded"] != {"stage": 2}:
            self.sparse = False  # Torch cannot clip a sparse `.grad` that is kept.
        self.late, self.known = pick.choice(["trained", "thawed", "added", "frozen"]), self.chance()

    def chance(self, odds=0.5):
        return self.pick.random() < odds

    def optimizers(self, params):
        table, *rest = params
        rest = rest[:2] + rest[4:] if self.late == "added" else rest
        options = {"lr": 0.02, "momentum": 0.5, "weight_decay": 0.01}
        main = (
            torch.optim.SGD(rest, **options) if self.known else torch.optim.RMSprop(rest, eps=0.1, **options)
        )
        return Both([main, torch.optim.SGD([table], lr=0.1)])

    def micro_batch(self, pair, key, closing):
        """Runs this rank's backward passes and its step, and returns all ranks' passes."""
        optimizer, may_sync = pair.optimizer, not (self.early and closing)

        def backward(key, extra, weight, sync):
            with contextlib.nullcontext() if sync else optimizer.no_sync():
                optimizer.backward(pair.model(key, extra), weight)

        if self.set_to_none and may_sync and self.chance(0.15):
            backward((rank(),), True, 5, self.chance())
            optimizer.zero_grad()
        passes, common, sync = [], self.pick.choice([1, 1, 2]), may_sync and self.chance()
        # A norm waits for no rank that has more passes to run, and the clip would raise.
        sync = sync and not (closing and self.clip == "torch")
        for index in range(world()):
            count = common if self.ddp else self.pick.choice([0, common, common, 2])
            for number in range(count):
                passes.append(((*key, index, number), self.chance(), self.pick.choice([1, 3, 8, 0])))
                if index == rank():
                    backward(*passes[-1], sync or number == count - 1)
        if self.clip == "torch" and closing and any(key[-2] == rank() for key, _, _ in passes):
            nn.utils.clip_grad_norm_(pair.module.parameters(), 0.3)
        if self.clip == "method":
            optimizer.clip_grad_norm_(0.3)
        optimizer.step()
        optimizer.zero_grad(self.set_to_none)
        self.last_had_passes = bool(passes)
        return passes

    def check(self):
        model = build(lambda: Model(self.sparse))
        model.late.requires_grad_(self.late in ("trained", "frozen"))
        pair = Pair(self.strategy, self.optimizers, model, self.ddp or None)
        pair.reference.table.sparse = False
        for update in range(4):
            for net in (pair.module, pair.reference) if update == 2 else ():
                net.late.requires_grad_(self.late != "frozen")
            if update == 2 and self.late == "added":
                pair.optimizer.add_param_group({"params": pair.module.late.parameters()}, pair.original[0])
                pair.plain[0].add_param_group({"params": pair.reference.late.parameters()})
            length = self.pick.randint(1, self.steps) if self.chance(0.3) else self.steps
            passes = [
                one
                for part in range(length)
                for one in self.micro_batch(pair, (update, part), part == self.steps - 1)
            ]
            if length < self.steps:
                pair.optimizer.flush()
            total = sum(weight for _, _, weight in passes)
            assert pair.optimizer.last_step.weight == total
            if total:
                sum(
                    pair.reference(key, extra) * weight / total for key, extra, weight in passes if weight
                ).backward()
                # A rank calls torch's only if it has a gradient, and only at the end of a whole window.
                if self.clip and (self.clip != "torch" or (length == self.steps and self.last_had_passes)):
                    nn.utils.clip_grad_norm_(pair.reference.parameters(), 0.3)
                for plain in pair.plain:
                    plain.step()
                    plain.zero_grad(self.set_to_none)
            self.after_update(pair)
            pair.check()
        pair.optimizer.close()

    def after_update(self, pair):
        pass


def check_loops(seeds):
    for seed in seeds:
        loop = Loop(seed)
        try:
            loop.check()
        except Exception as error:
            raise AssertionError(f"seed {seed}: {vars(loop)}") from error


@pytest.mark.parametrize("first", range(0, DRAWS, CHUNK))
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@each_place
def test_a_loop_matches_one_process(on, size, first):
    run(size, lambda: check_loops(range(size * 10**6 + first, size * 10**6 + first + CHUNK)), on=on)
