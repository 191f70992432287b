"""`DistoptStrategy` trains what Lightning's own DDP trains."""

import os
import re
import runpy
from unittest import mock

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from lightning.pytorch.plugins import TorchSyncBatchNorm
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import distopt
from distopt.runtime.setup import wrapped
from tests.docs.examples import runs
from tests.integrations.lightning_runs import (
    Regression,
    Started,
    fitted,
    fp16,
    hooks,
    one_device,
    trainer_for,
    under_ddp,
)
from tests.launch.commands import ROOT
from tests.optim.muon_formula import AsOne
from tests.ranks import on_ranks, on_real_devices, rank
from tests.runtime.oracle import (
    FAST,
    FORWARD,
    MODES,
    OPTIMIZERS,
    OVERLAP,
    STAGE_2,
    assert_replicas_identical,
    assert_same_weights,
    build,
    count_sent_bytes,
    everyones,
)
from tests.split.layouts import mesh

CLIPPABLE = [mode for name, mode in MODES.items() if name != "overlap"]
SCALED = {"precision": {"loss_scale": "dynamic"}}
KEPT = [MODES["plain"], MODES["stage1"]]


def compare(strategies, make=Regression, baseline=None, **options):
    expected = fitted(baseline, make(), **options)
    for strategy in strategies:
        module = fitted(strategy, make(), **options)
        assert_same_weights(module, expected)
        assert_replicas_identical(module)
    return expected


def distance(module, other):
    pairs = zip(module.parameters(), other.parameters(), strict=True)
    return torch.cat([(a.double() - b.double()).flatten() for a, b in pairs]).norm()


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize(
    "optimizer, scheduler, window, modes",
    [
        ("sgd", "step", 3, MODES),
        ("sgd", "step", 1, ["overlap", "forward"]),
        ("adamw", "epoch", 2, ["stage2"]),
        ("sgd", "plateau", 2, ["overlap"]),
    ],
)
def test_schedulers_and_windows_of_which_the_last_is_short(optimizer, scheduler, window, modes):
    options = {"accumulate_grad_batches": window, "max_epochs": 3, "limit_val_batches": 1}
    expected = compare(map(MODES.get, modes), lambda: Regression(optimizer, scheduler), **options)
    (group,) = expected.trainer.optimizers[0].param_groups
    assert group["lr"] != group.get("initial_lr", 0.05)


@on_real_devices(2)
def test_clipping_by_norm():
    clipped = FORWARD | {"clip": {"max_norm": 0.1}}
    expected = compare([*CLIPPABLE, clipped], gradient_clip_val=0.1, accumulate_grad_batches=3)
    assert distance(expected, under_ddp(accumulate_grad_batches=3)) > 0.05
    assert_same_weights(fitted(clipped, Regression(), accumulate_grad_batches=3), expected)


@on_ranks(2)
def test_clipping_by_value():
    expected = compare(KEPT, gradient_clip_val=0.01, gradient_clip_algorithm="value")
    assert distance(expected, under_ddp()) > 0.05


@on_ranks(2)
def test_a_window_that_grows():
    compare([STAGE_2, OVERLAP, FAST], callbacks=[GradientAccumulationScheduler({0: 1, 1: 3})])


@on_ranks(2)
@pytest.mark.parametrize("strategy, holds", [(STAGE_2, False), (STAGE_2 | {"overlap": True}, True)])
def test_stage_2_holds_no_local_gradient_inside_a_window_unless_it_must(strategy, holds):
    seen = []

    def look(trainer, module, *_):
        assert trainer.model is module
        grad = module.net.head.bias.grad
        seen.append((grad.source.number in grad.source.ledger.unreduced, sent["data"]))

    with count_sent_bytes() as sent:
        options = {"accumulate_grad_batches": 3, "max_steps": 1}
        fitted(
            strategy | {"transport": "p2p"},
            Regression(),
            callbacks=[hooks(on_after_backward=look)],
            **options,
        )
    assert seen[0][0] == seen[1][0] == holds
    assert (seen[0][1] == seen[1][1]) == holds


@on_real_devices(2)
def test_bf16_mixed():
    def make():
        return Regression(dtype=torch.float32)

    # One update: after it, a difference in the last bit of a weight could round to another bf16 number.
    options = {"precision": "bf16-mixed", "accumulate_grad_batches": 3}
    expected = compare([{}, STAGE_2, OVERLAP], make, max_steps=1, **options)
    assert distance(expected, fitted(None, make(), max_steps=1, accumulate_grad_batches=3)) > 1e-4
    options["gradient_clip_val"] = 0.1
    expected = fitted(None, make(), **options)
    assert distance(fitted(FORWARD, make(), **options), expected) < 0.01 * moved(expected)


