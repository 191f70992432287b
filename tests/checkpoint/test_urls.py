"""Checkpoints under fsspec URLs, against an S3-compatible server on loopback."""

import contextlib
import os
import re
import signal
import uuid
from collections import Counter
from unittest import mock

import fsspec
import pytest
import torch

import distopt
from distopt import CheckpointError
from distopt.checkpoint import files, folder, hub_format, manifest, saving
from distopt.checkpoint.offline import Opened
from tests.checkpoint import format_1
from tests.checkpoint.runs import Run, assert_identical, barrier
from tests.checkpoint.test_format import FIXTURE, command
from tests.launch.commands import python
from tests.ranks import rank, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


class Bucket:
    def __init__(self, endpoint):
        self.name = f"b{uuid.uuid4().hex}"
        self.root = f"s3://{self.name}/runs/a"
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def run(self, size, task, **options):
        def connected():
            with mock.patch.dict(os.environ, self.environment):
                return task()

        return run(size, connected, **options)

    def store(self):
        return fsspec.filesystem("s3", use_listings_cache=False)

    def objects(self):
        barrier()
        found = sorted(key.removeprefix(f"{self.name}/runs/a/") for key in self.store().find(self.root))
        barrier()
        return found

    def holds_only(self, number):
        files = [".metadata", "__0_0.distcp", "__1_0.distcp", "manifest.json"]
        return self.objects() == [f"checkpoint-{number:06d}/{name}" for name in files]


@pytest.fixture
def bucket(server):
    bucket = Bucket(server)
    bucket.run(1, lambda: bucket.store().mkdir(bucket.name))
    return bucket


@contextlib.contextmanager
def requests(failing=None, after=False, error=PermissionError):
    """Lists the requests, as "Operation key". Those that match fail, before they have arrived or after."""
    from aiobotocore.client import AioBaseClient

    call, seen = AioBaseClient._make_api_call, []

    async def watched(client, operation, arguments):
        seen.append(request := f"{operation} {arguments.get('Key', arguments.get('Prefix', ''))}")
        if not failing or not re.search(failing, request):
            return await call(client, operation, arguments)
        if after:
            await call(client, operation, arguments)
        raise error("request failed")

    with mock.patch.object(AioBaseClient, "_make_api_call", watched):
        yield seen


def test_a_run_resumes_and_is_inspected_and_exported(bucket):
    def save():
        assert distopt.latest(bucket.root) is None
        barrier()
        first = Run().train(1)
        first.save(bucket.root)
        path = first.train(1).save(bucket.root, keep=1, blocking=False).wait()
        assert str(path) == str(distopt.latest(bucket.root)) == f"{bucket.root}/checkpoint-000002"
        assert bucket.holds_only(2)
        saved, later = first.whole(), first.train(2).everything()
        second = Run(seed=1)
        second.load(path)
        assert_identical(second.train(2).everything(), later)
        first.optimizer.close()
        return saved

    def elsewhere():
        third = Run(seed=2)
        third.load(str(distopt.latest(bucket.root)))
        assert_identical(third.whole()["state"], saved["state"])
        assert "checksums verified" in str(command("inspect", bucket.root))
        command("export", bucket.root, f"s3://{bucket.name}/out")
        with bucket.store().open(f"{bucket.name}/out/model.pt") as stream:
            assert_identical(dict(torch.load(stream)), saved["model"])

    saved = bucket.run(2, save)[0]
    bucket.run(1, elsewhere)


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata", "manifest.json"])
def test_a_failed_upload_fails_every_rank_and_the_next_save_clears_up(name, after, bucket):
    def body():
        first = Run().train(1)
        first.save(bucket.root)
        with requests(f"PutObject .*{name}", after), pytest.raises(CheckpointError, match="request failed"):
            first.train(1).save(bucket.root, keep=1)
        # If only the reply to the manifest was lost, the checkpoint is complete, and stays.
        number = 2 if after and name == "manifest.json" else 1
        assert Opened(bucket.root).path.name == f"checkpoint-00000{number}"
        first.load(f"{bucket.root}/checkpoint-000001")
        assert first.save(bucket.root, keep=1).name == "checkpoint-000003" and bucket.holds_only(3)

    bucket.run(2, body)


