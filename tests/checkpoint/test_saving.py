"""A save is published whole or not at all, in the foreground or the background."""

import argparse
import errno
import io
import os
import signal
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from upath import UPath

import distopt
from distopt import CheckpointError
from distopt.checkpoint import folder, places, saving
from distopt.checkpoint.offline import Opened
from tests.checkpoint.runs import SETUPS, SHARDED, Run, Zoo, assert_identical, barrier
from tests.ranks import on_ranks, rank, run
from tests.runtime.oracle import FORWARD, OVERLAP, Pair, build, everyones, loss_of


def names(root):
    barrier()
    return sorted(os.listdir(root))


def full_disk(patch, name, room):
    """Files whose name starts with `name` take only so many bytes."""

    class Full:
        def __init__(self, file):
            self.file = file

        def __getattr__(self, attribute):
            return getattr(self.file, attribute)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.file.close()

        def write(self, data):
            if self.file.tell() + len(data) > room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return self.file.write(data)

    def open_(path, mode):
        file = Path(path).open(mode)  # noqa: SIM115
        return Full(file) if Path(path).name.startswith(name) else file

    patch.setattr(places, "open", open_, raising=False)


@on_ranks(2)
def test_keep_leaves_the_newest_and_whatever_is_not_a_checkpoint(tmp_path):
    pair, root = Pair(SHARDED), tmp_path / "new" / "folder"
    assert distopt.latest(root) is None
    barrier()
    first = distopt.save(str(root), pair.model, pair.optimizer)
    (root / "checkpoint-000000/mine").mkdir(parents=True, exist_ok=True)
    (root / "notes").touch()
    pair.train(1)
    distopt.save(root, pair.model, pair.optimizer, keep=2)
    # Newest means last saved, also after a step back.
    distopt.load(first, pair.model, pair.optimizer)
    last = distopt.save(root, pair.model, pair.optimizer, keep=2)
    assert names(root) == ["checkpoint-000000", "checkpoint-000002", "checkpoint-000003", "notes"]
    assert distopt.latest(root) == last == root / "checkpoint-000003"


@on_ranks(2)
@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("file", ["__1_0.distcp", ".metadata"])
def test_a_full_disk_fails_every_rank_and_keeps_the_previous_checkpoint(file, blocking, tmp_path):
    first = Run().train(1)
    good, expected = first.save(tmp_path), first.everything()
    with pytest.MonkeyPatch.context() as patch:
        full_disk(patch, file, room=6000)
        with pytest.raises(CheckpointError, match=rf"On rank \d: .*No space left on device.*{file}"):
            first.train(1).save(tmp_path, keep=1, blocking=blocking).wait()
    assert names(tmp_path) == [good.name, "checkpoint-000002"]
    assert not any(file.stat().st_size for file in (tmp_path / "checkpoint-000002").iterdir())
    first.load(distopt.latest(tmp_path))
    assert_identical(first.everything(), expected)
    result = first.train(1).save(tmp_path, keep=1, blocking=blocking)
    assert [(result if blocking else result.wait()).name] == names(tmp_path) == ["checkpoint-000003"]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_while_saving_leaves_the_previous_checkpoint(victim, tmp_path):
    def die():
        first = Run().train(1)
        first.save(tmp_path)
        expected = everyones(first.everything()["model"])[0]
        if rank() == victim:
            # The first rank dies with everything written, and the second before it writes anything.
            module, name = (saving, "write_parts") if victim else (folder, "publish")
            setattr(module, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(distopt.CommunicationError, match="to save a checkpoint"):
            first.train(1).save(tmp_path, keep=1)
        return expected

    def resume():
        second = Run(seed=1)
        second.load(distopt.latest(tmp_path))
        assert_identical(second.everything()["model"], expected)
        second.save(tmp_path)
        assert names(tmp_path) == ["checkpoint-000001", "checkpoint-000003"]

    expected = run(2, die, may_die=[victim])[1 - victim]
    run(1, resume)


def test_everything_is_on_the_disk_before_it_is_published_and_old_ones_go_after(tmp_path, monkeypatch):
    pair, events = Pair(), []
    distopt.save(tmp_path, pair.model, pair.optimizer)
    fsync, unlink = os.fsync, Path.unlink
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd)[1::5]), fsync(fd)))
    monkeypatch.setattr(Path, "unlink", lambda file: (events.append(file), unlink(file)))
    path = distopt.save(tmp_path, pair.model, pair.optimizer, keep=1)
    # By inode and size: a file was synced once all of it had left Python's buffer.
    published = events.index((path / "manifest.json").stat()[1::5])
    assert {(path / name).stat()[1::5] for name in (".metadata", "__0_0.distcp")} <= set(events[:published])
    assert tmp_path.stat().st_ino in [inode for inode, _ in events[:published]]
    assert events[published - 1][0] == events[published + 1][0] == path.stat().st_ino
    removed = [event for event in events[published:] if isinstance(event, Path)]
    assert removed[0].parent == path and removed[1] == tmp_path / "checkpoint-000001/manifest.json"


