"""Loads of only the weights or of only what fits, and saves without the frozen base."""

import copy
import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import distopt
from distopt import CheckpointError
from distopt.checkpoint import files
from distopt.checkpoint.digests import digests
from tests.checkpoint.runs import MASTERS, SETUPS, SHARDED, Run, Zoo, assert_identical, barrier
from tests.checkpoint.test_format import command
from tests.places import own_device
from tests.ranks import on_devices, on_ranks, rank
from tests.runtime.oracle import STAGE_2, everyones, held
from tests.split.layouts import LAYOUTS, Model, build


def net(classes=3, seed=0, head="head", dtype=torch.float64):
    torch.manual_seed(seed)
    model = nn.Sequential()
    model.add_module("body", nn.Linear(70, 70))
    model.add_module(head, nn.Linear(70, classes))
    return model.to(own_device(), dtype)


def train(model, optimizer, steps=2):
    for step in range(steps):
        x = torch.arange(140.0).view(2, 70).add(step).cos().to(next(model.parameters()))
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return copy.deepcopy(model.state_dict())


@on_devices(2)
def test_without_an_optimizer_one_rank_alone_loads_the_model_and_reads_no_state(tmp_path):
    first = Run(**SETUPS["masters"]).train()
    path, expected = first.save(tmp_path), first.everything()["model"]
    state = [s for s in manifest_sections(path) if s.stop - s.start > 5000][-1]
    barrier()
    if rank() == 1:
        data = bytearray((path / state.file).read_bytes())
        data[state.start + 100] ^= 1
        (path / state.file).write_bytes(data)
        loaded = distopt.load(path, model := Zoo(complex_=False))
        assert (
            loaded.extra == first.scheduler.state_dict() and not loaded.missing_keys + loaded.unexpected_keys
        )
        torch.testing.assert_close(dict(model.state_dict()), expected, check_dtype=False, rtol=0, atol=0)
    barrier()
    with pytest.raises(CheckpointError, match="was altered"):
        first.load(path)


def manifest_sections(path):
    from distopt.checkpoint.manifest import read_manifest

    return files.Files(path, read_manifest(path).files, None).checkable()


KINDS = {"adamw": torch.optim.AdamW, "rmsprop": torch.optim.RMSprop}


@on_devices(3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("head", ["head", "other"])
def test_after_a_new_head_the_rest_goes_on_as_in_torch(head, kind, tmp_path):
    def both(model, lr):
        reference = copy.deepcopy(model)
        optimizer = distopt.wrap(model, KINDS[kind](model.parameters(), lr=lr), STAGE_2)
        return (model, optimizer), (reference, KINDS[kind](reference.parameters(), lr=lr))

    (first, plain), (second, expected) = both(net(), 0.01), both(net(5, 1, head), 0.5)
    for run in (first, plain):
        train(*run)
    path = distopt.save(tmp_path, *first)
    with pytest.raises(CheckpointError, match=r"head\.(weight|bias).*strict=False"):
        distopt.load(path, *second)
    loaded = distopt.load(path, *second, strict=False)
    for found, name in ((loaded.missing_keys, head), (loaded.unexpected_keys, "head")):
        parts = itertools.product(("", "optimizer.state."), ("weight", "bias"))
        assert sorted(found) == sorted(f"{prefix}{name}.{part}" for prefix, part in parts)
    expected[0].body.load_state_dict(plain[0].body.state_dict())
    expected[1].param_groups[0]["lr"] = 0.01
    for ours, theirs in zip(expected[0].body.parameters(), plain[0].body.parameters(), strict=True):
        expected[1].state[ours] = plain[1].state[theirs]
    torch.testing.assert_close(train(*second), train(*expected))


@on_ranks(2)
def test_new_groups_keep_their_options_and_their_members_get_their_state(tmp_path):
    def start(*groups, kind=torch.optim.AdamW):
        model = net()
        own = [{"params": list(model.get_submodule(name).parameters()), "lr": lr} for name, lr in groups]
        return model, distopt.wrap(model, kind(own), SHARDED)

    def rates(run):
        return [group["lr"] for group in run[1].param_groups]

    whole, body = start(("", 0.01)), start(("body", 0.02))
    paths = [train(*run) and distopt.save(tmp_path, *run) for run in (whole, body)]
    split = start(("head", 0.3), ("body", 0.4))
    loaded = distopt.load(paths[0], *split, strict=False)
    assert loaded.missing_keys == ["optimizer.param_groups.0", "optimizer.param_groups.1"]
    assert loaded.unexpected_keys == ["optimizer.param_groups.0"] and rates(split) == [0.3, 0.4]
    for name, param in split[0].named_parameters():
        assert_identical(
            *copy.deepcopy((split[1].state[param], whole[1].state[whole[0].get_parameter(name)]))
        )
    before = copy.deepcopy(split[1].state[split[0].head.weight])
    loaded = distopt.load(paths[1], *split, strict=False)
    assert rates(split) == [0.3, 0.02] and not loaded.unexpected_keys
    assert_identical(copy.deepcopy(split[1].state[split[0].head.weight]), before)
    other = start(("", 0.5), kind=torch.optim.SGD)
    assert len(distopt.load(paths[0], *other, strict=False).missing_keys) == 5 and rates(other) == [0.5]
    assert_identical(other[0].state_dict(), whole[0].state_dict())
    train(*other)
    assert other[1].last_step.update_count == 2


class Quantized(nn.Linear):
    """Its state dict has entries that it does not load, as that of bitsandbytes' 4-bit layer has."""

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "weight.absmax"] = self.weight.detach().abs()


