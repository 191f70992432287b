"""Lightning's own checkpoints, under `DistoptStrategy`."""

import os
import signal
from unittest import mock

import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning, ModelCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.tuner import Tuner

import distopt
from tests.integrations.lightning_runs import Regression, fitted, fp16, hooks, one_device, trainer_for
from tests.ranks import on_ranks, on_real_devices, rank, run, world
from tests.runtime.oracle import (
    FORWARD,
    MODES,
    OVERLAP,
    STAGE_2,
    assert_replicas_identical,
    assert_same_weights,
    bits,
)

FIRST = "epoch=0.ckpt"


def saving(folder, filename="{epoch}", **options):
    callback = ModelCheckpoint(folder, filename, save_top_k=-1, **options)
    return {"callbacks": [callback], "enable_checkpointing": True}


def make():
    return Regression("adamw", "step")


def assert_resumes_exactly(strategy, folder, make=make, **options):
    whole = fitted(strategy, make(), **saving(folder), **options)
    resumed = fitted(strategy, make(), folder / FIRST, **saving(folder), **options)
    assert resumed.trainer.global_step == whole.trainer.global_step
    assert bits(resumed) == bits(whole)
    return resumed


@on_real_devices(2)
@pytest.mark.parametrize("mode", ["plain", "overlap", "forward"])
def test_a_resumed_run_has_the_same_bits(mode, tmp_path):
    assert_resumes_exactly(MODES[mode], tmp_path, accumulate_grad_batches=2)


@on_real_devices(2)
def test_master_weights_and_the_loss_scale_resume(tmp_path):
    masters = FORWARD | {"precision": {"master_weights": True}}
    assert_resumes_exactly(masters, tmp_path / "bf16", precision="bf16-true")
    scaled = STAGE_2 | {"precision": {"loss_scale": {"init": 2.0**20}}}
    resumed = assert_resumes_exactly(
        scaled, tmp_path / "fp16", lambda: Regression(dtype=torch.float32), plugins=[fp16(1.0)]
    )
    assert resumed.trainer.optimizers[0].last_step.loss_scale < 2**20


@on_real_devices(2)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_switching_to_and_from_ddp(optimizer, tmp_path):
    path = None
    for epoch, strategy in enumerate([None, OVERLAP, STAGE_2, None]):
        resumed = fitted(
            strategy, Regression(optimizer, "step"), path, max_epochs=epoch + 1, **saving(tmp_path)
        )
        path = tmp_path / f"epoch={epoch}.ckpt"
    assert_same_weights(resumed, fitted(None, Regression(optimizer, "step"), max_epochs=4))


def test_another_number_of_ranks(tmp_path):
    def train(epochs, start=None):
        path = None if start is None else tmp_path / start
        return fitted(OVERLAP, make(), path, max_epochs=epochs, **saving(tmp_path)).state_dict()

    run(2, lambda: train(1))
    with one_device():
        train(2, FIRST)
        expected = fitted(None, make(), max_epochs=3).state_dict()
    for weights in run(2, lambda: train(3, "epoch=1.ckpt")):
        torch.testing.assert_close(weights, expected, rtol=1e-9, atol=1e-11)


def assert_same_checkpoint(ours, theirs):
    ours, theirs = (torch.load(path, weights_only=True) for path in (ours, theirs))
    assert ours["global_step"] == theirs["global_step"] > 0
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"])
    states = (checkpoint["optimizer_states"][0]["state"] for checkpoint in (ours, theirs))
    torch.testing.assert_close(*states, check_dtype=False)


@on_ranks(2)
def test_a_save_inside_a_window_and_one_after_fit(tmp_path):
    def story(strategy, folder):
        def save(trainer, module, outputs, batch, index):
            with torch.inference_mode():  # As Lightning validates, except over Gloo.
                trainer.save_checkpoint(folder / f"{index}.ckpt", weights_only=False)

        options = {"accumulate_grad_batches": 2, "max_epochs": 1, "limit_val_batches": 1}
        module = fitted(strategy, make(), callbacks=[hooks(on_train_batch_end=save)], **options)
        module.trainer.validate(module, verbose=False)
        module.trainer.save_checkpoint(folder / "after.ckpt", weights_only=False)

    story(None, tmp_path / "theirs")
    for mode, strategy in MODES.items():
        story(strategy, tmp_path / mode)
        for name in ("2.ckpt", "after.ckpt"):
            assert_same_checkpoint(tmp_path / mode / name, tmp_path / "theirs" / name)