@on_ranks(2)
@pytest.mark.parametrize("setup", ["forward", "unknown-masters"])
def test_a_background_save_is_a_snapshot_and_training_goes_on_meanwhile(setup, tmp_path):
    first, trained, write = Run(**SETUPS[setup]).train(), threading.Event(), saving.write_parts
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(saving, "write_parts", lambda *args: trained.wait(60) and write(*args))
        pending = first.save(tmp_path, blocking=False)
        expected = first.train().everything()
        assert not pending.done() and folder.newest(tmp_path) is None
        barrier()
        trained.set()
        assert pending.wait() == pending.path == distopt.latest(tmp_path) and pending.done()
    second = Run(**SETUPS[setup], seed=1)
    second.load(pending.path)
    assert_identical(second.train().everything(), expected)


@on_ranks(2)
def test_background_saves_follow_each_other_and_close_waits_for_the_last(tmp_path):
    first = Run()
    for _ in range(3):
        pending = first.train(1).save(tmp_path, blocking=False, keep=2)
    first.optimizer.close()
    assert pending.done() and names(tmp_path) == ["checkpoint-000002", "checkpoint-000003"]


@on_ranks(2)
@pytest.mark.parametrize("then", ["save", "load", "close"])
def test_a_background_failure_that_nobody_waits_for_surfaces_on_every_rank(then, tmp_path):
    first = Run()
    good = first.save(tmp_path)
    calls = {
        "save": lambda: first.save(tmp_path),
        "load": lambda: first.load(good),
        "close": first.optimizer.close,
    }
    with pytest.MonkeyPatch.context() as patch:
        full_disk(patch, "__1", room=0)
        first.save(tmp_path, blocking=False)
        with pytest.raises(CheckpointError, match=r"background save.*No space left"):
            calls[then]()
    calls[then]()


@on_ranks(2)
def test_a_save_inside_a_window_raises_on_every_rank_and_names_flush(tmp_path):
    pair = Pair(SHARDED | {"accumulate": {"steps": 3, "reduce": "last"}})
    good = distopt.save(tmp_path, pair.model, pair.optimizer)
    if rank() == 1:
        loss_of(pair.model, 0).backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
        with pytest.raises(CheckpointError, match=r"flush\(\)"):
            pair.optimizer.state_dict()
    for call, path in ((distopt.save, tmp_path), (distopt.load, good)):
        with pytest.raises(CheckpointError, match=r"On rank 1: An accumulation window is open.*flush\(\)"):
            call(path, pair.model, pair.optimizer)
    pair.optimizer.flush()
    pair.follow([loss_of(pair.reference, 0)])
    pair.check()
    distopt.save(tmp_path, pair.model, pair.optimizer)


@on_ranks(2)
@pytest.mark.parametrize("strategy", [SHARDED, OVERLAP, FORWARD], ids=["kept", "overlap", "forward"])
def test_a_save_between_backward_and_step_raises(strategy, tmp_path):
    pair = Pair(strategy)
    loss_of(pair.model, rank()).backward()
    with pytest.raises(CheckpointError, match=r"step\(\)"):
        distopt.save(tmp_path, pair.model, pair.optimizer)
    pair.optimizer.step()
    distopt.save(tmp_path, pair.model, pair.optimizer)  # `.grad` may still be set.
    pair.follow(loss_of(pair.reference, other) for other in range(2))
    pair.check()