def adapted(seed=0, base=0, strategy=STAGE_2, all_in_optimizer=False):
    model = net(seed=seed)
    torch.manual_seed(base)
    model.body = Quantized(70, 70, dtype=torch.float64).to(own_device()).requires_grad_(False)
    params = model.parameters() if all_in_optimizer else model.head.parameters()
    return model, distopt.wrap(model, torch.optim.AdamW(params), strategy)


def size(path):
    return sum(file.stat().st_size for file in path.iterdir())


@on_devices(2)
@pytest.mark.parametrize("all_in_optimizer", [False, True])
def test_a_checkpoint_without_the_base_resumes_on_the_same_base_only(all_in_optimizer, tmp_path):
    first, second, third = (
        adapted(*seeds, all_in_optimizer=all_in_optimizer) for seeds in ((0, 0), (1, 0), (1, 1))
    )
    train(*first)
    whole, path = (distopt.save(tmp_path, *first, frozen=frozen, keep=1) for frozen in (True, False))
    assert size(whole) - size(path) > 2 * 70 * 70 * 8
    assert "lack the 3 frozen" in command("export", path, tmp_path / f"out{rank()}", "--safetensors")
    assert "Pass an empty folder" in command(
        "export", path, tmp_path / f"out{rank()}", "--safetensors", expect=1
    )
    expected, before = train(*first), copy.deepcopy(third[0].state_dict())
    distopt.load(path, *second)
    assert_identical(train(*second), expected)
    for optimizer in (third[1], None):
        with pytest.raises(CheckpointError, match=r"other values of body\.weight.*the same base"):
            distopt.load(path, third[0], optimizer)
    assert_identical(third[0].state_dict(), before)
    assert "body.weight" in distopt.load(path, third[0], strict=False).missing_keys
    distopt.load(whole, *third)
    assert_identical(train(*third), expected)
    newest = distopt.save(tmp_path, *second, frozen=False, keep=1)
    assert sorted(tmp_path.glob("checkpoint-*")) == [whole, newest]


def thaw(model, optimizer):
    model.body.weight.requires_grad_(True)
    train(model, optimizer)
    model.body.weight.requires_grad_(False)


def merge(model, optimizer):
    model.body.weight.data += 0.01


def edit_one(model, optimizer):
    model.body.weight.data[3, 5] += 0.01


@on_ranks(2)
@pytest.mark.parametrize("change", [thaw, merge, edit_one])
def test_a_frozen_weight_that_the_run_has_changed_is_saved_from_then_on(change, tmp_path):
    run = adapted(all_in_optimizer=True)
    train(*run)
    change(*run)
    for frozen in (False, True, False):
        path, expected = distopt.save(tmp_path, *run, frozen=frozen), train(*run)
        distopt.load(path, *(run := adapted(seed=1, all_in_optimizer=True)))
        assert_identical(train(*run), expected)
    assert "left out:   1 frozen" in command("inspect", path)


