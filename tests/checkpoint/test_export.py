"""Whole weights leave as safetensors from every layout, and arrive in every layout."""

import json
import os
import tracemalloc
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import distopt
from distopt import CheckpointError
from distopt.checkpoint import files, hub_format
from tests.checkpoint.runs import assert_identical, barrier, on_first_rank
from tests.checkpoint.test_format import command
from tests.checkpoint.test_saving import names
from tests.places import own_device
from tests.ranks import on_devices, on_ranks, rank, run, world
from tests.runtime.oracle import FORWARD, STAGE_2, Pair, build, everyones
from tests.split.layouts import LAYOUTS, Model, Split, mesh, whole_weights


def read(folder):
    """With the library alone."""
    barrier()
    index, found = folder / "model.safetensors.index.json", {}
    places = json.loads(index.read_text())["weight_map"] if index.exists() else None
    for name in set(places.values()) if places else ["model.safetensors"]:
        own = safetensors.torch.load_file(folder / name)
        assert not places or own.keys() == {key for key, file in places.items() if file == name}
        found |= {key: tensor.clone() for key, tensor in own.items()}
    barrier()
    return found


def once(model):
    return {name: x.detach() for name, x in (*model.named_parameters(), *model.named_buffers())}


def small_files(nbytes=1500):
    return mock.patch.object(hub_format, "FILE_BYTES", nbytes)


@on_devices(4)
@pytest.mark.parametrize(
    "layout", [*(pytest.param(one, marks=pytest.mark.slow) for one in list(LAYOUTS)[:-1]), list(LAYOUTS)[-1]]
)
def test_weights_pass_between_all_layouts(layout, tmp_path):
    first = Split(layout, {"ema": {"decay": 0.5}}, "adamw").train(2)
    with small_files():
        assert distopt.export(tmp_path / "out", first.model) == tmp_path / "out"
    expected = once(whole_weights(first.model))
    assert_identical(read(tmp_path / "out"), expected)
    assert len(names(tmp_path / "out")) > 3
    with first.optimizer.ema_weights():
        distopt.export(tmp_path / "average", first.model)
        assert_identical(average := read(tmp_path / "average"), once(whole_weights(first.model)))
    assert not torch.equal(average["first.weight"], expected["first.weight"].cpu())
    path = distopt.save(tmp_path / "root", first.model, first.optimizer)
    for options, wanted in (((), expected), (("--ema",), average)):
        on_first_rank(
            lambda options=options: command("export", path, tmp_path / "offline", "--safetensors", *options)
        )
        assert_identical(read(tmp_path / "offline"), wanted)
    for split, _ in LAYOUTS.values():
        split(second := build(Model, seed=1))
        distopt.load(tmp_path / "out", second)
        assert_identical(once(whole_weights(second)), expected)
    distopt.export(tmp_path / "unwrapped", second)
    assert_identical(read(tmp_path / "unwrapped"), expected)
    first.train(1, start=2)


@on_devices(3)
@pytest.mark.parametrize("strategy", [FORWARD, STAGE_2 | {"precision": {"master_weights": True}}], ids=str)
def test_a_run_goes_on_from_weights_that_are_loaded_after_wrap(strategy, tmp_path):
    def start(seed, load=None):
        model = build(dtype=torch.bfloat16, seed=seed)
        optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters(), lr=0.1), strategy)
        if load is not None:
            assert distopt.load(tmp_path, model, optimizer if load else None).extra is None
        return model, optimizer

    def step(model, optimizer):
        sum(param.float().square().sum() for param in model.parameters()).backward()
        optimizer.step()
        distopt.export(tmp_path / "after", model)
        return read(tmp_path / "after")

    first = start(0)
    distopt.export(tmp_path, first[0])
    expected = step(*first)
    assert_identical(expected, once(first[0]))
    for with_optimizer in (True, False):
        assert_identical(step(*start(1, with_optimizer)), expected)


@on_ranks(2)
def test_a_rank_reads_only_its_own_rows(tmp_path):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    whole, at, asked = nn.Linear(100, 64), files.Files.at, []
    distopt.export(tmp_path, whole)
    fully_shard(model := nn.Linear(100, 64))
    with mock.patch.object(
        files.Files, "at", lambda self, chunk: asked.append(chunk.length) or at(self, chunk)
    ):
        distopt.load(tmp_path, model)
    assert sum(asked) == 32 * 101 * 4 and torch.equal(model.weight.full_tensor(), whole.weight)


