"""Models whose state dicts are not their parameters, optimizers with odd state, and shared roots."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import distopt
from distopt.checkpoint.offline import Opened
from distopt.cli.checkpoint import checkpoint
from tests.checkpoint.runs import MASTERS, SHARDED, assert_identical
from tests.ranks import on_ranks, rank

LOCAL = {"local_sgd": {"steps": 4}}


class Loose(torch.optim.Optimizer):
    """Keeps a sum in its state, under a key that is no parameter, and a count in its groups."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["step"] = group.get("step", 0) + 1
        self.state["sum"] = self.state.get("sum", 0) + sum(p.grad.square().sum() for p in group["params"])
        for param in group["params"]:
            param.sub_(param.grad / self.state["sum"].sqrt(), alpha=group["lr"] / group["step"])


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


def start(model, kind=torch.optim.Adam, strategy=SHARDED):
    return model, distopt.wrap(model, kind(model.parameters()), strategy)


def weights(model):
    return copy.deepcopy(dict(model.state_dict()))


def train(model, optimizer, updates=3):
    for step in range(updates):
        data = torch.randn(4, 8, generator=torch.Generator().manual_seed(10 * step + rank()))
        model(data.to(model[2].weight.dtype)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


@on_ranks(2)
def test_parameters_that_the_state_dict_renames_are_still_parameters(tmp_path):
    def recomputing(seed):
        model = net(seed)
        model[0] = checkpoint_wrapper(model[0])
        return model

    first = start(recomputing(0), strategy=LOCAL)
    train(*first)
    path = distopt.save(tmp_path, *first)
    wrapped, plain = start(recomputing(1)), start(net(2))
    for run in (wrapped, plain):
        distopt.load(path, *run)
        run[1].check_replicas()
    assert_identical(train(*wrapped), train(*plain))


@on_ranks(2)
def test_a_model_may_leave_its_frozen_part_out_of_its_state_dict(tmp_path):
    def drop(module, state, *_):
        del state["0.weight"]

    model = net()
    model[0].requires_grad_(False)
    model.register_state_dict_post_hook(drop)
    run = start(model)
    path, expected = distopt.save(tmp_path, *run), train(*run)
    distopt.load(path, *run)
    assert_identical(train(*run), expected)


@on_ranks(1)
def test_a_key_that_the_model_gives_and_does_not_take_is_an_error_if_it_has_changed(tmp_path):
    def rename(module, state, *_):
        state["other"] = state.pop("0.weight").clone()

    run = start(net())
    run[0].register_state_dict_post_hook(rename)
    distopt.load(path := distopt.save(tmp_path, *run), *run)
    train(*run)
    with pytest.raises(distopt.CheckpointError, match="does not take other"):
        distopt.load(path, *run)


@on_ranks(2)
def test_parameters_outside_the_wrapped_module_are_not_taken_for_replicas(tmp_path):
    model, optimizer = start(net())
    whole = nn.ModuleDict({"wrapped": model, "own": net(5 + rank())})
    expected = weights(whole)
    distopt.load(distopt.save(tmp_path, whole, optimizer), whole, optimizer)
    assert_identical(weights(whole), expected)


@on_ranks(2)
def test_state_for_no_parameter_is_each_ranks_own_under_local_sgd(tmp_path):
    first = start(net(), Loose, LOCAL)
    fresh, early = distopt.save(tmp_path, *first), train(*first)
    later, late = distopt.save(tmp_path, *first), train(*first)
    second = start(net(1), Loose, LOCAL)
    for path, expected in ((later, late), (fresh, early)):
        distopt.load(path, *second)
        assert_identical(train(*second), expected)
    together = start(net(1), Loose, {})
    distopt.load(later, *together)
    train(*together)
    together[1].check_replicas()


@on_ranks(1)
def test_state_for_no_parameter_comes_from_torch_optim_and_is_exported(tmp_path):
    model = net()
    plain = Loose(model.parameters())
    train(model, plain)
    run = start(copy.deepcopy(model), Loose, {})
    run[1].load_state_dict(plain.state_dict())
    torch.testing.assert_close(train(*run), train(model, plain))
    torch.testing.assert_close(run[1].state_dict()["state"]["sum"], plain.state["sum"])
    _, file = Opened(distopt.save(tmp_path / "root", *run)).export(tmp_path / "out")
    torch.testing.assert_close(torch.load(file, weights_only=True)["state"]["sum"], plain.state["sum"])


@on_ranks(2)
def test_a_count_in_the_groups_passes_through_torchs_distributed_checkpoint(tmp_path):
    first, second = start(net(), Loose, {}), start(net(1), Loose, {})
    train(*first)
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=tmp_path)
    target = dict(zip("mo", get_state_dict(*second), strict=True))
    dcp.load(target, checkpoint_id=tmp_path)
    set_state_dict(*second, model_state_dict=target["m"], optim_state_dict=target["o"])
    assert_identical(train(*second), train(*first))


