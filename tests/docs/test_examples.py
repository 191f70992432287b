"""The examples of the README, and of the pages that have no test file of their own."""

import inspect
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import distopt
from distopt.functional import _FunctionalAdamW
from tests.checkpoint.runs import on_first_rank
from tests.docs.examples import runs
from tests.launch.commands import python
from tests.ranks import on_ranks, rank, world
from tests.runtime.oracle import (
    OPTIMIZERS,
    OVERLAP,
    Both,
    Pair,
    assert_replicas_identical,
    assert_same_weights,
    bits,
    build,
    loss_of,
)
from tests.timm_oracle import timm_optimizer


def train(model, optimizer, steps=2):
    for step in range(steps):
        loss_of(model, step, rank()).backward()
        optimizer.step()
        optimizer.zero_grad()


def train_alone(model, optimizer, steps=2):
    """What `train` on all ranks should give."""
    for step in range(steps):
        (sum(loss_of(model, step, other) for other in range(world())) / world()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def alone_with(make, steps=2):
    model = build()
    return train_alone(model, make(model.parameters()), steps)


@on_ranks(2)
@runs("README.md", code="# The one line.")
def test_the_one_line(code, tmp_path):
    model, data = build(), [(step, rank()) for step in range(2)]
    code.python(tmp_path, model=model, data=data, loss_fn=lambda model, batch: loss_of(model, *batch))
    reference = build()
    plain = torch.optim.AdamW(reference.parameters(), lr=3e-4)
    plain.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(reference.parameters(), 1.0) and None)
    assert_same_weights(model, train_alone(reference, plain))


@pytest.mark.slow
@runs("docs/getting-started.md", script="DistributedSampler", command="torchrun")
def test_the_first_script_resumes_to_the_same_weights(script, command, tmp_path):
    def start(folder, script, **options):
        folder.mkdir(exist_ok=True)
        script.save(folder / "train.py")
        return command.shell(folder, **options)

    whole, broken = tmp_path / "whole", tmp_path / "broken"
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+),", start(whole, script))]
    assert len(losses) == 6 and losses[-1] < losses[0] / 2

    step = "        scheduler.step()\n"
    death = "        if rank == 1 and scheduler.last_epoch == 2.5 * len(loader): os._exit(1)\n"
    start(broken, script.replaced({step: step + death}), expect=1)
    assert not (broken / "model.pt").exists()
    assert "resumed after epoch 2" in start(broken, script)
    torch.testing.assert_close(
        torch.load(broken / "model.pt"), torch.load(whole / "model.pt"), rtol=0, atol=0
    )


@on_ranks(2)
@runs("docs/training.md", code="optimizer.asleep()")
def test_the_model_runs_while_the_optimizer_sleeps(code, tmp_path):
    model = build()
    optimizer = distopt.wrap(model, OPTIMIZERS["adamw"](model.parameters()), "fast")
    train(model, optimizer)
    names = code.python(
        tmp_path, model=model, optimizer=optimizer, generate=lambda model: loss_of(model, 9, 0)
    )
    torch.testing.assert_close(names["rollouts"], loss_of(alone_with(OPTIMIZERS["adamw"]), 9, 0))


@on_ranks(2)
@runs("docs/training.md", code="model.to(device)")
def test_the_ordinary_loop(code, tmp_path):
    model, data = build(), [(step, rank()) for step in range(4)]
    code.python(
        tmp_path, model=model, device="cpu", data=data, loss_fn=lambda model, batch: loss_of(model, *batch)
    )
    assert_same_weights(model, alone_with(partial(torch.optim.AdamW, lr=3e-4), steps=4))


@on_ranks(2)
@runs("docs/differences.md", code="head_norm")
def test_a_norm_and_a_factor_on_a_consumed_gradient(code, tmp_path):
    pair = Pair(distopt.Strategy("fast").to_dict())
    loss_of(pair.model, 0, rank()).backward()
    (sum(loss_of(pair.reference, 0, other) for other in range(world())) / world()).backward()
    norms = []
    for model, optimizer in pair.sides():
        norms.append(code.python(tmp_path, model=model, rank=0)["head_norm"])
        optimizer.step()
    torch.testing.assert_close(*norms)
    pair.check()