def tied(tie=True):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight = model[0].weight if tie else model[1].weight
    return model


def test_a_tied_weight_is_written_once_and_fills_all_its_names(tmp_path):
    model = tied()
    path = distopt.save(tmp_path / "root", model, distopt.wrap(model, torch.optim.SGD(model.parameters())))
    distopt.export(tmp_path / "online", model)
    command("export", path, tmp_path / "offline", "--safetensors")
    (tmp_path / "theirs").mkdir()
    safetensors.torch.save_file({"1.weight": model[0].weight.data}, tmp_path / "theirs/model.safetensors")
    assert read(tmp_path / "online").keys() == read(tmp_path / "offline").keys() == {"0.weight"}
    for saved in (path, tmp_path / "online", tmp_path / "offline", tmp_path / "theirs"):
        for other in (tied(), tied(saved.name == "theirs")):
            distopt.load(saved, other)
            assert_identical(other.state_dict(), model.state_dict())


@on_ranks(2)
def test_one_tensor_fills_two_weights_that_are_cut_differently(tmp_path):
    torch.manual_seed(0)
    distopt.export(tmp_path, whole := tied())
    parallelize_module(model := tied(), mesh(2), {"1": ColwiseParallel()})
    distopt.load(tmp_path, model)
    assert torch.equal(model[0].weight, whole[0].weight)
    assert torch.equal(model[1].weight.full_tensor(), whole[0].weight)


def test_two_tensors_for_one_weight_are_refused_unless_they_are_equal(tmp_path):
    distopt.export(tmp_path, untied := tied(False))
    with pytest.raises(CheckpointError, match=r"ties 1\.weight to 0\.weight"):
        distopt.load(tmp_path, model := tied())
    assert distopt.load(tmp_path, model, strict=False).unexpected_keys == ["1.weight"]
    assert torch.equal(model[1].weight, untied[0].weight)
    untied[1].weight.data.copy_(untied[0].weight)
    assert not distopt.load(distopt.export(tmp_path, untied), tied()).unexpected_keys


def test_a_load_that_would_be_for_nothing_says_why(tmp_path):
    pair, untied = Pair({"ema": True}), tied(False)
    distopt.export(tmp_path, pair.model)
    with pytest.raises(CheckpointError, match=r"Nothing in .* fits.*before you add adapters"):
        distopt.load(tmp_path, nn.Sequential(build()), strict=False)
    with pair.optimizer.ema_weights(), pytest.raises(CheckpointError, match="Leave the `with"):
        distopt.load(tmp_path, pair.model)
    with pytest.raises(CheckpointError, match="snapshot_download"):
        distopt.load("distilbert/distilgpt2", pair.model)
    safetensors.torch.save_file({"0.weight": untied[0].weight.data}, tmp_path / "model.safetensors")
    untied._tied_weights_keys = {"1.weight": "0.weight"}
    with pytest.raises(CheckpointError, match=r"call model\.tie_weights\(\)"):
        distopt.load(tmp_path, untied)


@on_ranks(4)
def test_parameters_that_differ_between_ranks_are_all_kept_and_buffers_are_the_first_ranks(tmp_path):
    def start(offset):
        model = nn.ParameterDict({name: torch.zeros(3) for name in ("shared", "expert", "own")})
        model.register_buffer("count", torch.tensor(0))
        strategy = {"experts": {"match": "expert", "ranks": 2}, "unshared": ["own"]}
        optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters()), strategy)
        for tensor, value in zip(once(model).values(), (rank() % 2, rank(), 0, rank()), strict=True):
            tensor.fill_(value + offset)
        return model, optimizer

    model, optimizer = start(0)
    for _ in range(2):
        distopt.export(tmp_path, model)
        assert {key for key in read(tmp_path) if "expert" in key} == {"expert", "ranks.1.expert"}
        distopt.load(tmp_path, other := start(10)[0])
        assert_identical(once(other), once(model) | {"count": torch.tensor(0)})
        optimizer.close()


