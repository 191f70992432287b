"""What cannot be loaded raises on every rank, says why, and changes nothing."""

import io
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from torch import nn

import distopt
from distopt import CheckpointError
from distopt.checkpoint import restoring, values
from tests.checkpoint.runs import SHARDED, Run, assert_identical, on_first_rank
from tests.ranks import on_ranks, rank
from tests.runtime.oracle import OPTIMIZERS, Net, Pair, build

SHARD = "__1_0.distcp"


def flip(file, position=None):
    data = bytearray(file.read_bytes())
    data[len(data) // 2 if position is None else position % len(data)] ^= 1
    file.write_bytes(data)


def edit_manifest(path, sign=False, **changes):
    """With `sign`, as someone would who has read the format's description."""
    fields = json.loads((path / "manifest.json").read_text()) | changes
    if sign:
        del fields["xxh3"]
        for name in fields["files"]:
            data = (path / name).read_bytes()
            fields["files"][name] = {
                "bytes": len(data),
                "sections": [[len(data), xxhash.xxh3_64_hexdigest(data)]],
            }
        text = json.dumps(fields, sort_keys=True, separators=(",", ":"))
        fields["xxh3"] = xxhash.xxh3_64_hexdigest(text.encode())
    (path / "manifest.json").write_text(json.dumps(fields))


def edit_metadata(path, edit):
    metadata = pickle.loads((path / ".metadata").read_bytes())
    edit(metadata)
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    edit_manifest(path, sign=True)


def lead_outside(metadata):
    next(iter(metadata.storage_data.values())).relative_path = "../elsewhere"


DAMAGE = [
    (lambda path: os.truncate(path / SHARD, 100), f"{SHARD} has 100 bytes"),
    (lambda path: (path / SHARD).unlink(), f"{SHARD} is missing"),
    (lambda path: flip(path / SHARD), f"{SHARD} was altered"),
    (lambda path: shutil.copy(path.parent / "checkpoint-000001" / SHARD, path), f"{SHARD} (was altered|has)"),
    (lambda path: flip(path / ".metadata"), r"\.metadata was altered"),
    (lambda path: (path / ".metadata").unlink(), r"\.metadata is missing"),
    (lambda path: os.truncate(path / "manifest.json", 50), r"manifest\.json cannot be read"),
    (lambda path: (path / "manifest.json").unlink(), r"no distopt checkpoint.*manifest\.json is missing"),
    (lambda path: (path / "manifest.json").write_text("[1]"), r"manifest\.json is not distopt's"),
    (lambda path: edit_manifest(path, world_size=3), r"manifest\.json was altered"),
    (lambda path: edit_manifest(path, files=None), r"manifest\.json was altered"),
    (lambda path: edit_manifest(path, version=99), "format 99.*Upgrade distopt"),
    (lambda path: edit_metadata(path, lead_outside), "outside the checkpoint's files"),
    (
        lambda path: edit_metadata(path, lambda data: data.state_dict_metadata["model.gain"].chunks.clear()),
        r"the parts of model\.gain do not add up",
    ),
]


@on_ranks(2)
def test_a_damaged_checkpoint_raises_on_every_rank_and_changes_nothing(tmp_path):
    first = Run()
    first.save(tmp_path)
    good = first.train(1).save(tmp_path)
    before = first.train(1).everything()
    for number, (damage, message) in enumerate(DAMAGE):
        path = tmp_path / f"copy{number}"
        on_first_rank(lambda: damage(shutil.copytree(good, path)))  # noqa: B023
        with pytest.raises(CheckpointError, match=message):
            first.load(path)
        assert_identical(first.everything(), before)
    cases = {
        r"holds checkpoints.*latest\(\)": tmp_path,
        "gives None while there is no checkpoint": None,
        r"no distopt checkpoint.*load_state_dict": good / SHARD,
        "different checkpoints": tmp_path / f"checkpoint-00000{1 + rank()}",
    }
    for message, path in cases.items():
        with pytest.raises(CheckpointError, match=message):
            first.load(path)
    assert_identical(first.everything(), before)
    first.train(1).optimizer.check_replicas()


@pytest.mark.parametrize(("method", "name"), [("stat", "__0_0.distcp"), ("open", "manifest.json")])
def test_latest_does_not_take_a_failing_disk_for_a_damaged_checkpoint(method, name, tmp_path, monkeypatch):
    pair, real = Pair(), getattr(Path, method)
    for _ in range(2):
        newest = distopt.save(tmp_path, pair.model, pair.optimizer)

    def failing(path, *args, **options):
        if path == newest / name:
            raise OSError("Input/output error")
        return real(path, *args, **options)

    monkeypatch.setattr(Path, method, failing)
    with pytest.raises(CheckpointError, match=rf"{name} cannot be read.*Input/output error.*try again"):
        distopt.latest(tmp_path)


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    pair, chance = Pair(), random.Random(0)
    path = distopt.save(tmp_path, pair.model, pair.optimizer)
    for file in sorted(path.iterdir()):
        for position in (chance.randrange(10**6) for _ in range(40)):
            flip(file, position)
            with pytest.raises(CheckpointError, match=path.name):
                distopt.load(path, pair.model, pair.optimizer)
            flip(file, position)
    distopt.load(path, pair.model, pair.optimizer)


def test_the_manifest_has_the_checksum_of_every_section(tmp_path):
    pair = Pair()
    path = distopt.save(tmp_path, pair.model, pair.optimizer)
    manifest = json.loads((path / "manifest.json").read_text())
    assert manifest["version"] == 5 and {"manifest.json", *manifest["files"]} == set(os.listdir(path))
    for name, file in manifest["files"].items():
        stream = io.BytesIO((path / name).read_bytes())
        assert [[n, xxhash.xxh3_64_hexdigest(stream.read(n))] for n, _ in file["sections"]] == file[
            "sections"
        ]
        assert stream.tell() == file["bytes"] and not stream.read()


def test_latest_passes_over_what_is_incomplete_but_not_a_newer_format(tmp_path):
    pair = Pair()
    first, second, third = (distopt.save(tmp_path, pair.model, pair.optimizer) for _ in range(3))
    unfinished = shutil.copytree(third, tmp_path / "checkpoint-000004")
    os.truncate(unfinished / "manifest.json", 50)
    (unfinished / ".unfinished-0").touch()
    (third / "__0_0.distcp").unlink()
    (second / "manifest.json").unlink()
    with pytest.warns(UserWarning, match="incomplete checkpoint"):
        assert distopt.latest(tmp_path) == first
    with pytest.raises(CheckpointError, match="Pass the root"):
        distopt.latest(first)
    edit_manifest(third, version=99)
    assert distopt.latest(tmp_path) == third


@on_ranks(2)
def test_a_model_or_optimizer_that_does_not_match_is_named_and_left_alone(tmp_path):
    def other(change=lambda model: None, make=OPTIMIZERS["adamw"], dtype=torch.float64):
        change(model := build(Net, dtype, seed=1))
        return model, distopt.wrap(model, make(list(model.parameters())), SHARDED)

    def split(params):
        return torch.optim.AdamW([{"params": params[:2]}, {"params": params[2:]}])

    pair = Pair(SHARDED, "adamw")
    pair.train(1)
    path = distopt.save(tmp_path, pair.model, pair.optimizer)
    cases = {
        r"also has extra\.bias, extra\.weight": other(lambda model: delattr(model, "extra")),
        "lacks more": other(lambda model: model.register_buffer("more", torch.ones(1))),
        r"extra\.weight is \(3, 21\).*and \(4, 21\)": other(
            lambda m: setattr(m, "extra", nn.Linear(21, 4).double())
        ),
        r"first\.weight .*float64.*float32": other(dtype=torch.float32),
        r"fit the optimizer: it also has first\.weight": other(
            make=lambda params: torch.optim.AdamW(params[1:])
        ),
        "has 1 groups, and the optimizer 2": other(make=split),
        r"first\.weight.*that of adam, and this optimizer is sgd": other(make=OPTIMIZERS["sgd"]),
        "this optimizer is RMSprop": other(make=torch.optim.RMSprop),
    }
    for message, (model, optimizer) in cases.items():
        with pytest.raises(CheckpointError, match=message + ".*pass strict=False"):
            distopt.load(path, model, optimizer)
        assert torch.equal(model.first.weight, build(Net, model.first.weight.dtype, seed=1).first.weight)
        assert not any(entry.get("step") for entry in optimizer.state.values())


def test_momentum_with_the_learning_rate_in_it_is_not_taken_for_momentum_without(tmp_path):
    sgd, lars = Pair(), Pair({"lars": True})
    lars.optimizer.load_state_dict(sgd.optimizer.state_dict())  # There is no momentum yet.
    sgd.train(1)
    lars.train(1)
    own_class = distopt.wrap(model := build(), distopt.optim.LARS(model.parameters(), momentum=0.9))
    for source, target in ((sgd, lars), (lars, sgd)):
        with pytest.raises(CheckpointError, match="`lr_in_momentum`"):
            target.optimizer.load_state_dict(source.optimizer.state_dict())
        with pytest.raises(CheckpointError, match="`lr_in_momentum`"):
            distopt.load(
                distopt.save(tmp_path, source.model, source.optimizer), target.model, target.optimizer
            )
    with pytest.raises(CheckpointError, match="`lr_in_momentum` false"):
        own_class.load_state_dict(sgd.plain.state_dict())
    Pair({"lars": {"lr_in_momentum": False}}).optimizer.load_state_dict(sgd.plain.state_dict())


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("place", ["metadata", "extra"])
def test_loading_runs_no_code_even_if_the_checksums_are_right(place, tmp_path, monkeypatch):
    def unchecked(value, what):
        torch.save(value, stream := io.BytesIO())
        return stream.getvalue()

    pair, call = Pair(), MakesAFolder(tmp_path / "ran")
    monkeypatch.setattr(values, "encode", unchecked)
    path = distopt.save(tmp_path, pair.model, pair.optimizer, extra=call if place == "extra" else None)
    if place == "metadata":
        edit_metadata(path, lambda metadata: setattr(metadata, "planner_data", call))
    pair.train(1)
    with pytest.raises(CheckpointError, match=rf"{place}.*mkdir"):
        distopt.load(path, pair.model, pair.optimizer)
    assert not (tmp_path / "ran").exists()
    pair.check()


@on_ranks(2)
def test_a_read_error_after_the_checks_leaves_an_optimizer_that_says_it_is_unusable(tmp_path):
    def fail(*_):
        raise OSError("Input/output error")

    first = Run()
    path = first.save(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        if rank() == 1:
            patch.setattr(restoring, "_own_range", fail)
        with pytest.raises(distopt.DistoptError, match=r"Input/output error|connection"):
            first.load(path)
    with pytest.raises(distopt.DistoptError, match="cannot be used or saved"):
        first.save(tmp_path)