@on_ranks(2)
@runs("docs/differences.md", code="clamp_")
def test_editing_a_weight_between_updates(code, tmp_path):
    pair = Pair(distopt.Strategy("fast").to_dict())
    loss_of(pair.model, 0, rank()).backward()
    (sum(loss_of(pair.reference, 0, other) for other in range(world())) / world()).backward()
    for model, optimizer in pair.sides():
        code.python(tmp_path, model=model, optimizer=optimizer)
        optimizer.zero_grad()
    assert pair.model.head.weight.abs().max() == 0.1
    pair.train(3, start=1)


def wrapped_with(example, tmp_path):
    """A model and its optimizer, under the strategy file that the example shows."""
    model, path = build(), example.save(tmp_path / f"{rank()}.yaml")
    return model, distopt.wrap(model, OPTIMIZERS["adam"](model.parameters()), path)


@on_ranks(2)
@runs("docs/stages.md", zero_2="sharded: {stage: 2}  # ZeRO-2", shares="share: 0.5")
def test_sharding_evenly_and_by_shares(zero_2, shares, tmp_path):
    held = []
    for example in (zero_2, shares):
        model, optimizer = wrapped_with(example, tmp_path)
        train(model, optimizer)
        assert_same_weights(model, alone_with(OPTIMIZERS["adam"]))
        held.append(optimizer.plan.state_bytes)
    assert held[1][0] < held[0][0] < optimizer.plan.unsharded_state_bytes


@on_ranks(2)
@runs("docs/stages.md", code="local_sgd:")
def test_local_sgd_ends_with_one_model(code, tmp_path):
    model, optimizer = wrapped_with(code.replaced({"begin_step: 100": "begin_step: 1"}), tmp_path)
    train(model, optimizer, steps=3)
    with pytest.raises(distopt.DistoptError):
        optimizer.check_replicas()
    optimizer.flush()
    assert_replicas_identical(model)


@on_ranks(2)
@runs("docs/training.md", code="grad_norms")
def test_logging_norms_on_one_rank(code, tmp_path):
    model, reference, logged = build(), build(), []
    given = {"data": [(0, rank())], "loss_fn": lambda model, batch: loss_of(model, *batch), "rank": rank()}
    code.python(
        tmp_path, model=model, optimizer=OPTIMIZERS["sgd"](model.parameters()), log=logged.append, **given
    )
    (sum(loss_of(reference, 0, other) for other in range(world())) / world()).backward()
    expected = {name: param.grad.norm().item() for name, param in reference.named_parameters()}
    torch.testing.assert_close(logged, [] if rank() else [expected])


PREEMPTED = """
import multiprocessing, os, signal, torch, distopt
from torch.utils.data import DataLoader
multiprocessing.set_start_method("fork")
os.setpgid(0, 0)
model, dataset = torch.nn.Linear(2, 2), torch.ones(99, 2)
optimizer = distopt.wrap(model, torch.optim.SGD(model.parameters()))

def loss_fn(model, batch):
    if optimizer.last_step.update_count == 1:
        children = multiprocessing.active_children()
        os.killpg(0, signal.SIGTERM)  # As torchrun does.
        children[0].join(0.5)
    return model(batch).sum()
"""


@runs("docs/checkpoints.md", code="request_stop()")
def test_preemption(code, tmp_path):
    output = python("-c", f"{PREEMPTED}\n{code.text}\nprint(optimizer.last_step)", cwd=tmp_path)
    assert "update_count=2" in output and distopt.latest(tmp_path / "checkpoints")


@on_ranks(2)
@runs("docs/differences.md", code="unshared")
def test_what_is_each_ranks_own(code, tmp_path):
    torch.manual_seed(rank())
    model = nn.ModuleDict({"adapter": nn.Linear(2, 2), "norm": nn.BatchNorm1d(2)})
    model.norm.register_buffer("cache", None)
    model.norm.running_mean += rank()
    before = bits(model)
    (path := tmp_path / f"{rank()}.yaml").write_text(code.text)
    distopt.wrap(model, OPTIMIZERS["sgd"](model.parameters()), path).check_replicas()
    assert bits(model) == before and model.norm.running_mean.tolist() == [rank()] * 2


@runs("docs/training.md", code="skip_spikes:")
def test_a_spike_is_skipped_once_half_a_window_is_known(code, tmp_path):
    model, optimizer = wrapped_with(code, tmp_path)

    def step(size):
        (model.head.bias.sum() * size).backward()
        optimizer.step()
        optimizer.zero_grad()
        return optimizer.last_step.applied

    assert all(step(1 + count % 2) for count in range(64))
    with pytest.warns(UserWarning, match="Skipped an update"):
        assert not step(10)


