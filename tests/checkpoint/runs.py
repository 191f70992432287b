"""A model with every odd kind of parameter, the set-ups to train it in, and exact comparisons."""

import copy
import warnings

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distopt
from tests.places import is_simulated, own_device
from tests.ranks import rank, world
from tests.runtime.oracle import FORWARD, OPTIMIZERS, OVERLAP, SMALL_BUCKETS, STAGE_2, everyones, held

SHARDED = {"sharded": True}


class Zoo(nn.Module):
    def __init__(self, dtype=torch.float32, order=torch.channels_last, sparse=False, complex_=True):
        super().__init__()
        self.conv = nn.Conv2d(3, 7, 3, dtype=dtype).to(memory_format=order)
        self.norm = nn.BatchNorm1d(7, dtype=dtype)
        self.table = nn.Embedding(23, 7, sparse=sparse and not is_simulated(), dtype=dtype)
        self.frozen = nn.Linear(7, 7, dtype=dtype).requires_grad_(False)
        self.wide = nn.Linear(7, 33, dtype=dtype)
        self.tied = nn.Linear(7, 33, dtype=dtype)
        self.tied.weight = self.wide.weight
        self.late = nn.Linear(33, 2, dtype=dtype)
        self.never = nn.Linear(33, 2, dtype=dtype)
        self.gain = nn.Parameter(torch.ones((), dtype=dtype))
        self.empty = nn.Parameter(torch.ones(0, 3, dtype=dtype))
        self.wave = nn.Parameter(torch.randn(9, 11, dtype=torch.complex64 if complex_ else dtype))
        self.calls = 0
        self.to(own_device())

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, late):
        self.calls += 1
        device = self.gain.device  # All that is random comes from the host's generator.
        x = self.conv(torch.randn(4, 3, 3, 3).to(self.gain)).flatten(1)
        x = self.frozen(self.norm(x) + self.table(torch.randint(23, (4,)).to(device)))
        mask = nn.functional.dropout(torch.ones(4, 33, dtype=x.dtype), 0.3).to(device)
        x = self.wide(x) * self.tied(x).tanh() * mask * self.gain
        waves = self.wave * torch.rand(9, 11).to(device)
        loss = x.float().square().mean() + self.empty.sum() + waves.abs().mean()
        return loss + self.late(x).float().square().mean() if late else loss