@on_ranks(2)
def test_replicas_that_have_drifted_give_their_mean_and_stay_apart(tmp_path):
    model = nn.Linear(2, 2, bias=False)
    strategy = {"local_sgd": {"steps": 4, "begin_step": 0}}
    optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters(), lr=1), strategy)
    (model.weight.sum() * (1 + rank())).backward()
    optimizer.step()
    own = model.weight.detach().clone()
    distopt.export(tmp_path, model)
    torch.testing.assert_close(read(tmp_path)["weight"], sum(everyones(own)) / 2)
    assert torch.equal(model.weight, own) and not torch.equal(*everyones(own))


@on_ranks(2)
def test_an_export_replaces_an_earlier_one_or_leaves_it_whole(tmp_path):
    (tmp_path / "config.json").touch()
    pair, save_file = Pair(STAGE_2), safetensors.torch.save_file

    def full_disk(tensors, path, metadata):
        if "extra.bias" in tensors:
            raise OSError("No space left on device")
        save_file(tensors, path, metadata)

    for step, nbytes in enumerate([10**6, 1500, 1500, 3000, 10**6, 10**6]):
        with small_files(nbytes):
            distopt.export(tmp_path, pair.model)
            assert_identical(before := read(tmp_path), once(pair.model))
            listed = names(tmp_path)
            index = tmp_path / "model.safetensors.index.json"
            own = (
                {index.name, *json.loads(index.read_text())["weight_map"].values()}
                if nbytes < 10**6
                else None
            )
            assert set(listed) == {"config.json", *(own or ["model.safetensors"])}
            assert len({(tmp_path / name).stat().st_mode for name in listed}) == 1
            pair.train(1, step)
            with (
                mock.patch.object(safetensors.torch, "save_file", full_disk),
                pytest.raises(CheckpointError, match=r"No space left.*earlier export is intact"),
            ):
                distopt.export(tmp_path, pair.model)
        assert names(tmp_path) == listed
        assert_identical(read(tmp_path), before)


@on_ranks(2)
def test_ranks_that_do_not_see_the_folder_leave_the_writing_to_the_others(tmp_path):
    pair = Pair(STAGE_2)
    with small_files():
        distopt.export(tmp_path / f"host{rank()}", pair.model)
    assert_identical(read(tmp_path / "host0"), once(pair.model))
    assert names(tmp_path) == ["host0"]