def moved(module):
    return distance(module, build(dtype=torch.float32, device="cpu"))


@on_real_devices(2)
def test_bf16_true():
    options = {"precision": "bf16-true", "accumulate_grad_batches": 2}
    expected = fitted(None, Regression(), **options)
    for strategy in ({}, STAGE_2, OVERLAP):
        module = fitted(strategy, Regression(), **options)
        assert module.net.head.weight.dtype == torch.bfloat16
        assert distance(module, expected) < 0.06 * moved(expected)
        assert_replicas_identical(module)
    exact = under_ddp(accumulate_grad_batches=2)
    with_masters = fitted(STAGE_2 | {"precision": {"master_weights": True}}, Regression(), **options)
    assert distance(with_masters, exact) < distance(expected, exact)


@on_real_devices(2)
def test_fp16_with_lightnings_scaler_or_the_strategys_scale():
    scale = 2.0**20  # It overflows at first.

    def run(strategy):
        options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "max_epochs": 4}
        return fitted(strategy, Regression(dtype=torch.float32), plugins=[fp16(scale)], **options)

    expected = run(None)
    final = expected.trainer.scaler.get_scale()
    assert final < scale and moved(expected) > 0.05
    for strategy in (*KEPT, FAST):
        module = run(strategy)
        assert distance(module, expected) < 0.002 * moved(expected)
        assert module.trainer.scaler.get_scale() == final
    for strategy in ({}, STAGE_2, FORWARD):
        module = run(strategy | {"precision": {"loss_scale": {"init": scale}}})
        assert distance(module, expected) < 0.002 * moved(expected)
        assert module.trainer.optimizers[0].last_step.loss_scale == final
        assert module.trainer.scaler.get_scale() == scale


@on_ranks(2)
def test_a_loss_scale_changes_no_window():
    for strategy in ({}, STAGE_2, FORWARD):
        module = fitted(strategy | SCALED, Regression(), accumulate_grad_batches=3)
        assert_same_weights(module, under_ddp(accumulate_grad_batches=3))


class Normalised(Regression):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.BatchNorm1d(7).double(), self.net)


@on_real_devices(2)
def test_batch_norm_validates_alike():
    ours, theirs = (fitted(each, Normalised(), limit_val_batches=2) for each in (FORWARD, None))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    torch.testing.assert_close(ours.trainer.callback_metrics, theirs.trainer.callback_metrics)


@on_ranks(2)
def test_layers_that_sync_batchnorm_replaces_are_trained():
    """On a CPU, SyncBatchNorm runs only in eval mode, and DDP does not take it at all."""
    kinds = []
    look = hooks(on_train_start=lambda _, module: kinds.append(type(module.net[0])))
    module = fitted(FORWARD, Normalised().eval(), plugins=[TorchSyncBatchNorm()], callbacks=[look])
    assert kinds == [nn.SyncBatchNorm] and not isinstance(module.net[0], nn.SyncBatchNorm)
    assert_same_weights(module, fitted(None, Normalised().eval()))


class Branching(Regression):
    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.net(batch[0], extra=index % 3 > rank()), batch[1])


@on_real_devices(2)
def test_unused_parameters():
    compare(
        [{}, STAGE_2, OVERLAP], Branching, DDPStrategy(find_unused_parameters=True), accumulate_grad_batches=2
    )


class Manual(Regression):
    automatic_optimization = False

    def training_step(self, batch, index):
        optimizer = self.optimizers()
        with optimizer.toggle_model(sync_grad=index % 2 == 0):
            self.manual_backward(self.loss(batch))
        if index % 2 == 0:
            self.clip_gradients(optimizer, 0.3)
            optimizer.step()
            optimizer.zero_grad()
            self.lr_schedulers().step()


@pytest.mark.slow
@on_ranks(2)
def test_manual_optimization():
    compare([{}, FORWARD, STAGE_2 | SCALED], lambda: Manual(scheduler="epoch"))


class Adversaries(Regression):
    automatic_optimization = False

    def __init__(self, toggles):
        super().__init__()
        self.critic, self.toggles = nn.Linear(3, 1).double(), toggles

    def training_step(self, batch, index):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            if self.toggles:
                self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(
                sign * (self.critic(self.net(batch[0])) - self.critic(batch[1])).tanh().mean()
            )
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return OPTIMIZERS["sgd"](self.net.parameters()), OPTIMIZERS["adam"](self.critic.parameters())