@on_ranks(2)
def test_so_is_one_that_changes_right_after_a_resume_or_that_an_earlier_optimizer_has_trained(tmp_path):
    run = adapted()
    train(*run)
    distopt.load(distopt.save(tmp_path, *run, frozen=False), *(run := adapted(seed=1)))
    merge(*run)
    (model := net()).body.requires_grad_()
    train(model, earlier := distopt.wrap(model, torch.optim.AdamW(model.parameters())))
    earlier.close()
    model.body.requires_grad_(False)
    fresh, makers = (
        net(seed=2),
        lambda own: (own, distopt.wrap(own, torch.optim.AdamW(own.head.parameters()))),
    )
    fresh.body.requires_grad_(False)
    for saving, loading in ((run, adapted(seed=2)), (makers(model), makers(fresh))):
        expected = train(*saving)
        distopt.load(distopt.save(tmp_path, *saving, frozen=False), *loading)
        assert_identical(loading[0].state_dict(), expected)


@on_ranks(2)
def test_frozen_weights_that_differ_between_ranks_are_saved(tmp_path):
    first, second = (adapted(seed, base=seed + rank(), strategy={"unshared": ["body.*"]}) for seed in (0, 5))
    distopt.load(distopt.save(tmp_path, *first, frozen=False), *second)
    assert_identical(second[0].state_dict(), first[0].state_dict())


@on_devices(4)
def test_a_digest_is_the_same_in_every_layout():
    expected = digests(build(Model).state_dict())
    assert expected != digests(build(Model, seed=1).state_dict())
    for split, _ in LAYOUTS.values():
        split(model := build(Model))
        assert digests(model.state_dict()) == expected


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex128]
)
def test_a_digest_tells_any_bit_and_any_swap_but_not_the_memory_order(dtype):
    torch.manual_seed(0)
    tensor = torch.randperm(24).view(2, 3, 2, 2).to(dtype)
    others = [
        tensor.flip(0),
        tensor.transpose(2, 3),
        tensor.view(6, 4),
        *([] if dtype == torch.uint8 else [-tensor]),
    ]
    for position in range(0, tensor.nbytes, 3):
        others.append(tensor.clone())
        others[-1].view(-1).view(torch.uint8)[position] ^= 128
    found = digests(dict(enumerate([tensor, tensor.to(memory_format=torch.channels_last), *others])))
    assert found[0] == found[1] and len(set(found.values())) == len(others) + 1


@on_ranks(2)
@pytest.mark.parametrize("stages", [{"ema": True}, {"compress": {"weights": "int8"}}, MASTERS], ids=str)
@pytest.mark.parametrize("way", ["checkpoint", "state dict"])
def test_row_wise_adagrad_resumes_without_a_stage(way, stages, tmp_path):
    def start(strategy):
        model = net(dtype=torch.bfloat16)
        return model, distopt.wrap(model, distopt.optim.RowWiseAdagrad(model.parameters(), lr=0.1), strategy)

    first, second = start(STAGE_2 | stages), start(STAGE_2)
    train(*first)
    if way == "checkpoint":
        distopt.load(distopt.save(tmp_path, *first), *second)
    else:
        second[1].load_state_dict(copy.deepcopy(first[1].state_dict()))
    sums = [run[1].state[run[0].body.weight]["sum"].clone() for run in (first, second)]
    assert torch.equal(*sums) and sums[0].all() and len(held(second[1])) == 4


@on_ranks(2)
def test_torch_reads_tied_weights_which_are_stored_once(tmp_path):
    model = nn.Sequential(nn.Linear(200, 200, bias=False), nn.Linear(200, 200, bias=False))
    model[1].weight = model[0].weight
    path = distopt.save(tmp_path, model, distopt.wrap(model, torch.optim.SGD(model.parameters())))
    target = {"model": {name: torch.zeros(200, 200) for name in model.state_dict()}}
    dcp.load(target, checkpoint_id=path)
    assert_identical(target["model"], dict(model.state_dict()))
    assert max(everyones(size(path))) < 1.1 * model[0].weight.nbytes