@on_ranks(2)
def test_a_rank_holds_one_file_at_a_time(tmp_path):
    from torch.distributed.fsdp import fully_shard

    fully_shard(model := nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(40))))
    distopt.export(tmp_path, model)
    tracemalloc.start()  # It sees NumPy's memory, in which the files are put together.
    with small_files(1 << 20):
        distopt.export(tmp_path, model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 << 20 <= peak < 2 << 20 and len(names(tmp_path)) == 11


@on_devices(1)
def test_every_dtype_and_memory_order_survives_and_floats_are_cast(tmp_path):
    def make(seed, dtype=torch.bfloat16):
        torch.manual_seed(seed)
        model = nn.Conv2d(3, 4, 2, dtype=dtype).to(memory_format=torch.channels_last)
        values = {"flag": torch.rand(5) > 0.5, "count": torch.randint(99, ()), "none": torch.ones(0, 2)}
        values |= {"wave": torch.randn(3, dtype=torch.complex64), "turned": torch.randn(3, 4).T}
        for name, value in values.items():
            model.register_buffer(name, value)
        return model.to(own_device())

    distopt.export(tmp_path, first := make(0))
    assert_identical(read(tmp_path), once(first))
    distopt.load(tmp_path / "model.safetensors", second := make(1))
    assert_identical(once(second), once(first))
    distopt.load(tmp_path, third := make(1, torch.float32))
    assert torch.equal(third.weight, first.weight.float())


@on_ranks(2)
def test_what_cannot_be_exported_is_named_on_every_rank(tmp_path):
    pair = Pair(STAGE_2)
    checkpoint = distopt.save(tmp_path / "root", pair.model, pair.optimizer)
    (wide := nn.Linear(2, 2)).register_buffer("wave", torch.ones(2, dtype=torch.complex128))
    (tmp_path / "file").touch()
    cases = {
        "wave is of torch.complex128": (tmp_path, wide),
        "weight has no memory yet": (tmp_path, nn.Linear(2, 2, device="meta")),
        "Pass the model": (pair.model, tmp_path),
        "is a checkpoint": (checkpoint, pair.model),
        "The folder is None": (None if rank() else tmp_path, pair.model),
        "Not a directory": (tmp_path / "file/below", pair.model),
    }
    for message, arguments in cases.items():
        with pytest.raises(CheckpointError, match=message):
            distopt.export(*arguments)
    with pytest.raises(distopt.DistoptError, match=r"not in the same call.*distopt\.export"):
        pair.optimizer.check_replicas() if rank() else distopt.export(tmp_path, pair.model)
    pair.train(1)


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


def rewrite_index(folder, encoding):
    index = folder / "model.safetensors.index.json"
    index.write_bytes(index.read_text().replace("\n", "\r\n").encode(encoding))


DAMAGE = {
    "does not hold all of": lambda f: os.truncate(first_shard(f), first_shard(f).stat().st_size - 1),
    "does not begin with a header": lambda f: first_shard(f).write_bytes(b""),
    "git lfs pull": lambda f: first_shard(f).write_text("version https://git-lfs.github.com/spec/v1\n"),
    "header cannot be read": lambda f: first_shard(f).write_bytes((2).to_bytes(8, "little") + b"[]"),
    "it lacks model-00001": lambda f: first_shard(f).unlink(),
    "has broken off": lambda f: (f / "model.safetensors.index.json").unlink(),
    r"index\.json is damaged": lambda f: (f / "model.safetensors.index.json").write_text("{"),
    r"it lacks \.\./x": lambda f: (f / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "../x"}}'
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damaged_weights_are_named_and_change_nothing(message, tmp_path):
    with small_files():
        distopt.export(tmp_path, build())
    for encoding in ("utf-8-sig", "utf-16"):
        rewrite_index(tmp_path, encoding)
        distopt.load(tmp_path, build())
        distopt.export(tmp_path, build())
        with small_files():
            distopt.export(tmp_path, build())
    DAMAGE[message](tmp_path)
    with pytest.raises(CheckpointError, match=message):
        distopt.load(tmp_path, model := build(seed=1))
    assert_identical(model.state_dict(), build(seed=1).state_dict())


def test_the_command_line_says_what_it_cannot_export(tmp_path):
    pair = Pair()
    path = distopt.save(tmp_path, pair.model, pair.optimizer)
    assert "no average" in command("export", path, tmp_path / "out", "--safetensors", "--ema", expect=1)
    assert "needs --safetensors" in command("export", path, tmp_path / "out", "--ema", expect=2)


def fine_tune(source, folder):
    """From the files in `source` to an export. Returns the logits before and after."""
    import transformers
    from torch.distributed.fsdp import fully_shard

    config, tokens = transformers.AutoConfig.from_pretrained(source), torch.arange(24).view(2, 12)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    fully_shard(model)
    optimizer = distopt.wrap(model, torch.optim.AdamW(model.parameters(), lr=1e-3))
    distopt.load(source, model)
    before = model(tokens).logits.detach()
    model(tokens + rank(), labels=tokens + rank()).loss.backward()
    optimizer.step()
    with torch.no_grad():
        after = model(tokens).logits
    distopt.export(folder, model)
    on_first_rank(lambda: config.save_pretrained(folder))
    assert any(isinstance(param, DTensor) for param in model.parameters()) and world() == 2
    for path, logits in ((source, before), (folder, after)) if rank() == 0 else ():
        theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
            path, dtype=torch.float32, output_loading_info=True
        )
        assert not report["missing_keys"] and not report["unexpected_keys"]
        assert torch.equal(theirs(tokens).logits, logits) and not torch.allclose(before, after, atol=1e-2)
    barrier()


@pytest.mark.slow
@pytest.mark.parametrize("head", [True, False])
def test_a_model_of_transformers_goes_from_its_files_to_from_pretrained(head, tmp_path):
    def body():
        import transformers

        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=51, tie_word_embeddings=True, **sizes)
        )
        saved = (model if head else model.model).bfloat16()
        on_first_rank(lambda: saved.save_pretrained(tmp_path / "hub", max_shard_size=4000))
        with small_files(9000):
            fine_tune(tmp_path / "hub", tmp_path / "out")

    run(2, body)


@pytest.mark.slow
def test_so_does_distilgpt2(tmp_path):
    import huggingface_hub

    try:
        source = huggingface_hub.snapshot_download(
            "distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"]
        )
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    run(2, lambda: fine_tune(source, tmp_path))
