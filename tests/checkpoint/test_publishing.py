"""A save that returns can be loaded: beside other jobs, on odd file systems and on slow disks."""

import contextlib
import errno
import io
import os
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed as dist
from fsspec.implementations.memory import MemoryFileSystem
from torch import nn

import distopt
from distopt import CheckpointError
from distopt.checkpoint import files, folder, places, progress, saving
from tests.checkpoint.runs import SHARDED, Run, assert_identical, barrier
from tests.checkpoint.test_saving import names
from tests.ranks import on_ranks, rank
from tests.runtime.oracle import OPTIMIZERS, Pair, build, everyones


def job(make="adamw", model=None, strategy=None, **options):
    model = build() if model is None else model
    return model, distopt.wrap(model, OPTIMIZERS[make](model.parameters()), strategy, **options)


@on_ranks(2)
def test_of_two_jobs_in_one_root_a_save_is_refused_or_loads(tmp_path):
    run = job(process_group=[dist.new_group([one]) for one in range(2)][rank()])
    paths = []
    for number in range(25):
        barrier()
        time.sleep(0.004 * number * rank())
        try:
            paths.append(distopt.save(tmp_path, *run, extra=(rank(), number)))
        except CheckpointError as error:
            assert "job" in str(error)
        else:
            assert distopt.load(paths[-1], *run).extra == (rank(), number)
    barrier()
    assert sum(everyones(len(paths)))
    assert all(distopt.load(path, *run).extra[0] == rank() for path in paths)


@pytest.mark.parametrize("moment", ["write_parts", "write_metadata", "manifest", "published"])
def test_another_job_that_begins_at_any_moment_costs_at_most_this_save(moment, tmp_path):
    ours, theirs, paths = job(), job(), []

    def after(function, when=lambda *_: True):
        def call(*args):
            result = function(*args)
            if when(*args) and not paths:
                paths.append(None)
                paths.append(distopt.save(tmp_path, *theirs, extra="theirs"))
            return result

        return call

    patch = {
        "manifest": mock.patch.object(
            places.Disk, "put", after(places.Disk.put, lambda _, path, data: path.name == "manifest.json")
        ),
        "published": mock.patch.object(folder, "publish", after(folder.publish)),
    }.get(moment) or mock.patch.object(saving, moment, after(getattr(saving, moment)))
    refused = pytest.raises(CheckpointError, match="Another job is saving into")
    with patch, refused if moment.startswith("write") else contextlib.nullcontext():
        assert distopt.load(distopt.save(tmp_path, *ours, extra="ours"), *ours).extra == "ours"
    assert distopt.latest(tmp_path) == paths[1] and distopt.load(paths[1], *theirs).extra == "theirs"


def test_two_jobs_do_not_take_one_number(tmp_path):
    run, survey = job(), folder._survey

    def overtaken(root):
        with mock.patch.object(folder, "_survey", survey):
            earlier = survey(root)
            distopt.save(root, *job(), extra="theirs")
        return earlier

    with mock.patch.object(folder, "_survey", overtaken), pytest.raises(CheckpointError, match="Another job"):
        distopt.save(tmp_path, *run)
    assert distopt.load(distopt.latest(tmp_path), *run).extra == "theirs"


@contextlib.contextmanager
def mounted_bucket(root):
    """As Mountpoint for S3: nothing under `root` can be renamed or written twice, and no folder synced."""

    def refusing(function, code, when):
        def call(*args, **options):
            if when(*args):
                raise OSError(code, os.strerror(code))
            return function(*args, **options)

        return call

    def inside(*paths):
        return any(str(path).startswith(str(root)) for path in paths)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, refusing(getattr(os, name), errno.ENOSYS, inside))
        patch.setattr(os, "fsync", refusing(os.fsync, errno.EINVAL, os.path.isdir))
        once = refusing(open, errno.EPERM, lambda path, _: os.path.exists(path))
        patch.setattr(places, "open", once, raising=False)
        yield


@on_ranks(2)
def test_a_bucket_that_is_mounted_as_a_folder_takes_saves_and_exports(tmp_path):
    pair = Pair(SHARDED)
    with mounted_bucket(tmp_path):
        for _ in range(3):
            path = distopt.save(tmp_path / "run", pair.model, pair.optimizer, keep=2)
        distopt.export(tmp_path / "out", pair.model)
        with mock.patch("shutil.copyfileobj", side_effect=OSError), pytest.raises(CheckpointError):
            distopt.export(tmp_path / "out", pair.model)
    assert names(tmp_path / "run") == ["checkpoint-000002", "checkpoint-000003"]
    assert names(tmp_path / "out") == ["model.safetensors"]
    for saved in (path, tmp_path / "out"):
        distopt.load(saved, other := build(seed=1))
        assert_identical(other.state_dict(), pair.model.state_dict())


@on_ranks(2)
def test_a_host_that_remembers_that_the_root_was_missing_still_saves(tmp_path):
    pair, root, stat, mkdir = Pair(SHARDED), tmp_path / "root", os.stat, os.mkdir
    missing = [root] * rank()

    def cached(path, **options):
        if any(str(path).startswith(str(one)) for one in missing):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        return stat(path, **options)

    def making(path, *args):
        if path in missing:
            missing.clear()
        elif missing:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        mkdir(path, *args)

    with mock.patch.object(os, "stat", cached), mock.patch.object(os, "mkdir", making):
        assert distopt.save(root, pair.model, pair.optimizer) == distopt.latest(root)