class Counting(torch.optim.Optimizer):
    """Unknown to distopt: it counts in an attribute, and has nested state and a bf16 tensor of its own."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                state = self.state[param]
                if not state:
                    state.update(past=[torch.zeros_like(param)], size=torch.ones(2, dtype=torch.bfloat16))
                state["past"] = [0.5 * state["past"][0] + param.grad]
                state["size"] *= 0.93
                param.sub_(state["past"][0] * state["size"][0].item(), alpha=group["lr"] / self.count)


def _several(model):
    matrices = [model.wide.weight, model.late.weight]
    rest = [p for p in model.parameters() if all(p is not other for other in matrices)]
    return [torch.optim.Muon(matrices, lr=0.01), OPTIMIZERS["adamw"](rest)]


def _groups(model):
    params = list(model.parameters())
    groups = [{"params": params[::2], "amsgrad": True}, {"params": params[1::2], "lr": torch.tensor(0.02)}]
    return torch.optim.AdamW([*groups, {"params": []}], lr=0.01, foreach=False)


MAKERS = {name: lambda model, make=make: make(model.parameters()) for name, make in OPTIMIZERS.items()} | {
    "dampened": lambda model: torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, dampening=0.5),
    "rows": lambda model: torch.optim.Adagrad(model.parameters(), lr=0.05, initial_accumulator_value=0.1),
    "rmsprop": lambda model: torch.optim.RMSprop(model.parameters(), lr=0.01, momentum=0.5),
    "counting": lambda model: Counting(model.parameters()),
    "several": _several,
    "groups": _groups,
}
BF16 = {"dtype": torch.bfloat16, "complex_": False}
MASTERS = {"precision": {"master_weights": True}}
EMA = {"ema": {"decay": 0.7}}
SCALED = {"precision": {"loss_scale": {"dynamic": True, "init": 4.0, "growth_interval": 2}}}
MIRROR = SHARDED | {"ranks": {"last": {"sharded": False}}}
NO_SHARE = SHARDED | {"ranks": {0: {"sharded": {"share": 0}}}}
# The arguments of `Run`.
SETUPS = {
    "plain": {"strategy": {}},
    "stage1": {"strategy": SHARDED, "optimizer": "sgd"},
    "stage2": {"strategy": STAGE_2, "optimizer": "groups"},
    "overlap": {"strategy": OVERLAP, "optimizer": "dampened"},
    "forward": {"strategy": FORWARD},
    "mirror": {"strategy": MIRROR},
    "no-share": {"strategy": NO_SHARE, "optimizer": "adagrad"},
    "masters": {"strategy": STAGE_2 | MASTERS, **BF16},
    "bf16": {"strategy": SHARDED, **BF16},
    "loss-scale": {"strategy": SHARDED | SCALED | {"skip_nonfinite": True}},
    "accumulate": {"strategy": STAGE_2 | {"accumulate": {"steps": 2}, "clip": {"max_norm": 0.5}}},
    "lars": {"strategy": SHARDED | {"lars": True}, "optimizer": "sgd", "complex_": False},
    "sparse": {"strategy": SHARDED, "optimizer": "rows", "sparse": True},
    "unknown": {"strategy": {}, "optimizer": "rmsprop"},
    "unknown-sharded": {"strategy": NO_SHARE, "optimizer": "rmsprop"},
    "unknown-mirror": {"strategy": MIRROR, "optimizer": "counting"},
    "unknown-masters": {"strategy": OVERLAP | MASTERS, "optimizer": "counting", **BF16},
    "several": {"strategy": SHARDED, "optimizer": "several"},
    "ddp": {"strategy": SHARDED, "ddp": []},
    "ema": {"strategy": OVERLAP | MASTERS | EMA, **BF16},
    "unknown-ema": {"strategy": SHARDED | EMA, "optimizer": "rmsprop"},
}
# Here the ranks' weights differ too.
APART = {
    "local-sgd": {"strategy": {"local_sgd": {"steps": 4}} | MASTERS, **BF16},
    "local-ema": {"strategy": {"local_sgd": {"steps": 4}} | EMA},
    "local-unknown": {"strategy": {"local_sgd": {"steps": 4}}, "optimizer": "rmsprop"},
    "ignored": {"strategy": SHARDED, "ddp": ["conv.weight", "gain"]},
}


class Run:
    """Its data and its dropout come from torch's global generator."""

    def __init__(self, strategy=SHARDED, optimizer="adamw", ddp=None, seed=0, **options):
        torch.manual_seed(seed)
        self.model = self.module = Zoo(**options)
        self.make = MAKERS[optimizer]
        if ddp is not None:
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self.module, ddp)
            self.model = DistributedDataParallel(self.module, find_unused_parameters=True)
        self.optimizer = distopt.wrap(self.model, self.make(self.module), SMALL_BUCKETS | strategy)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 / (1 + step))
        torch.manual_seed(100 * seed + rank())

    def train(self, updates=3):
        while updates:
            self.optimizer.backward(self.model(late=self.scheduler.last_epoch >= 4))
            self.optimizer.step()
            self.optimizer.zero_grad()
            if self.optimizer.last_step.window_closed:
                self.scheduler.step()
                updates -= 1
        return self

    def save(self, root, **options):
        extras = {"extra": self.scheduler.state_dict(), "rank_extra": torch.get_rng_state()}
        return distopt.save(root, self.model, self.optimizer, **extras, **options)

    def load(self, path):
        loaded = distopt.load(path, self.model, self.optimizer)
        self.scheduler.load_state_dict(loaded.extra)
        if loaded.rank_extra is not None:
            torch.set_rng_state(loaded.rank_extra)
        return loaded

    def loop_state(self):
        return copy.deepcopy((self.module.state_dict(), self.scheduler.state_dict(), torch.get_rng_state()))

    def set_loop_state(self, saved):
        self.module.load_state_dict(saved[0])
        self.scheduler.load_state_dict(saved[1])
        torch.set_rng_state(saved[2])

    def everything(self):
        """This rank's weights, state and options, read without any state dict of the optimizer's."""
        own = held(self.optimizer)
        state = {name: own[param] for name, param in self.module.named_parameters() if param in own}
        state = {name: {k: v for k, v in entry.items() if k != "shard"} for name, entry in state.items()}
        groups = [{k: v for k, v in group.items() if k != "params"} for group in self.optimizer.param_groups]
        return copy.deepcopy({"model": dict(self.module.state_dict()), "state": state, "groups": groups})

    def whole(self):
        """The model and the whole state."""
        return copy.deepcopy({"model": dict(self.module.state_dict()), **self.optimizer.state_dict()})

    def level(self):
        """A forward begins with the first rank's buffers. This gives them to all ranks at once."""
        for buffer in self.module.buffers():
            buffer.copy_(everyones(buffer.cpu())[0])
        return self


def assert_identical(ours, theirs, where=""):
    if isinstance(theirs, torch.Tensor):
        assert ours.dtype == theirs.dtype and torch.equal(ours.cpu(), theirs.cpu()), f"{where} differs"
    elif isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_identical(ours[key], theirs[key], f"{where}/{key}")
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), where
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_identical(*pair, f"{where}/{index}")
    else:
        assert ours == theirs, where


def barrier():
    if world() > 1:
        torch.distributed.barrier()


def on_first_rank(action):
    barrier()
    if not rank():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            action()
    barrier()