@on_ranks(2)
@runs("docs/stages.md", code="state: int8")
def test_the_least_memory(code, tmp_path):
    model = nn.Linear(256, 256, bias=False).bfloat16()
    (path := tmp_path / f"{rank()}.yaml").write_text(code.text)
    optimizer = distopt.wrap(model, torch.optim.AdamW(model.parameters()), path)
    assert sum(optimizer.plan.state_bytes) == 4.25 * 256**2


@on_ranks(2)
@runs("docs/stages.md", code="ema_weights()")
def test_evaluating_the_average(code, tmp_path):
    model, reference, make = build(), build(), OPTIMIZERS["sgd"]
    given = {"data": [(0, rank())], "held_out": (9,), "loss_fn": lambda model, batch: loss_of(model, *batch)}
    names = code.python(tmp_path, model=model, optimizer=make(model.parameters()), **given)
    trained = alone_with(make, steps=1)
    assert_same_weights(model, trained)
    for start, end in zip(reference.parameters(), trained.parameters(), strict=True):
        start.data.lerp_(end.data, 0.001)
    torch.testing.assert_close(names["held_out_loss"], loss_of(reference, 9), rtol=1e-10, atol=0)


@runs("docs/api.md", code="distopt.wrap(model, optimizer=None")
def test_the_signature_of_wrap(code):
    names = {"DistributedOptimizer": None}
    exec(f"def {code.text.removeprefix('distopt.').strip()}: ...", names)

    def outline(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert outline(names["wrap"]) == outline(distopt.wrap)


@runs("docs/strategy.md", command="distopt explain per_rank")
def test_explain(command, tmp_path):
    assert "ranks 1-14" in command.shell(tmp_path)


@on_ranks(2)
@runs("docs/training.md", code="weight=tokens")
def test_accumulation_with_a_short_last_window(code, tmp_path):
    pair = Pair({"accumulate": {"steps": 4}})
    scheduler = torch.optim.lr_scheduler.ConstantLR(pair.optimizer, factor=1)

    def loss_fn(model, batch):
        return loss_of(model, *batch, items=1 + sum(batch)), 1 + sum(batch)

    data = [(step, rank()) for step in range(5)]
    names = {"model": pair.model, "optimizer": pair.optimizer, "scheduler": scheduler}
    code.python(tmp_path, data=data, loss_fn=loss_fn, **names)
    for window in (range(4), [4]):
        parts = [loss_fn(pair.reference, (step, other)) for step in window for other in range(2)]
        pair.follow(*zip(*parts, strict=True))
    pair.check()
    assert scheduler.last_epoch == 1


@on_ranks(2)
@runs("docs/training.md", code="iter(loader)")
def test_uneven_data_with_a_bad_batch(code, tmp_path):
    pair, good = Pair(OVERLAP), [torch.full((2 + index, 7), 0.1 * index).double() for index in range(4)]

    def loss_fn(model, batch):
        return model(batch).square().mean()

    loader = [good[:3], [good[3], good[0] * torch.nan]][rank()]
    code.python(tmp_path, model=pair.model, optimizer=pair.optimizer, loader=loader, loss_fn=loss_fn)
    for batches in ([good[0], good[3]], [good[1]], [good[2]]):
        pair.follow([loss_fn(pair.reference, batch) for batch in batches], list(map(len, batches)))
    pair.check()


@on_ranks(2)
@runs("docs/training.md", code="[muon, adamw]")
def test_two_optimizers_and_a_thawed_layer(code, tmp_path):
    def parts(model):
        model.embedding = model.first
        rest = [*model.second.parameters(), *model.head.parameters(), *model.extra.parameters()]
        return [p for p in rest if p.ndim == 2], [p for p in rest if p.ndim != 2]

    model, reference = build(), build()
    matrices, others = parts(model)
    model.embedding.requires_grad_(False)
    names = code.python(tmp_path, model=model, matrices=matrices, others=others, strategy=OVERLAP)
    train(model, names["optimizer"])
    matrices, others = parts(reference)
    both = Both([torch.optim.Muon(matrices), torch.optim.AdamW([*others, *reference.first.parameters()])])
    assert_same_weights(model, train_alone(reference, both), rtol=0, atol=1e-5)  # Muon works in bf16.


@on_ranks(2)
@runs("docs/differences.md", code="DistributedDataParallel(model)")
def test_ddp(code, tmp_path):
    names = code.python(tmp_path, model=build(), DistributedDataParallel=DistributedDataParallel)
    train(names["ddp"], names["optimizer"])
    assert_same_weights(names["model"], alone_with(torch.optim.Adagrad))


@on_ranks(2)
@runs("docs/differences.md", code="comm_hook=")
def test_a_hook_of_your_own(code, tmp_path):
    ours, theirs = (DistributedDataParallel(build()) for _ in range(2))
    plain = OPTIMIZERS["sgd"](ours.parameters())
    names = code.python(tmp_path, ddp=ours, optimizer=plain, strategy=OVERLAP, default_hooks=default_hooks)
    train(ours, names["optimizer"])
    theirs.register_comm_hook(None, default_hooks.fp16_compress_hook)
    train(theirs, OPTIMIZERS["sgd"](theirs.parameters()))
    assert_same_weights(ours, theirs)


@on_ranks(2)
@runs("docs/checkpoints.md", code="distopt.latest(")
def test_a_resumed_run_equals_an_unbroken_one(code, tmp_path):
    body = "loss_of(model, batch, torch.randint(9, ()).item()).backward(); optimizer.step()"
    body += "; optimizer.zero_grad(); scheduler.step()"
    code = code.replaced({"...": body})

    def start(folder, data, seed):
        (tmp_path / folder).mkdir(exist_ok=True)
        model = build(seed=seed + rank())
        code.python(tmp_path / folder, model=model, data=data, steps=4, loss_of=loss_of)["optimizer"].close()
        return bits(model)

    whole = start("whole", range(4), seed=0)
    assert start("broken", range(2), seed=0) != whole
    assert start("broken", range(2, 4), seed=5) == whole


@on_ranks(2)
@runs("docs/checkpoints.md", code="torch.save(optimizer.state_dict()")
def test_a_consolidated_state_dict(code, tmp_path):
    pair = Pair(OVERLAP, "adam")
    pair.train(2)
    code.python(tmp_path, optimizer=pair.optimizer, rank=rank())
    dist.barrier()
    saved = torch.load(tmp_path / "optimizer.pt")
    torch.testing.assert_close(saved["state"], pair.plain.state_dict()["state"], check_dtype=False)


@on_ranks(2)
@runs("docs/checkpoints.md", code="dcp.save(")
def test_torchs_own_checkpoints(code, tmp_path):
    pair = Pair(OVERLAP, "adam")
    pair.train(2)
    functions = {"dcp": dcp, "get_state_dict": get_state_dict, "set_state_dict": set_state_dict}
    code.python(tmp_path, model=pair.model, optimizer=pair.optimizer, path=tmp_path / "saved", **functions)
    assert (tmp_path / "saved/.metadata").exists()
    pair.train(2, start=2)


@pytest.mark.slow
@on_ranks(2)
@runs("docs/checkpoints.md", code="snapshot_download")
def test_from_the_hubs_files_to_an_export(code, tmp_path):
    import transformers

    config, tokens = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2), torch.arange(8)[None]
    on_first_rank(lambda: transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "hub"))
    hub = SimpleNamespace(snapshot_download=lambda *_, **__: tmp_path / "hub")
    names = code.python(tmp_path, huggingface_hub=hub, transformers=transformers, data=[tokens], rank=rank())
    dist.barrier()
    before, after = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)(tokens).logits
        for name in ("hub", "tuned")
    )
    assert torch.equal(names["model"].eval()(tokens).logits, after) and not torch.equal(before, after)


