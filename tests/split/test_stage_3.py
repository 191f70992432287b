"""`sharded: {stage: 3}` puts a whole model under FSDP2, and it trains as in one process."""

import copy
import io
import time

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import distopt
from distopt.runtime import plain_name
from tests.places import own_device
from tests.ranks import close_pool, on_devices, on_ranks, rank, run, world
from tests.runtime.oracle import OPTIMIZERS, bits, build, everyones, possible_here
from tests.split.layouts import Block, whole

ZERO3 = {"sharded": {"stage": 3}, "bucket_mb": 0.002, "timeout_s": 30}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 9), nn.Linear(9, 11, bias=False)
        self.layers, self.scale = nn.ModuleList(Block() for _ in range(3)), nn.Parameter(torch.tensor(0.5))
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.rand(9), persistent=False)

    def forward(self, tokens):
        x = self.embed(tokens) + self.offset
        for layer in self.layers:
            x = layer(x)
        return self.head(x) * self.scale


def loss_of(model, *key):
    tokens = torch.randint(11, (3, 4), generator=torch.Generator().manual_seed(hash(key) % 2**31))
    return (model(tokens.to(own_device())) - 1).square().mean()


def weights(model):
    return {plain_name(name): whole(param).cpu() for name, param in model.named_parameters()}


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


class Run:
    """`change` is made to the model and to the copy that one process trains."""

    def __init__(self, strategy=(), change=lambda model: None, rule="adamw", dtype=torch.float64):
        self.model, self.reference = build(Tied, dtype, seed=rank()), build(Tied, dtype)
        change(self.model), change(self.reference)
        make = OPTIMIZERS.get(rule, rule)
        self.held, self.plain = trainable(self.model), make(trainable(self.reference))
        self.original, self.strategy = make(self.held), possible_here(ZERO3 | dict(strategy))
        self.clipping = {"max_norm": 0.5}

    def wrap(self):
        self.optimizer = distopt.wrap(self.model, self.original, self.strategy)
        return self

    def train(self, steps=3, start=0, **tolerance):
        for step in range(start, start + steps):
            for part in range(2):
                loss_of(self.model, step, part, rank()).backward()
                (sum(loss_of(self.reference, step, part, r) for r in range(world())) / world()).backward()
            both = (self.held, trainable(self.reference))
            norms = [nn.utils.clip_grad_norm_(own, **self.clipping) for own in both]
            torch.testing.assert_close(whole(norms[0]), norms[1], **tolerance)
            for optimizer in (self.optimizer, self.plain):
                optimizer.step()
                optimizer.zero_grad()
        tolerance = tolerance or {"rtol": 1e-9, "atol": 1e-11}
        torch.testing.assert_close(weights(self.model), weights(self.reference), **tolerance)
        return self


def units(model):
    return [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]


@on_devices(2, 3)
@pytest.mark.parametrize("rule", ["sgd", "adamw", torch.optim.Adafactor])
def test_it_matches_one_process_and_keeps_the_tie(rule):
    run = Run(rule=rule).wrap().train()
    model = run.model
    assert (
        units(model) == ["", "layers.0", "layers.1", "layers.2"] and model.head.weight is model.embed.weight
    )
    assert isinstance(model.embed.weight, DTensor) and not isinstance(model.scale, DTensor)


@on_devices(3)
@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize("order", [2, torch.inf])
@pytest.mark.parametrize("scale", ["trained", "frozen"])
def test_torchs_clipping_takes_empty_shards_and_plain_parameters(scale, order, foreach):
    """The last rank has no row of the adapters' narrow layers, and FSDP cannot shard the scalar."""
    run = Run(change=lambda model: (lora(model), model.scale.requires_grad_(scale == "trained"))).wrap()
    run.clipping = {"max_norm": 0.01, "norm_type": order, "foreach": foreach}
    run.train(2)


@on_devices(3)
@pytest.mark.parametrize("order", [1, 2, torch.inf, -torch.inf])
def test_each_spelling_of_a_norm_takes_an_empty_shard(order):
    run = Run(change=lora).wrap()
    loss_of(run.model, rank()).backward()
    (sum(loss_of(run.reference, other) for other in range(world())) / world()).backward()
    grad, expected = (model.layers[0].up.low[0].weight.grad for model in (run.model, run.reference))
    assert everyones(len(grad.to_local())) == [1, 1, 0]
    for norm in (grad.norm(order), torch.norm(grad, p=order), torch.linalg.vector_norm(grad, ord=order)):
        torch.testing.assert_close(whole(norm).cpu(), expected.cpu().norm(order))