@pytest.mark.slow
@on_ranks(2)
def test_two_optimizers():
    compare([{}, STAGE_2, OVERLAP], lambda: Adversaries(True), DDPStrategy(find_unused_parameters=True))
    compare([MODES["stage1"], FORWARD], lambda: Adversaries(False))
    with pytest.raises(distopt.DistoptError, match="into: forward"):
        fitted(OVERLAP, Adversaries(False))


class Bare(Regression):
    def configure_optimizers(self):
        return None


@on_ranks(2)
def test_the_strategy_builds_the_optimizer():
    block = {"optimizer": {"name": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}}
    assert_same_weights(fitted(OVERLAP | block, Bare()), under_ddp())


@on_ranks(2)
def test_it_builds_muon_too_and_resumes(tmp_path):
    block = {
        "optimizer": {"name": "muon", "lr": 0.02, "ns_dtype": "fp64", "rest": {"name": "sgd", "lr": 0.05}}
    }

    class ByHand(Regression):
        def configure_optimizers(self):
            hidden = {p for name, p in self.named_parameters() if p.ndim == 2 and "head" not in name}
            muon, rest = ([p for p in self.parameters() if (p in hidden) == own] for own in (True, False))
            return AsOne(
                distopt.optim.Muon(muon, lr=0.02, ns_dtype=torch.float64), torch.optim.SGD(rest, lr=0.05)
            )

    expected = fitted(None, ByHand(), max_epochs=2)
    (trainer := trainer_for(STAGE_2 | block, max_epochs=1)).fit(Bare())
    trainer.save_checkpoint(tmp_path / "first.ckpt")
    trainer_for(STAGE_2 | block, max_epochs=2).fit(resumed := Bare(), ckpt_path=tmp_path / "first.ckpt")
    assert_same_weights(resumed, expected)


@on_ranks(2)
def test_a_compiled_module():
    torch.compiler.reset()
    graphs, module = [], Regression()
    fitted(FORWARD, torch.compile(module, backend=lambda graph, _: graphs.append(graph) or graph.forward))
    assert len(graphs) == 1
    assert_same_weights(module, under_ddp())


@on_ranks(2)
def test_one_trainer_fits_twice_and_then_the_module_is_free():
    def story(strategy):
        module, trainer = (
            Regression("adam"),
            trainer_for(strategy, limit_val_batches=2, num_sanity_val_steps=1),
        )
        trainer.fit(module)
        results = trainer.validate(module, verbose=False)
        trainer.fit_loop.max_epochs = 3
        trainer.fit(module)
        results += trainer.test(module, verbose=False)
        if rank() == 0:  # No hook is left that would wait for the other rank.
            module.loss(module.data[:2]).backward()
            assert module.net.head.bias.grad.any()
        fitted(strategy, module.float().double())
        return fitted(None, module), results

    (ours, results), (theirs, expected) = story(FORWARD | STAGE_2), story(None)
    assert_same_weights(ours, theirs)
    torch.testing.assert_close(results, expected)


@on_ranks(2)
def test_a_callback_may_replace_the_optimizer(tmp_path):
    def replace(trainer, module):
        if trainer.current_epoch == 0:
            trainer.strategy.setup_optimizers(trainer)
            trainer.save_checkpoint(tmp_path / "between.ckpt", weights_only=False)
        elif trainer.current_epoch == 1:
            trainer.optimizers = [OPTIMIZERS["adam"](module.parameters())]

    compare([MODES["stage1"], OVERLAP], callbacks=[hooks(on_train_epoch_end=replace)], max_epochs=3)


class Skipping(Regression):
    def training_step(self, batch, index):
        return None if index in (1, 4) else self.loss(batch)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*returned `None`")
@pytest.mark.parametrize("window", [1, 2])
def test_one_device_where_a_step_may_return_none(window):
    options = {"accumulate_grad_batches": window}
    with one_device():
        compare([OVERLAP], Skipping, "auto", **options)
        compare([{}, FORWARD, STAGE_2 | SCALED], Skipping, "auto", gradient_clip_val=0.3, **options)


class OwnBackward(Regression):
    def backward(self, loss):
        LightningModule.backward(self, 2 * loss)