def test_a_rank_that_dies_while_the_first_publishes_does_not_cost_the_checkpoint(bucket):
    def die():
        first, pids, publish = Run().train(1), [0, 0], folder.publish
        torch.distributed.all_gather_object(pids, os.getpid())
        first.save(bucket.root)

        def kill_and_publish(*arguments):
            os.kill(pids[1], signal.SIGKILL)
            publish(*arguments)

        with (
            mock.patch.object(folder, "publish", kill_and_publish),
            pytest.raises(distopt.CommunicationError),
        ):
            first.train(1).save(bucket.root, keep=1)

    def resume():
        assert bucket.holds_only(2)
        Run(seed=1).load(distopt.latest(bucket.root))

    bucket.run(2, die, may_die=[1])
    bucket.run(1, resume)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_error_after_the_old_checkpoints_have_gone_leaves_the_new_one(error, bucket):
    def body():
        first, prune = Run(), folder.prune
        first.save(bucket.root)

        def prune_and_fail(*arguments):
            prune(*arguments)
            raise error

        with mock.patch.object(folder, "prune", prune_and_fail), pytest.raises((CheckpointError, error)):
            first.save(bucket.root, keep=1)
        assert Opened(bucket.root).path.name == "checkpoint-000002"

    bucket.run(1, body)


@pytest.mark.parametrize("failing", ["List.*/checkpoint-$", "Get.*01/manifest", "Put.*01/.unfinished"])
def test_a_failure_to_remove_old_checkpoints_only_warns(failing, bucket):
    def body():
        first, prune = Run(), folder.prune
        for _ in range(2):
            first.save(bucket.root)

        def failing_prune(*arguments):
            with requests(failing, error=RuntimeError):
                prune(*arguments)

        with mock.patch.object(folder, "prune", failing_prune), pytest.warns(match="request failed"):
            path = first.save(bucket.root, keep=1)
        first.load(path)
        first.save(bucket.root, keep=1)
        assert {name.partition("/")[0] for name in bucket.objects()} == {"checkpoint-000004"}

    bucket.run(1, body)


def test_a_file_that_arrives_after_its_save_has_failed_goes_with_the_next_save(bucket):
    def body():
        first = Run()
        good = first.save(bucket.root)
        with (
            mock.patch.object(saving, "write_parts", side_effect=TimeoutError),
            pytest.raises(CheckpointError),
        ):
            first.save(bucket.root)
        bucket.store().pipe_file(f"{bucket.root}/checkpoint-000002/__1_0.distcp", b"late")
        assert Opened(bucket.root).path == good
        first.save(bucket.root, keep=1)
        assert {name.partition("/")[0] for name in bucket.objects()} == {"checkpoint-000003"}

    bucket.run(1, body)


def test_whichever_request_fails_latest_raises_and_does_not_go_back(bucket):
    def body():
        first = Run()
        for _ in range(2):
            first.save(bucket.root)
        with requests() as seen:
            distopt.latest(bucket.root)
        assert len(seen) >= 3
        for request in seen:
            failing = requests(f"^{re.escape(request)}$")
            with failing, pytest.raises(CheckpointError, match=r"request failed.*try again"):
                distopt.latest(bucket.root)
        bucket.store().rm(f"{bucket.root}/checkpoint-000002/__0_0.distcp")
        with pytest.warns(match=r"__0_0\.distcp is missing"):
            assert distopt.latest(bucket.root).name == "checkpoint-000001"

    bucket.run(1, body)


def test_more_checkpoints_and_more_ranks_take_no_more_requests(bucket):
    def count():
        first = Run()
        with requests() as saving_requests:
            path = first.save(bucket.root)
        with requests() as reading_requests:
            manifest.read_manifest(path)
        return len(saving_requests), len(reading_requests)

    counts = [bucket.run(size, count)[0] for size in (1, 1, 2)]
    assert counts[0] == counts[1] == counts[2]


def test_the_root_may_be_a_bucket_end_in_a_slash_or_look_like_a_pattern(bucket):
    def body():
        first = Run()
        neighbour = first.save(f"{bucket.root} b")
        for root in (f"s3://{bucket.name}", f"{bucket.root}/", f"{bucket.root} [b]"):
            for _ in range(2):
                path = first.save(root, keep=1)
            assert distopt.latest(root) == path and path.name == "checkpoint-000002"
            assert not path.with_name("checkpoint-000001").exists()
        first.load(neighbour)

    bucket.run(1, body)