@on_ranks(3)
@pytest.mark.parametrize("scale", ["trained", "frozen"])
def test_a_gradients_norm_is_copied_and_saved_as_a_plain_dtensor(scale):
    run = Run(change=lambda model: (lora(model), model.scale.requires_grad_(scale == "trained"))).wrap()
    loss_of(run.model, rank()).backward()
    norm = run.model.layers[0].up.low[0].weight.grad.norm()
    torch.save(norm, file := io.BytesIO())
    for other in (copy.deepcopy(norm), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert type(other) is DTensor and torch.equal(other.to_local(), norm.to_local())
    assert b"distopt." not in file.getvalue()  # It names none of our modules.


@on_ranks(1)
def test_one_rank_has_nothing_to_shard():
    assert not units(Run().wrap().train().model)


@on_devices(4)
def test_group_size_gives_hybrid_sharding():
    run = Run({"sharded": {"stage": 3, "group_size": 2}}).wrap().train()
    assert run.model.embed.weight.device_mesh.shape == (2, 2)
    run.optimizer.check_replicas()


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(1)
            self.base, self.low = base, nn.Sequential(nn.Linear(9, 2), nn.Linear(2, 37)).to(base.weight)

    def forward(self, x):
        return self.base(x) + self.low(x)


class Codes(nn.Parameter):
    pass


class Quantized(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight = Codes((layer.weight * 100).to(torch.int8), requires_grad=False)

    def forward(self, x):
        return x @ (self.weight.T.to(x.dtype) / 100)


def lora(model):
    model.requires_grad_(False)
    for layer in model.layers:
        layer.up = Adapted(layer.up)


def quantized(model):
    lora(model)
    for layer in model.layers:
        layer.down = Quantized(layer.down)


def recomputed(model):
    model.layers[1] = checkpoint_wrapper(model.layers[1])


def compiled(model):
    model.layers[0].compile(backend="eager")
    model.layers[1] = torch.compile(model.layers[1], backend="eager")


def shared_between_blocks(model):
    model.layers[2].up.weight = model.layers[0].up.weight


def edited_in_place(model):
    """The output of a linear layer is a view."""
    model.layers[0] = nn.Sequential(model.layers[0].up, nn.ReLU(inplace=True), model.layers[0].down)


@on_devices(2)
@pytest.mark.parametrize(
    "change", [lora, edited_in_place, quantized, recomputed, compiled, shared_between_blocks]
)
def test_other_kinds_of_models(change):
    run = Run(change=change).wrap().train()
    assert len(units(run.model)) == {shared_between_blocks: 2, edited_in_place: 5}.get(change, 4)


@on_devices(2)
def test_blocks_can_be_named_and_kept_until_backward():
    run = Run({"sharded": {"stage": 3, "blocks": ["layers.*.up"], "reshard": False}}).wrap().train(1)
    assert units(run.model) == ["", "layers.0.up", "layers.1.up", "layers.2.up"]
    loss = loss_of(run.model, 0)
    assert not isinstance(run.model.layers[0].up.weight, DTensor)
    loss.backward()


@on_devices(2)
def test_the_state_the_groups_and_a_scheduler_carry_over():
    run = Run()
    run.model.load_state_dict(run.reference.state_dict())
    run.model.offset.copy_(run.reference.offset)
    for model, optimizer in ((run.model, run.original), (run.reference, run.plain)):
        optimizer.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        loss_of(model, 0).backward()
        optimizer.step()
        optimizer.zero_grad()
    run.wrap()
    for step in range(2):
        run.original.scheduler.step(), run.plain.scheduler.step()
        run.train(1, step)


@on_devices(2)
@pytest.mark.parametrize(
    "strategy",
    [{"precision": {"reduce_dtype": "bf16"}}, {"compress": {"gradients": "int8"}}],
    ids=["bf16", "int8"],
)
def test_gradients_can_travel_narrow(strategy):
    run = Run(strategy, rule="sgd", dtype=torch.float32).wrap().train(rtol=0.02, atol=2e-3)
    assert (weights(run.model)["embed.weight"] - weights(run.reference)["embed.weight"]).abs().max() > 1e-6


@on_ranks(3)
@pytest.mark.parametrize("transport", ["p2p", "shared_memory", "collective"])
def test_fsdps_collectives_run_on_every_transport_and_outlast_the_optimizer(transport):
    run = Run({"transport": transport}).wrap().train()
    run.optimizer.close()
    torch.testing.assert_close(loss_of(run.model, 0), loss_of(run.reference, 0))


def one_stalls():
    run = Run({"timeout_s": 2}).wrap()
    if rank() == 1:
        return time.sleep(3)
    with pytest.raises(distopt.CommunicationError, match="the weights that FSDP gathers"):
        loss_of(run.model, 0)


@pytest.mark.slow
def test_timeout_s_holds_for_them():
    try:
        run(2, one_stalls)
    finally:
        close_pool(2, "cpu")


def hooked(model):
    model.embed.weight.register_hook(torch.neg)


@on_devices(2)
def test_all_refusals_come_before_the_model_is_touched():
    for arguments, message in [
        ({"strategy": {"sharded": {"stage": 3, "blocks": "nothing"}}}, "nothing. matches none"),
        ({"strategy": {"overlap": True}}, "FSDP decides when"),
        ({"strategy": {"lars": {"exclude": "nothing"}}}, "matches none"),
        ({"strategy": {"precision": {"state": "int8"}}}, "is float64"),
        ({"change": hooked}, "embed.weight has a hook"),
        ({"change": lambda model: rank() and model.layers.pop(0)}, "The ranks differ"),
    ]:
        run = Run(**arguments)
        before = bits(run.model)
        with pytest.raises(distopt.StrategyError, match=message):
            run.wrap()
        assert not units(run.model) and bits(run.model) == before
    run = Run()
    with pytest.raises(distopt.StrategyError, match="without DDP"):
        distopt.wrap(DistributedDataParallel(run.model), run.original, "zero3")
    with pytest.raises(distopt.StrategyError, match="only stage 3 shards the weights"):
        distopt.Strategy({"sharded": {"stage": 2, "reshard": False}})


def on_meta(run):
    """Its buffer says where it is to train."""
    offset = run.reference.offset.clone()
    with torch.device("meta"):
        run.model = Tied().double()
    run.held = trainable(run.model)
    run.original = OPTIMIZERS["adamw"](run.held)
    run.model.anchor = nn.Buffer(offset, persistent=False)
    return run.wrap()


@on_devices(3)
def test_a_model_on_the_meta_device_is_sharded_and_then_loaded(tmp_path):
    run = Run()
    distopt.export(folder := everyones(tmp_path)[0], run.reference)
    model = on_meta(run).model
    with pytest.raises(distopt.DistoptError, match=r"and \d+ more came from the meta device.*distopt.load"):
        loss_of(model, 0)
    distopt.load(folder, model)
    with pytest.raises(distopt.DistoptError, match=r"^offset came from the meta device.*init_empty_weights"):
        loss_of(model, 0)
    model.offset = model.anchor
    run.train()


@on_devices(4)
def test_or_initialised_in_place_after_which_its_copies_are_equal():
    run = on_meta(Run({"sharded": {"stage": 3, "group_size": 2}}))
    with torch.no_grad():
        for tensor in (*run.model.parameters(), run.model.offset):
            local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            local.copy_(torch.rand(local.shape, generator=torch.Generator().manual_seed(rank())) / 3)
        loss_of(run.model, 0)
    run.optimizer.check_replicas()
    run.reference.load_state_dict({name: whole(one) for name, one in run.model.state_dict().items()})
    run.reference.offset.copy_(run.model.offset)
    run.train()


@on_devices(2)
def test_it_is_enough_if_the_first_rank_has_the_weights():
    run = Run()
    if rank():
        empty = copy.deepcopy(run.model).to("meta")
        empty.head.weight = empty.embed.weight
        empty.offset, run.model = run.model.offset, empty
        run.held = trainable(run.model)
        run.original = OPTIMIZERS["adamw"](run.held)
    run.wrap().train()


@on_devices(2)
def test_a_checkpoint_passes_between_it_and_fast(tmp_path):
    root, first = everyones(tmp_path)[0], Run().wrap().train(2)
    for strategy in ({"sharded": {"stage": 2}}, {}):
        second = Run(strategy).wrap()
        distopt.load(distopt.save(root, first.model, first.optimizer), second.model, second.optimizer)
        second.reference, second.plain = first.reference, first.plain
        first = second.train(1, 5)


@on_ranks(2)
@pytest.mark.parametrize("transport", ["p2p", "shared_memory"])
def test_weights_that_were_fetched_ahead_for_a_skipped_block_do_not_outlive_an_edit(transport):
    run = Run({"transport": transport}).wrap().train(1)
    for model in (run.model, run.reference):
        layers = model.layers
        model.layers = layers[::2]
        with torch.no_grad():
            loss_of(model, 0)
            for param in layers[1].parameters():
                param.mul_(0.5)
        model.layers = layers
    run.train(2, 1)


@on_devices(2)
def test_ranks_that_take_different_paths_get_an_error_before_any_weight_moves():
    run = Run().wrap().train(1)
    layers = run.model.layers
    run.model.layers = nn.ModuleList([layers[0], layers[1 + rank()]])
    loss_of(run.model, 0).backward()
    run.model.layers = layers
    with pytest.raises(distopt.StrategyError, match="different blocks"):
        run.optimizer.step()
    run.optimizer.zero_grad()
    run.train(2, 1)


@on_ranks(2)
def test_what_was_never_filled_is_neither_saved_nor_exported(tmp_path):
    run = on_meta(Run(rule="adagrad"))
    with pytest.raises(distopt.CheckpointError, match="has not been filled"):
        distopt.save(tmp_path, run.model, run.optimizer)
    with pytest.raises(distopt.CheckpointError, match="has not been filled"):
        distopt.export(tmp_path, run.model)


@on_ranks(2)
def test_a_refused_backward_never_reaches_a_later_update():
    run = Run().wrap().train(1)
    with pytest.raises(distopt.DistoptError, match="asleep"), run.optimizer.asleep():
        loss_of(run.model, 0).backward()
    with pytest.raises(distopt.DistoptError):
        run.optimizer.step()