class Sharing(Adversaries):
    def configure_optimizers(self):
        return OPTIMIZERS["sgd"](self.parameters()), OPTIMIZERS["sgd"](self.critic.parameters())


class Ignoring(Regression):
    _ddp_params_and_buffers_to_ignore = ("net.head.bias",)


@on_ranks(2)
def test_what_ddp_is_told_to_ignore_stays_each_ranks_own():
    expected = fitted(None, Ignoring())
    assert_same_weights(fitted(STAGE_2, Ignoring()), expected)
    assert not torch.equal(*everyones(expected.net.head.bias.detach()))


BY_VALUE = {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"}


class LogsNorms(Regression):
    def on_before_optimizer_step(self, optimizer):
        self.norms = grad_norm(self, 2)


@on_ranks(2)
def test_clipping_by_value_and_lightnings_grad_norm_on_a_consumed_grad():
    options = BY_VALUE | {"gradient_clip_val": 0.02, "accumulate_grad_batches": 2}
    module, expected = (fitted(strategy, LogsNorms(), **options) for strategy in (FAST, None))
    assert_same_weights(module, expected)
    torch.testing.assert_close(module.norms, expected.norms)


class TensorParallel(Regression):
    def configure_model(self):
        parallelize_module(self.net.first, mesh(2), ColwiseParallel())


REFUSALS = {
    "has split the model": ({}, TensorParallel, {}),
    "set accumulate_grad_batches=2": ({"accumulate": {"steps": 2}}, Regression, {}),
    "saves the first one's weights": ({"local_sgd": {"steps": 4}}, Regression, {}),
    "set gradient_clip_val=2.0": ({"clip": {"max_norm": 2}}, Regression, {"gradient_clip_val": 1}),
    "auto}`, or set gradient_clip_val=0": (OVERLAP, Regression, {"gradient_clip_val": 1}),
    "move the limit to the strategy's `clip.max_value`": (OVERLAP, Regression, BY_VALUE),
    "the GradScaler of fp16 has to check": (OVERLAP, Regression, {"plugins": [fp16(8.0)]}),
    "needs a single optimizer": (SCALED, lambda: Adversaries(True), {}),
    "Lightning's own backward()": (SCALED, OwnBackward, {}),
    "critic.weight is in several of the optimizers": ({}, lambda: Sharing(True), {}),
    "configure_optimizers() returned one as well": ({"optimizer": {"name": "sgd"}}, Regression, {}),
    "Return one from configure_optimizers()": ({}, Bare, {}),
}


@on_ranks(2)
def test_refusals_come_before_the_first_batch_and_leave_no_hook():
    for message, (strategy, make, options) in REFUSALS.items():
        module = make()
        with pytest.raises(distopt.StrategyError, match=re.escape(message)):
            fitted(strategy, module, callbacks=[hooks(on_fit_start=lambda *_: pytest.fail())], **options)
        assert not set(wrapped.WRAPPED) & set(map(id, module.parameters()))


@on_ranks(2)
@runs("docs/frameworks.md", code="trainer.fit(module)")
def test_the_example(code, tmp_path):
    code = code.replaced({"devices=2": "devices=2, **options"})
    options = {"accelerator": "cpu", "plugins": [Started()], "max_epochs": 2, "logger": False}
    module = code.python(tmp_path, module=Regression(), options=options)["module"]
    assert_same_weights(module, fitted(None, Regression(), gradient_clip_val=1.0, accumulate_grad_batches=4))


@pytest.mark.slow
@on_ranks(2)
@runs("docs/frameworks.md", command="launch/train_lightning.py")
@pytest.mark.filterwarnings("ignore:Checkpoint directory .* exists and is not empty")
def test_the_script_learns_and_resumes(command, tmp_path):
    """In the pool, shown to Lightning as ranks that run already: its own would import it for 20 seconds."""
    _, script, *arguments = command.text.split()

    def train(epochs):
        argv = [script, *arguments, f"--epochs={epochs}", "--batches=20", f"--root={tmp_path}"]
        with mock.patch("sys.argv", argv), mock.patch.dict(os.environ, LOCAL_RANK=str(rank())):
            return runpy.run_path(str(ROOT / script))["trainer"]

    first, second = train(1), train(2)
    assert (first.global_step, second.global_step) == (10, 20) and second.ckpt_path is not None
    # Guessing among some 90 characters gives 4.5.
    assert second.callback_metrics["held_out"] < min(first.callback_metrics["held_out"], 3.4)