@runs("docs/muon.md", code='strategy="muon"', block="name: muon")
def test_muon_from_the_preset_and_from_a_block(code, block, tmp_path):
    def model():
        layers = {name: nn.Linear(4, 12) for name in ("qkv", "router", "mlp")}
        return nn.ModuleDict({"layer": nn.ModuleDict(layers), "head": nn.Linear(4, 2)})

    assert "Muon takes 144 elements" in str(code.python(tmp_path, model=model())["optimizer"].plan)
    groups = distopt.wrap(model(), strategy=block.save(tmp_path / "muon.yaml")).param_groups
    assert [(len(group["params"]), group["lr"]) for group in groups] == [(1, 0.02), (1, 0.02), (6, 3e-4)]


@runs("docs/checkpoints.md", code="strict=False")
def test_a_load_of_what_fits(code, tmp_path):
    pair, model = Pair(), build()
    model.head = nn.Linear(21, 5).double()
    optimizer = distopt.wrap(model, OPTIMIZERS["sgd"](model.parameters()))
    path = distopt.save(tmp_path / "root", pair.model, pair.optimizer)
    missing = code.python(tmp_path, path=path, model=model, optimizer=optimizer)["loaded"].missing_keys
    assert str(missing[:3])[:-1] in code.text


@runs("docs/optimizers.md", code="optimizer = distopt.optim.LAMB(")
def test_lamb(code, tmp_path):
    model = build()
    train(model, code.python(tmp_path, model=model)["optimizer"])
    theirs = partial(timm_optimizer("lamb").Lamb, lr=2e-3, weight_decay=0.01, max_grad_norm=None)
    assert_same_weights(model, alone_with(theirs))


