"""`torch.compile`, activation checkpoints and `save_pretrained` on a wrapped model; FSDP1."""

import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)

import distopt
from tests.docs.examples import runs
from tests.ranks import on_ranks, rank
from tests.runtime.oracle import (
    FORWARD,
    MODES,
    OPTIMIZERS,
    SMALL_BUCKETS,
    STAGE_2,
    Pair,
    assert_same_weights,
    batch,
    bits,
    build,
    loss_of,
)
from tests.runtime.test_forward import slowed

BUSY = FORWARD | STAGE_2 | {"accumulate": {"steps": 2}, "clip": {"max_norm": 0.1}}
STRATEGIES = MODES | {"many stages": BUSY}


def train(pair, run, loss=loss_of, updates=3):
    """Updates are slow, and nothing but the model waits for them, so a stale weight would show."""
    window = pair.strategy.get("accumulate", {}).get("steps", 1)
    for update in range(updates):
        steps = range(update * window, (update + 1) * window)
        pair.follow(loss(pair.reference, step, other) for step in steps for other in range(2))
    with pytest.MonkeyPatch.context() as patch:
        slowed(patch, lambda _: time.sleep(0.003))
        for step in range(updates * window):
            loss(run, step, rank()).backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()


def squared_error(model, *key):
    x, y = batch(*key)
    return (model(x) - y).square().mean()


def counting_backend():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def rewrap(pair, model, strategy):
    """The same weights under another strategy, so that one trace serves all."""
    pair.optimizer.close()
    pair.strategy = SMALL_BUCKETS | strategy
    pair.plain = OPTIMIZERS["sgd"](pair.reference.parameters())
    pair.optimizer = distopt.wrap(model, OPTIMIZERS["sgd"](model.parameters()), pair.strategy)


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("ddp", [None, {}], ids=["module", "ddp"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_compiled_model_is_traced_once(when, ddp):
    backend, pair = counting_backend(), Pair(ddp=ddp)
    compiled = torch.compile(pair.model, backend=backend)
    if when == "before":
        pair.optimizer.close()
        squared_error(compiled, 0).backward()
        compiled.zero_grad()
    for strategy in STRATEGIES.values():
        rewrap(pair, compiled if when == "before" else pair.model, strategy)
        train(pair, compiled, squared_error)
        pair.check()
    assert backend.frame_count == 1


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh()


class Deep(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(7, 19), *(Block(19, 19) for _ in range(3)), nn.Linear(19, 3))


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("ddp", [None, {}], ids=["module", "ddp"])
def test_blocks_that_share_one_graph(ddp):
    backend, model = counting_backend(), build(Deep)
    for block in list(model)[1:-1]:
        block.compile(backend=backend, fullgraph=True)
    pair = Pair(model=model, reference=build(Deep), ddp=ddp)
    for strategy in STRATEGIES.values():
        rewrap(pair, pair.model, strategy)
        train(pair, pair.model, squared_error)
        pair.check()
    assert backend.frame_count == 1


@on_ranks(2)
@pytest.mark.parametrize("ddp", [None, {}], ids=["module", "ddp"])
@pytest.mark.parametrize("kind", CheckpointImpl)
def test_activation_checkpoints(kind, ddp):
    for strategy in STRATEGIES.values():
        model, forwards = build(Deep), []
        model[1].register_forward_pre_hook(lambda *_, forwards=forwards: forwards.append(1))
        wrapper = partial(checkpoint_wrapper, checkpoint_impl=kind)
        apply_activation_checkpointing(model, wrapper, lambda part: type(part) is Block)
        pair = Pair(strategy, model=model, reference=build(Deep), ddp=ddp)
        train(pair, pair.model, squared_error)
        torch.testing.assert_close(model.state_dict(), pair.reference.state_dict(), rtol=1e-9, atol=1e-11)
        assert len(forwards) == (12 if strategy is BUSY else 6)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 23, "n_positions": 8, "n_embd": 12, "n_layer": 2, "n_head": 2}
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0, use_cache=False))


def next_token(model, *key):
    tokens = torch.randint(23, (2, 8), generator=torch.Generator().manual_seed(hash(key) % 2**31))
    return model(tokens, labels=tokens).loss


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("name", STRATEGIES)
def test_a_checkpointed_transformer_is_saved_right_after_a_step(name, tmp_path):
    pair = Pair(STRATEGIES[name], model=gpt2())
    model = pair.module
    model.activation_checkpointing_enable({"use_reentrant": name in ("stage1", "overlap", "many stages")})
    train(pair, model, next_token, updates=2)
    if rank() == 0:
        model.save_pretrained(tmp_path / "trained")
    dist.barrier()
    loaded = type(model).from_pretrained(tmp_path / "trained")
    assert bits(loaded) == bits(model)
    assert_same_weights(loaded, pair.reference)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert model.lm_head.weight is model.transformer.wte.weight
    # The tied weight is there once, and nothing else of the flat buffers.
    assert (tmp_path / "trained/model.safetensors").stat().st_size < len(bits(model)) + 3000
    train(pair, model, next_token, updates=1)
    pair.check()


@on_ranks(2)
@runs("docs/differences.md", code="torch.compile(")
def test_the_compiled_example(code, tmp_path):
    torch.compiler.reset()
    pair = Pair(optimizer=partial(torch.optim.AdamW, lr=3e-4))
    pair.optimizer.close()
    code = code.replaced({"torch.compile(model)": 'torch.compile(model, backend="aot_eager")'})
    names = code.python(tmp_path, model=pair.module)
    pair.optimizer = names["optimizer"]
    train(pair, names["compiled"], squared_error)
    pair.check()


def fsdp1(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


SHARDINGS = {
    "whole": (fsdp1, "The model"),
    "original parameters": (partial(fsdp1, use_orig_params=True), "The model"),
    "in a part": (lambda model: nn.ModuleDict({"body": fsdp1(model)}), "body"),
}


@pytest.mark.slow
@on_ranks(2)
@pytest.mark.parametrize("how", SHARDINGS)
def test_the_first_fsdp_is_refused_for_the_second(how):
    shard, cause = SHARDINGS[how]
    model = shard(build(dtype=torch.float32))
    optimizer = torch.optim.SGD([param for param in model.parameters() if param.requires_grad])
    with pytest.raises(distopt.StrategyError, match=f"{cause} is a FullyShardedDataParallel.*fully_shard"):
        distopt.wrap(model, optimizer, SMALL_BUCKETS)
    optimizer.step()