@pytest.mark.parametrize("moment", ["publishing", "removing"])
def test_what_a_killed_job_leaves_is_no_checkpoint_and_goes_with_the_next_save(moment, bucket):
    def die():
        first = Run().train(1)
        first.save(bucket.root)
        place = (folder, "publish") if moment == "publishing" else (folder, "_empty")
        if rank() == 0:
            setattr(*place, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(distopt.CommunicationError):
            first.train(1).save(bucket.root, keep=1)

    def resume():
        assert len({name.partition("/")[0] for name in bucket.objects()}) == 2
        second, number = Run(seed=1), 1 if moment == "publishing" else 2
        with mock.patch("warnings.warn") as warn:
            path = distopt.latest(bucket.root)
        assert path.name == Opened(bucket.root).path.name == f"checkpoint-00000{number}" and not warn.called
        second.load(path)
        second.save(bucket.root, keep=1)
        assert bucket.holds_only(3)

    bucket.run(2, die, may_die=[0])
    bucket.run(2, resume)


def test_an_altered_object_and_a_missing_bucket_are_named(bucket):
    def body():
        first = Run()
        path = first.save(bucket.root)
        data = (path / "__0_0.distcp").read_bytes()
        (path / "__0_0.distcp").write_bytes(data[:-1] + b"?")
        with pytest.raises(CheckpointError, match=r"s3://.*__0_0\.distcp was altered"):
            first.load(path)
        with pytest.raises(CheckpointError, match="bucket does not exist"):
            first.save("s3://mistyped/runs")
        assert not bucket.store().exists("mistyped")

    bucket.run(1, body)


def test_a_file_system_with_folders():
    first, root = Run().train(1), "memory://runs/a"
    for _ in range(2):
        path = first.save(root, keep=1)
    assert [child.name for child in path.parent.iterdir()] == ["checkpoint-000002"]
    second = Run(seed=1)
    second.load(distopt.latest(root))
    assert_identical(second.everything(), first.everything())


@pytest.mark.parametrize("kept", [0, 1 << 30])
def test_a_load_fetches_a_section_once_or_if_it_cannot_keep_that_twice(kept, bucket):
    def save():
        with mock.patch("distopt.checkpoint.writer.SECTION_BYTES", 8000):
            first = Run().train(2).level()
            first.save(bucket.root)
        return first.whole()

    def load():
        second, path = Run(seed=1), distopt.latest(bucket.root)
        sections = {name: len(file.sections) for name, file in manifest.read_manifest(path).files.items()}
        with mock.patch.object(files, "_KEPT_BYTES", kept), requests() as seen:
            second.load(path)
        assert_identical(second.whole(), expected)
        fetched = Counter(one.rpartition("/")[2] for one in seen if one.startswith("GetObject"))
        assert min(count for name, count in sections.items() if name != ".metadata") > 3
        assert all(fetched[name] <= count * (1 if kept else 2) for name, count in sections.items())
        assert not [one for one in seen if one.startswith("Head")]

    expected = bucket.run(3, save)[0]
    bucket.run(1, load)


def test_an_old_format_loads_from_a_store(bucket):
    def body():
        bucket.store().put(str(FIXTURE), bucket.root, recursive=True)
        model, optimizer = format_1.start()
        assert distopt.load(bucket.root, model, optimizer).extra == {"epoch": 3}
        assert torch.equal(model.wide, (-2.5 * format_1.slopes()).bfloat16())

    bucket.run(1, body)


def test_weights_leave_for_a_store_and_come_back(bucket):
    def body():
        first, second = (Run(seed=seed, complex_=False) for seed in range(2))
        for run_ in (first, second):
            run_.module.register_state_dict_post_hook(
                lambda _, state, *rest: state.__delitem__("_extra_state")
            )
        with mock.patch.object(hub_format, "FILE_BYTES", 1500):
            distopt.export(bucket.root, first.train(1).level().model)
        assert "model.safetensors.index.json" in bucket.objects() and ".unfinished" not in str(
            bucket.objects()
        )
        distopt.load(bucket.root, second.model)
        assert_identical(dict(second.module.state_dict()), dict(first.module.state_dict()))

    bucket.run(2, body)


LAST_SAVE = """
import sys, time, torch, distopt
from distopt.checkpoint import saving
from upath import UPath

def late(*args, write=saving.write_parts):
    time.sleep(1)
    # A new client, which has to look the name up again, as any does after a few seconds.
    return write(UPath(str(args[0]), default_block_size=2**23), *args[1:])

saving.write_parts = late
model = torch.nn.Linear(2, 2)
optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters()))
distopt.save(sys.argv[1], model, optimizer, blocking=False, keep=1)
"""


def test_a_last_background_save_completes_when_the_script_just_ends(bucket):
    by_name = {key: value.replace("127.0.0.1", "localhost") for key, value in bucket.environment.items()}
    with mock.patch.dict(os.environ, by_name):
        python("-c", LAST_SAVE, bucket.root)
    assert bucket.run(1, lambda: distopt.latest(bucket.root).name) == ["checkpoint-000001"]
