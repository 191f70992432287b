"""Under `overlap: {into: backward}`, a weight that backward reads after its update is named in an error."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distopt
from tests import simulated
from tests.places import is_simulated, own_device
from tests.ranks import on_accelerators, on_ranks, rank, world
from tests.runtime.oracle import FAST, OVERLAP, Net, Pair, build, loss_of

TINY = OVERLAP | {"bucket_mb": 1e-6}
ALIASES = {"detach": torch.Tensor.detach, "data": lambda weight: weight.data}


class ReadsLate(Net):
    """The first layer's gradient needs the head's weight, long after the head's own is complete."""

    alias, recomputes = "detach", False

    def embed(self, x):
        return (self.first(x)[:, :21] @ ALIASES[self.alias](self.head.weight).T).sum(1, keepdim=True).tanh()

    def forward(self, x):
        return super().forward(
            x + (checkpoint(self.embed, x, use_reentrant=False) if self.recomputes else self.embed(x))
        )


def reading_late(alias, recomputes):
    model = build(ReadsLate)
    model.alias, model.recomputes = alias, recomputes
    return model


def check_refusal(pair):
    with pytest.raises(distopt.DistoptError, match=r"Backward read head\.weight again.*into: forward"):
        loss_of(pair.model, 0, rank()).backward()
    with pytest.raises(distopt.DistoptError, match="cannot be used or saved"):
        pair.optimizer.step()
    pair.optimizer.close()
    loss_of(pair.module, 0).backward()  # The model is an ordinary one again.


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("recomputes", [False, True])
@on_ranks(1, 2)
def test_the_error_names_the_weight(alias, recomputes):
    check_refusal(Pair(TINY, model=reading_late(alias, recomputes)))


class ClosesOverAnAlias(Net):
    def forward(self, x):
        alias, x = self.head.weight.detach(), x.detach().requires_grad_()

        def embed(x):
            return (x.repeat(1, 3) @ alias.T).sum(1, keepdim=True)

        return super().forward(x + checkpoint(embed, x, use_reentrant=True))


@on_ranks(1, 2)
def test_an_alias_that_outlives_the_pass_is_seen_too():
    pair = Pair(TINY, model=build(ClosesOverAnAlias))
    with pytest.raises(distopt.DistoptError, match=r"Backward read head\.weight again"):
        loss_of(pair.model, 0, rank()).backward()


class TakesAType(ReadsLate):
    recomputes = True

    def embed(self, x):
        return x.sin().type_as(self.head.weight).cos()


@on_ranks(2)
def test_a_look_at_the_dtype_is_no_read_and_neither_is_a_state_dict_that_is_kept():
    pair = Pair(TINY, model=build(TakesAType))
    kept = pair.module.state_dict()
    pair.train()
    assert torch.equal(kept["head.weight"], pair.module.head.weight)


@on_ranks(1, 2)
def test_the_model_is_an_ordinary_one_after_an_exception_in_a_checked_backward():
    for closes_first in (False, True):
        pair = Pair(TINY)
        hook = pair.module.first.weight.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            loss_of(pair.model, 0, rank()).backward()
        hook.remove()
        if not closes_first:
            assert loss_of(pair.module, 0).isfinite()
        pair.optimizer.close()
        loss_of(pair.module, 0).backward()
        assert pair.module.head.weight.grad.isfinite().all()


@on_accelerators(2)
@pytest.mark.parametrize("recomputes", [False, True])
def test_it_does_on_a_device_too(recomputes):
    model = reading_late("detach", recomputes).to(own_device())
    check_refusal(Pair(TINY, model=model))
    if is_simulated() and not recomputes:
        simulated.device.take_problems()  # The read has raced with the update, which is why it raised.


@on_ranks(2)
@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("into", ["auto", "forward"])
def test_the_other_timings_serve_such_a_model(alias, recomputes, into):
    Pair(FAST | TINY | {"overlap": {"into": into}}, model=reading_late(alias, recomputes)).train(4)


class Checkpointed(Net):
    reentrant = False

    def forward(self, x):
        hidden = self.first(x).tanh()
        for layer in (self.second, self.head):
            hidden = checkpoint(nn.Sequential(layer, nn.Tanh()), hidden, use_reentrant=self.reentrant)
        return hidden + self.extra.bias[:3] + self.extra.weight.sum()


@on_ranks(1, 2)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("ddp", [None, {}], ids=["module", "ddp"])
def test_ordinary_checkpoints_and_aliases_that_backward_does_not_use_are_no_cause(reentrant, ddp):
    model = build(Checkpointed)
    model.reentrant = reentrant
    pair = Pair(TINY, model=model, ddp=ddp if world() > 1 else None)
    kept, garbage = model.state_dict(), [model.state_dict()]
    garbage.append(garbage)
    del garbage
    pair.train(3)
    assert torch.equal(kept["head.weight"], model.head.weight)
