"""All ranks launch the model's collectives and distopt's in one order, whatever the timing.

On the simulated device, as on a GPU, two orders would hang.
"""

import contextlib
import time

import pytest
import torch
import torch.distributed as dist

from distopt._compat.autograd import in_backward
from tests.ranks import on_simulated, rank, world
from tests.runtime.oracle import MODES, OVERLAP, Net, Pair, build, everyones, loss_of
from tests.runtime.test_simulated import STAGES, pair_in
from tests.simulated import backend

MIXED = OVERLAP | {"ranks": {0: {"overlap": {"into": "forward"}}}}
strategies = pytest.mark.parametrize("strategy", [*MODES.values(), MIXED], ids=[*MODES, "mixed"])
STATISTICS = 5  # Elements, which tell the model's collectives from all others.


class Synchronised(torch.autograd.Function):
    """Has SyncBatchNorm's collectives, one in forward and one in backward, and changes no value."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        dist.all_reduce(x.new_zeros(STATISTICS), group=group)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad.new_zeros(STATISTICS), group=ctx.group)
        return grad, None


class Talkative(Net):
    """Its collectives are the same, whichever layers are skipped and in whichever order the heads run."""

    group = None

    def forward(self, x, skipped=(), heads=("head", "extra")):
        hidden = self.talk(self.first(x).tanh())
        hidden = self.talk(hidden[:, :21] if "second" in skipped else self.second(hidden))
        result = hidden[:, :3]
        for name in heads:
            result = self.talk(result)
            result = result if name in skipped else result + self.get_submodule(name)(hidden)
        return result

    def talk(self, x):
        return x if self.group is None else Synchronised.apply(x, self.group)


@contextlib.contextmanager
def talkative_pair(strategy, ddp=None):
    """Afterwards, `backend.launched` is known to be the same on all ranks."""
    model, reference = build(Talkative), build(Talkative, device="cpu")
    model.group = dist.group.WORLD
    pair = Pair(strategy | {"bucket_mb": 1e-6}, "adamw", model, ddp, reference)
    backend.launched.clear()
    yield pair
    assert all(other == backend.launched for other in everyones(backend.launched))
    pair.optimizer.close()


def overlapped(launches):
    """Whether a bucket was launched before the model's last collective."""
    last = max(index for index, launch in enumerate(launches) if launch.numel == STATISTICS)
    return any("reduce" in launch.collective and launch.numel >= 64 for launch in launches[:last])


# For each step, what the even ranks leave out, and what the odd ones do.
SKIPPED = [
    ((), ()),
    (("extra",), ()),
    (("extra",), ("extra",)),
    (("head",), ("second",)),
    (("head", "extra", "second"), ()),  # The first gradient of an even rank comes after all collectives.
    ((), ()),
]


@on_simulated(2, 3)
@strategies
@pytest.mark.parametrize("ddp", [None, {"find_unused_parameters": True}], ids=["module", "ddp"])
def test_parameters_may_be_unused_on_some_ranks_or_on_all(strategy, ddp):
    with talkative_pair(strategy, ddp) as pair:
        for step, skipped in enumerate(SKIPPED):
            pair.step(lambda model, other: loss_of(model, step, other, skipped=skipped[other % 2]))  # noqa: B023


@pytest.mark.slow
@on_simulated(2)
@pytest.mark.parametrize("mode", ["plain", "overlap"])
def test_a_slow_rank_changes_neither_the_order_nor_the_overlap(mode):
    with talkative_pair(MODES[mode]) as pair:
        pair.train(2)
        orders = []
        for seconds in (0, 2.5):
            start = len(backend.launched)
            with pair.module.extra.bias.register_hook(lambda _: time.sleep(seconds * rank())):  # noqa: B023
                pair.train(1)
            orders.append(backend.launched[start:])
        assert orders[0] == orders[1] and overlapped(orders[0])


@on_simulated(2)
@pytest.mark.parametrize("mode", MODES)
def test_under_no_sync_ranks_may_run_their_layers_in_different_orders(mode):
    with talkative_pair(MODES[mode]) as pair:

        def loss(model, other):
            return loss_of(model, other, heads=("head", "extra")[:: (-1) ** other])

        for _ in range(2):
            with pair.optimizer.no_sync():
                loss(pair.model, rank()).backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()
            pair.follow(loss(pair.reference, other) for other in range(world()))
            pair.check()


@on_simulated(2, 3)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("stage", ["none", "lars", "uneven"])
def test_no_collective_in_backward_is_the_first_of_its_kind_and_size(mode, stage):
    """NCCL would hold up the host for it, until all ranks have got that far."""
    with pytest.MonkeyPatch.context() as patch:
        launch, kinds = backend.Backend._launch, {True: set(), False: set()}

        def noting(*args):
            work = launch(*args)
            group, collective, numel = backend.launched[-1]
            kinds[in_backward()].add((group, collective, numel if numel >= 64 else "a few numbers"))
            return work

        patch.setattr(backend.Backend, "_launch", noting)
        pair = pair_in({"sharded": stage == "uneven"} | MODES[mode] | STAGES[stage])
        by_wrap = set(kinds[False])
        pair.train(1)
        assert kinds[True] and kinds[True] <= by_wrap
        pair.optimizer.close()