@on_ranks(2)
@pytest.mark.parametrize("way", ["load", "load_state_dict"])
def test_an_unknown_optimizers_state_is_cast_when_masters_are_turned_off(way, tmp_path):
    first = start(net().bfloat16(), torch.optim.NAdam, MASTERS)
    second = start(net().bfloat16(), torch.optim.NAdam, {})
    train(*first)
    if way == "load":
        distopt.load(distopt.save(tmp_path, *first), *second)
    else:
        second[1].load_state_dict(first[1].state_dict())
    before, after = (optimizer.state[model[0].weight] for model, optimizer in (first, second))
    assert_identical(after["exp_avg"], before["exp_avg"].bfloat16())
    assert_identical(after["mu_product"], before["mu_product"])
    train(*second)


@on_ranks(2)
@pytest.mark.parametrize("blocking", [True, False])
def test_two_optimizers_that_share_a_root_leave_each_others_checkpoints(blocking, tmp_path):
    runs = [start(net()), start(nn.Sequential(nn.Linear(3, 3)))]
    for _ in range(2):
        saves = [distopt.save(tmp_path, *run, keep=1, blocking=blocking) for run in runs]
    paths = [save if blocking else save.wait() for save in saves]
    assert sorted(tmp_path.iterdir()) == paths
    for path, run in zip(paths, runs, strict=True):
        distopt.load(path, *run)


@on_ranks(1)
def test_keep_removes_checkpoints_from_before_a_group_was_added(tmp_path):
    model = net()
    optimizer = distopt.wrap(model, torch.optim.Adam(model[0].parameters()))
    distopt.save(tmp_path, model, optimizer)
    optimizer.add_param_group({"params": list(model[2].parameters())})
    path = distopt.save(tmp_path, model, optimizer, keep=1)
    assert list(tmp_path.iterdir()) == [path]


@on_ranks(1)
def test_inspect_of_a_root_fails_if_its_newest_checkpoint_is_truncated(tmp_path):
    run = start(net())
    distopt.save(tmp_path, *run)
    (distopt.save(tmp_path, *run) / "__0_0.distcp").write_bytes(b"")
    result = CliRunner().invoke(checkpoint, ["inspect", str(tmp_path)])
    assert result.exit_code and "has 0 bytes" in f"{result.output}{result.exception}"


@on_ranks(2)
@pytest.mark.parametrize("way", ["save", "state_dict"])
def test_momentum_that_is_paused_at_the_save_is_kept(way, tmp_path):
    runs = first, second = [start(net(seed), torch.optim.SGD) for seed in range(2)]
    first[1].param_groups[0]["momentum"] = 0.9
    train(*first)
    first[1].param_groups[0]["momentum"] = 0
    if way == "save":
        distopt.load(distopt.save(tmp_path, *first), *second)
    else:
        second[0].load_state_dict(first[0].state_dict())
        second[1].load_state_dict(first[1].state_dict())
    for _, optimizer in runs:
        optimizer.param_groups[0]["momentum"] = 0.9
    torch.testing.assert_close(train(*second), train(*first), rtol=0, atol=0)