def test_a_file_system_gets_no_option_that_it_does_not_take():
    class Choosy(MemoryFileSystem):
        protocol = "memory"
        cachable = False

        def __init__(self):
            super().__init__()

    run = job()
    with mock.patch.dict(sys.modules["fsspec.registry"]._registry, memory=Choosy):
        assert isinstance(fsspec.filesystem("memory"), Choosy)
        distopt.load(distopt.save("memory://choosy", *run), *run)


@on_ranks(2)
def test_a_disk_that_is_slow_but_moves_may_take_longer_than_the_timeout(tmp_path):
    first, add = Run(SHARDED | {"timeout_s": 1.5}).train(1), progress.Meter.add
    for call in (first.save, lambda root: first.load(distopt.latest(root))):
        delays = [0.2] * 10 * rank()

        def slowly(meter, nbytes=0, delays=delays):
            time.sleep(delays.pop() if delays else 0)
            add(meter, nbytes)

        with mock.patch.object(progress.Meter, "add", slowly):
            call(tmp_path)
        assert not delays
    first.train(1).optimizer.check_replicas()


@on_ranks(2)
@pytest.mark.parametrize(
    ("stuck", "owner", "name"),
    [(1, saving, "write_parts"), *(pytest.param(*one, marks=pytest.mark.slow) for one in [
        (0, folder, "begin"), (0, folder, "publish"), (1, files.Files, "check")])],
    ids=["write", "begin", "publish", "load"],
)  # fmt: skip
def test_a_disk_that_does_not_answer_fails_the_call_and_training_goes_on(stuck, owner, name, tmp_path):
    first, answer, ended = Run(SHARDED | {"timeout_s": 1.5}).train(1), threading.Event(), threading.Event()
    good, real = first.save(tmp_path), getattr(owner, name)

    def late(*args, **options):
        try:
            answer.wait(60)
            return real(*args, **options)
        finally:
            ended.set()

    with (
        mock.patch.object(owner, name, late if rank() == stuck else real),
        pytest.raises(CheckpointError, match=f"On rank {stuck}: .*has not answered for 1.5 s"),
    ):
        first.load(good) if name == "check" else first.save(tmp_path, keep=1)
    path, expected = first.train(1).save(tmp_path), first.everything()
    answer.set()
    assert rank() != stuck or ended.wait(30)
    barrier()
    assert distopt.latest(tmp_path) == path and good.exists()
    first.train(1).load(path)
    assert_identical(first.everything(), expected)


def with_buffer():
    (model := build()).register_buffer("more", torch.ones(1))
    return model


OTHER_RUNS = {
    "another optimizer": lambda: job("sgd"),
    "another dtype": lambda: job(model=build(dtype=torch.float32)),
    "another buffer": lambda: job(model=with_buffer()),
    "fewer parameters": lambda: (m := build(), distopt.wrap(m, torch.optim.AdamW(m.head.parameters()))),
}


@pytest.mark.parametrize("other", OTHER_RUNS)
def test_keep_leaves_what_this_run_could_not_load(other, tmp_path):
    theirs, run = distopt.save(tmp_path, *OTHER_RUNS[other]()), job()
    with pytest.raises(CheckpointError):
        distopt.load(theirs, *run)
    distopt.save(tmp_path, *job())  # As this run did before a restart.
    newest = distopt.save(tmp_path, *run, keep=1)
    assert sorted(tmp_path.iterdir()) == [theirs, newest]


@on_ranks(2)
@pytest.mark.parametrize("given", ["latest", "older"])
def test_a_run_rolls_back_during_a_background_save(given, tmp_path):
    first, write = Run().train(1), saving.write_parts
    older, states = first.save(tmp_path), {"older": first.everything()}
    with mock.patch.object(saving, "write_parts", lambda *args: time.sleep(0.3) or write(*args)):
        first.train(1).save(tmp_path, keep=1, blocking=False)
        states["latest"] = first.everything()
        first.load(distopt.latest(tmp_path) if given == "latest" else older)
    assert_identical(first.everything(), states[given])
    assert [first.save(tmp_path, keep=1).name] == names(tmp_path)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@on_ranks(2)
@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_long_calls_show_progress_on_the_first_ranks_terminal_only(stream, tmp_path):
    run, add = job(model=nn.Linear(64, 64), strategy=SHARDED | {"timeout_s": 30}), progress.Meter.add
    calls = {
        "Saving": lambda: distopt.save(tmp_path, *run),
        "Loading": lambda: distopt.load(distopt.latest(tmp_path), *run),
        "Exporting": lambda: distopt.export(tmp_path / "out", run[0]),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", shown := stream())
        distopt.save(tmp_path, *run)
        assert not shown.getvalue()
        patch.setattr(progress, "_QUIET_S", 0)
        patch.setattr("distopt.checkpoint.ranks._BEAT_S", 0.005)
        patch.setattr(progress.Meter, "add", lambda *args: time.sleep(0.02) or add(*args))
        for title, call in calls.items():
            call()
            assert (title in shown.getvalue()) == (stream is Terminal and rank() == 0)
    assert ("%" in shown.getvalue()) == (stream is Terminal and rank() == 0)


def test_keep_removes_what_the_user_has_put_into_a_checkpoint(tmp_path):
    run = job()
    (distopt.save(tmp_path, *run) / "tokenizer").mkdir()
    Path(tmp_path, "checkpoint-000001/tokenizer/vocab.json").touch()
    assert [distopt.save(tmp_path, *run, keep=1)] == list(tmp_path.iterdir())