@on_ranks(2)
@runs("docs/optimizers.md", code="_register_fused_optim")
def test_inside_torchs_wrappers(code, tmp_path):
    ddp, model, built = DistributedDataParallel(build()), DistributedDataParallel(build()), []

    def zero(*args, **kwargs):
        built.append(ZeroRedundancyOptimizer(*args, **kwargs))

    code.python(tmp_path, ddp=ddp, model=model, ZeroRedundancyOptimizer=zero)
    loss_of(ddp, 0, rank()).backward()
    assert_same_weights(ddp.module, alone_with(partial(torch.optim.Adagrad, lr=0.1), steps=1))
    train(model, *built)
    assert_same_weights(model.module, alone_with(partial(distopt.optim.LAMB, lr=2e-3)))
    assert_replicas_identical(model)


@runs("docs/optimizers.md", code="_FunctionalAdamW([weight, bias]")
def test_a_functional_optimizer(code, tmp_path):
    reference = nn.Linear(3, 2)
    weight, bias = (param.detach().clone() for param in reference.parameters())
    reference(torch.randn(4, 3)).square().sum().backward()
    names = {"weight": weight, "weight_grad": reference.weight.grad, "bias": bias}
    names |= {"bias_grad": 8 * reference.bias.grad, "scale": torch.tensor(8.0), "flag": torch.tensor(0.0)}
    code.python(tmp_path, _FunctionalAdamW=_FunctionalAdamW, **names)
    torch.optim.AdamW(reference.parameters(), lr=1e-3).step()
    torch.testing.assert_close([weight, bias], [reference.weight, reference.bias])


@on_ranks(2)
@runs("docs/optimizers.md", code="distopt.wrap(model, functional")
def test_a_wrapped_functional_optimizer(code, tmp_path):
    model, reference = build(), build()
    names = {"model": model, "batches": range(3), "compute_loss": lambda step: loss_of(model, step, rank())}
    code.python(tmp_path, _FunctionalAdamW=_FunctionalAdamW, **names)
    plain = torch.optim.AdamW(reference.parameters())
    for step in range(3):
        plain.param_groups[0]["lr"] = 1e-3 / (1 + step)
        sum(loss_of(reference, step, other) / world() for other in range(world())).backward()
        plain.step()
        plain.zero_grad()
    assert_same_weights(model, reference)


@runs("docs/optimizers.md", code="FusedAdamBuilder().load()")
def test_multi_tensor_adam(code, tmp_path):
    ours, grad = torch.randn(9), torch.randn(9)
    theirs = ours.clone()
    lists = {"grads": [grad], "params": [ours], "exp_avgs": [0 * grad], "exp_avg_sqs": [0 * grad]}
    options = {"lr": 0.1, "eps": 1e-3, "weight_decay": 0.2}
    flags = {"noop_flag": torch.zeros(1, dtype=torch.int), "adam_w_mode": 1, "bias_correction": 1}
    code.python(tmp_path, chunk_size=2048, beta1=0.9, beta2=0.999, step=1, **lists, **options, **flags)
    theirs.grad = grad
    torch.optim.AdamW([theirs], **options).step()
    torch.testing.assert_close(ours, theirs)


@runs("docs/stages.md", code="compress:")
def test_the_preset_for_slow_links_is_what_its_page_shows(code, tmp_path):
    shown = distopt.Strategy(code.save(tmp_path / "slow.yaml"))
    assert shown.to_dict() == distopt.Strategy("slow_link").to_dict()