def test_home_is_expanded_and_a_background_save_keeps_its_path_after_chdir(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    pair = Pair()
    assert distopt.save("~/runs", pair.model, pair.optimizer) == tmp_path / "runs/checkpoint-000001"
    pending = distopt.save("runs", pair.model, pair.optimizer, blocking=False)
    monkeypatch.chdir("runs")
    assert pending.wait() == distopt.latest("~/runs") == distopt.latest(f"file://{tmp_path}/runs")
    distopt.load("~/runs/checkpoint-000002", pair.model, pair.optimizer)
    pair.optimizer.close()


def test_a_url_that_became_a_local_path_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pair, url = Pair(), "s3://bucket/run"
    for path in (Path(url), os.path.normpath(url), Path(url).absolute(), Path(f"simplecache::{url}")):
        for call in (distopt.save, distopt.load, lambda path, *_: distopt.latest(path)):
            with pytest.raises(CheckpointError, match="Pass the URL as a string"):
                call(path, pair.model, pair.optimizer)
    assert names(tmp_path) == []
    assert distopt.save(tmp_path / "run:" / "12:30", pair.model, pair.optimizer).exists()


@pytest.mark.parametrize("url", ["memory://runs/a", "s3://bucket/run"])
def test_a_urls_path_in_the_extras_is_refused_with_the_remedy(url, tmp_path):
    pair = Pair()
    with pytest.raises(CheckpointError, match=r"`extra` cannot hold a UPath.*str\(path\)"):
        distopt.save(tmp_path, pair.model, pair.optimizer, extra={"last": UPath(url)})


def test_keep_removes_a_link_to_a_checkpoint_and_leaves_what_it_points_to(tmp_path):
    pair, root = Pair(), tmp_path / "root"
    kept = distopt.save(tmp_path / "archive", pair.model, pair.optimizer)
    root.mkdir()
    (root / kept.name).symlink_to(kept)
    distopt.save(root, pair.model, pair.optimizer, keep=1)
    assert names(root) == ["checkpoint-000002"]
    distopt.load(kept, pair.model, pair.optimizer)


def test_extras_keep_paths_arguments_times_and_numpy_milestones(tmp_path):
    pair = Pair()
    scheduler = torch.optim.lr_scheduler.MultiStepLR(pair.optimizer, np.array([2, 2, 5]))
    extra = {
        "nothing": [b"", np.bytes_(b""), {b""}],
        "args": argparse.Namespace(out=Path("runs/a"), rate=np.float64(0.5), name=None),
        "times": (np.datetime64("2020-02-29T01:02:03.000000004"), np.timedelta64(3, "M")),
        "scheduler": scheduler.state_dict(),
    }
    days = np.array(["2020-02-29", "NaT"], "datetime64[D]")
    path = distopt.save(tmp_path, pair.model, pair.optimizer, extra=extra, rank_extra=days)
    loaded = distopt.load(path, pair.model, pair.optimizer)
    assert loaded.extra == extra and loaded.extra["scheduler"]["milestones"][2] == 2
    assert [time.dtype for time in loaded.extra["times"]] == [time.dtype for time in extra["times"]]
    np.testing.assert_array_equal(loaded.rank_extra, days, strict=True)


def test_every_chunk_is_an_archive_that_torch_and_zipfile_read(tmp_path):
    model = torch.nn.ParameterList(
        torch.randn(2, 3, 2, 2).to(memory_format=order)
        for order in [torch.channels_last, torch.contiguous_format] * 3
    )
    path = distopt.save(tmp_path, model, distopt.wrap(model, torch.optim.Adam(model.parameters())))
    data, index = (path / "__0_0.distcp").read_bytes(), Opened(path).reader.index
    for name, param in model.named_parameters():
        (chunk,) = index[f"model.{name}"].chunks
        archive = io.BytesIO(data[chunk.position : chunk.position + chunk.length])
        assert torch.equal(torch.load(archive), param) and zipfile.ZipFile(archive).testzip() is None
    other = torch.nn.ParameterList(torch.zeros(2, 3, 2, 2) for _ in model)
    distopt.load(path, other, distopt.wrap(other, torch.optim.Adam(other.parameters())))
    assert all(map(torch.equal, other, model))


@on_ranks(2)
def test_bad_arguments_on_one_rank_raise_on_all(tmp_path):
    pair = Pair(SHARDED)
    (tmp_path / "file").touch()
    good = {"root": tmp_path / "root", "model": pair.model, "optimizer": pair.optimizer}
    cases = [
        (1, {"keep": 0}, "`keep` is 0"),
        (1, {"keep": True}, "`keep` is True"),
        (1, {"root": None}, "The root is None"),
        (1, {"root": "nowhere://bucket/run"}, "install fsspec's package"),
        (0, {"root": tmp_path / "file" / "below"}, "Not a directory"),
        (1, {"root": tmp_path / "other"}, "Give every rank the same root"),
        (1, {"blocking": False}, "differ in `blocking`"),
        (1, {"frozen": False}, "differ in `frozen`"),
        (1, {"model": Zoo()}, r"first\.weight is not in this model"),
        (1, {"model": pair.model.state_dict()}, "Pass the model"),
        (
            0,
            {"extra": {"scheduler": torch.optim.lr_scheduler.StepLR(pair.plain, 1)}},
            "`extra` cannot.*StepLR",
        ),
        (1, {"rank_extra": lambda: 0}, "`rank_extra` cannot"),
    ]
    for culprit, bad, message in cases:
        with pytest.raises(CheckpointError, match=message):
            distopt.save(**good | (bad if rank() == culprit else {}))
    with pytest.raises(CheckpointError, match=r"Pass what distopt\.wrap\(\) returned"):
        distopt.save(tmp_path, pair.model, pair.original)
    with pytest.raises(distopt.DistoptError, match=r"not in the same call.*distopt\.save"):
        pair.optimizer.check_replicas() if rank() else distopt.save(**good)
    assert distopt.latest(tmp_path / "root") is None
    pair.train(1)
    with pytest.raises(CheckpointError, match="a checkpoint itself"):
        distopt.save(distopt.save(**good), pair.model, pair.optimizer)
    pair.optimizer.close()
    with pytest.raises(distopt.DistoptError, match="closed"):
        distopt.save(**good | {"model": build()})