@on_ranks(2)
def test_what_the_module_consolidates_expires_at_the_next_update():
    def look(trainer, module, outputs, batch, index):
        if index != 1:
            module.optimizers().consolidate_state_dict()
        whole.append(type(module.optimizers().state_dict()["state"][0]["exp_avg"]) is torch.Tensor)

    whole = []
    fitted(STAGE_2, make(), callbacks=[hooks(on_train_batch_end=look)], max_steps=3)
    assert whole == [rank() == 0, False, rank() == 0]


@on_ranks(2)
def test_slurms_requeue_signal_waits_for_the_next_batch(tmp_path):
    def interrupt(trainer, module):
        if (trainer.global_step, rank()) == (1, 1):  # Between backward and step(), on one rank.
            signal.raise_signal(signal.SIGUSR1)

    job = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "2", "SLURM_NODEID": "0", "SLURM_JOB_ID": "7"}
    job |= dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(rank()))
    scontrol = mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call", return_value=0)
    with mock.patch.dict(os.environ, job), scontrol as call:
        options = {"default_root_dir": tmp_path, "callbacks": [hooks(on_after_backward=interrupt)]}
        fitted(OVERLAP, make(), environment=SLURMEnvironment(), max_steps=4, **options)
    assert call.call_args_list == ([] if rank() else [mock.call(["scontrol", "requeue", "7"])])
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
    fitted(None, make(), max_steps=2).trainer.save_checkpoint(tmp_path / "ddp.ckpt", weights_only=False)
    assert_same_checkpoint(tmp_path / "hpc_ckpt_1.ckpt", tmp_path / "ddp.ckpt")


class Failing(Regression):
    def __init__(self, ranks):
        super().__init__("adamw")
        self.ranks = ranks

    def training_step(self, batch, index):
        if index == 2 and rank() in self.ranks:
            raise ZeroDivisionError
        return self.loss(batch)


@on_ranks(2)
def test_a_save_on_exception_also_if_only_one_rank_has_it(tmp_path):
    def fail(strategy, ranks, name):
        with pytest.raises(ZeroDivisionError if rank() in ranks else distopt.DistoptError):
            fitted(strategy, Failing(ranks), **saving(tmp_path, name, save_on_exception=True))
        return tmp_path / f"{name}.ckpt"

    expected = fail(None, (0, 1), "ddp")
    cases = [({}, (0,)), (OVERLAP, (0,)), (OVERLAP, (1,)), (FORWARD, (1,)), (FORWARD, (0, 1))]
    for index, (strategy, ranks) in enumerate(cases):
        assert_same_checkpoint(fail(strategy, ranks, str(index)), expected)


@on_ranks(2)
def test_after_an_exception_only_the_weights_can_be_saved(tmp_path):
    module, trainer = Failing((0, 1)), trainer_for(FORWARD)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(module)
    with pytest.raises(distopt.CheckpointError, match="save_on_exception"):
        trainer.save_checkpoint(tmp_path / "all.ckpt", weights_only=False)
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    expected = fitted(None, Regression("adamw"), max_steps=2).state_dict()
    torch.testing.assert_close(torch.load(tmp_path / "weights.ckpt")["state_dict"], expected)


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.first)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.first, optimizer)
        elif epoch > 1:
            self.make_trainable(module.net.first)  # Lightning restores the group, but not `requires_grad`.


def test_a_finetuning_callback_adds_a_group_and_resumes(tmp_path):
    def train(strategy, path=None):
        options = saving(tmp_path / str(world()))
        options["callbacks"].append(Thaw())
        module = fitted(strategy, Regression("adamw"), path, max_epochs=3, **options)
        assert_replicas_identical(module)
        return module.state_dict()

    with one_device():  # DDP would not average a layer that was frozen at the start.
        expected = train("auto")
    whole, resumed = run(2, lambda: (train(STAGE_2), train(STAGE_2, tmp_path / "2/epoch=1.ckpt")))[0]
    torch.testing.assert_close(whole, expected, rtol=1e-9, atol=1e-11)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


@on_ranks(2)
def test_the_learning_rate_finder_restores_its_checkpoint(tmp_path):
    def story(strategy):
        module, trainer = Regression(), trainer_for(strategy, default_root_dir=tmp_path)
        found = Tuner(trainer).lr_find(module, num_training=4, update_attr=False)
        trainer.fit(module)
        return module, found.results

    (ours, results), (theirs, expected) = story(FORWARD), story(None)
    torch.testing.assert_close(results, expected)
    assert_same_weights(ours, theirs)
