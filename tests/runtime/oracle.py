"""Small models, their data, and one plain process to compare with. Nothing here uses distopt's arithmetic."""

import contextlib
import copy
import functools
import math
import statistics
from collections import Counter
from fnmatch import fnmatchcase
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distopt
from distopt.optimizer import engine_of
from distopt.transport import Group
from tests.places import CPU, own_device, place
from tests.ranks import rank, world

OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=0.01),
    "adam": lambda params: torch.optim.Adam(params, lr=0.01, weight_decay=0.01, eps=1e-4),
    "adamw": lambda params: torch.optim.AdamW(params, lr=0.01, weight_decay=0.1, eps=1e-4),
    "adagrad": lambda params: torch.optim.Adagrad(params, lr=0.05, weight_decay=0.01, lr_decay=0.1, eps=1e-4),
}
SMALL_BUCKETS = {"bucket_mb": 0.002, "timeout_s": 60}
TRANSPORTS = ["shared_memory", "p2p", "collective"]
STAGE_2 = {"sharded": {"stage": 2}}
OVERLAP = {"sharded": True, "overlap": True}
FAST = STAGE_2 | {"overlap": {"into": "auto"}}
FORWARD = {"sharded": True, "overlap": {"into": "forward"}}
# One of each way in which a gradient can travel.
MODES = {"plain": {}, "stage1": {"sharded": True}, "stage2": STAGE_2, "overlap": OVERLAP, "forward": FORWARD}


def possible_here(strategy):
    """The other transports are for CPUs."""
    return strategy if place() == CPU else strategy | {"transport": "collective"}


class Net(nn.Module):
    """Odd sizes, so that tensors straddle shard edges. `extra` is used only on request."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(7, 33)
        self.second = nn.Linear(33, 21)
        self.head = nn.Linear(21, 3)
        self.extra = nn.Linear(21, 3)

    def forward(self, x, extra=True):
        hidden = self.second(self.first(x).tanh()).tanh()
        return self.head(hidden) + self.extra(hidden) if extra else self.head(hidden)


def build(cls=Net, dtype=torch.float64, seed=0, device=None):
    """On the rank's device. On all but the first rank, tests/ranks.py spoils its weights before `wrap`."""
    torch.manual_seed(seed)
    return cls().to(device or own_device(), dtype)


def batch(*key, items=4, dtype=torch.float64, device=None):
    generator = torch.Generator().manual_seed(hash(key) % 2**31)
    drawn = (torch.randn(items, width, generator=generator, dtype=torch.float64) for width in (7, 3))
    return (tensor.to(device or own_device(), dtype) for tensor in drawn)


def loss_of(model, *key, items=4, **options):
    param = next(model.parameters())
    x, y = batch(*key, items=items, dtype=param.dtype, device=param.device)
    return (model(x, **options) - y).square().mean()


class Layerwise:
    """The `lars` stage over a torch optimizer's groups, straight from the formulas, in float64."""

    def __init__(self, optimizer, model, options_for):
        self.optimizer, self.options_for = optimizer, options_for
        self.param_groups, self.zero_grad = optimizer.param_groups, optimizer.zero_grad
        self.names = {param: name for name, param in model.named_parameters()}
        self.memory = {param: {"t": 0, "m": 0.0, "v": 0.0} for param in self.names}

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                lars = self.options_for(self.names[param])
                if param.grad is not None and lars is not None:
                    param.copy_(self._moved(param, group, lars))
                    param.grad = None
        self.optimizer.step()

    def _moved(self, param, group, lars):
        w, g, memory, lr = param.double(), param.grad.double(), self.memory[param], group["lr"]
        excluded = any(
            param.ndim == rule["ndim"] if isinstance(rule, dict) else fnmatchcase(self.names[param], rule)
            for rule in lars.get("exclude", ())
        )
        decay = 0 if excluded else lars.get("weight_decay", group["weight_decay"])
        adapt = not excluded and (lars.get("always_adapt", True) or decay != 0)
        memory["t"] += 1
        if isinstance(self.optimizer, torch.optim.SGD):
            ratio = 1.0
            if adapt and w.norm() > 0 and g.norm() > 0:
                ratio = lars.get("coeff", 0.001) * w.norm() / (g.norm() + decay * w.norm())
            memory["m"] = group["momentum"] * memory["m"] + lr * ratio * (g + decay * w)
            return w - memory["m"]
        if isinstance(self.optimizer, torch.optim.Adagrad):
            memory["v"] = memory["v"] + g * g
            direction = g / (memory["v"].sqrt() + group["eps"])
            lr /= 1 + (memory["t"] - 1) * group["lr_decay"]
        else:
            beta1, beta2 = group["betas"]
            memory["m"] = beta1 * memory["m"] + (1 - beta1) * g
            memory["v"] = beta2 * memory["v"] + (1 - beta2) * g * g
            m, v = memory["m"] / (1 - beta1 ** memory["t"]), memory["v"] / (1 - beta2 ** memory["t"])
            direction = m / (v.sqrt() + group["eps"])
        u = direction + decay * w
        ratio = lars.get("coeff", 1) * w.norm() / u.norm() if adapt and w.norm() > 0 and u.norm() > 0 else 1.0
        return w - lr * ratio * u


class Average:
    """The `ema` stage over a model's weights, straight from the formula, in float64."""

    def __init__(self, model, decay, warmup=False):
        self.model, self.decay, self.warmup, self.count = model, decay, warmup, 0
        self.values = {name: param.detach().double().clone() for name, param in model.named_parameters()}

    def update(self):
        self.count += 1
        decay = min(self.decay, (1 + self.count) / (10 + self.count)) if self.warmup else self.decay
        for name, param in self.model.named_parameters():
            self.values[name] = decay * self.values[name] + (1 - decay) * param.detach().double()

    def check(self, model, optimizer):
        """Inside `ema_weights()` the model holds these values, and afterwards the bits that it had."""
        before = bits(model)
        with optimizer.ema_weights():
            assert_replicas_identical(model)
            for name, param in model.named_parameters():
                rtol = {torch.float64: 1e-9, torch.float32: 1e-4}.get(param.dtype, 2**-8)
                torch.testing.assert_close(
                    param.detach().cpu().double(),
                    self.values[name].cpu(),
                    rtol=rtol,
                    atol=rtol / 100,
                    msg=f"{name}: {{}}".format,
                )
        assert bits(model) == before


class Spikes:
    """The `skip_spikes` stage, straight from the formula."""

    def __init__(self, sigmas, window):
        self.sigmas, self.window, self.norms, self.skipped = sigmas, window, [], False

    def skips(self, model):
        """Judge the gradient that a model has."""
        grads = [param.grad.to_dense().double() for param in model.parameters() if param.grad is not None]
        self.norm, recent = math.sqrt(sum(grad.square().sum() for grad in grads)), self.norms[-self.window :]
        self.skipped = not math.isfinite(self.norm)
        if not self.skipped:
            self.norms.append(self.norm)
            if len(recent) >= self.window / 2:
                self.skipped = self.norm > statistics.mean(recent) + self.sigmas * statistics.stdev(recent)
        return self.skipped


def add_group(optimizer, group):
    """`add_param_group`, after which the Adagrad of torch 2.9 would lack the state for the new parameters."""
    optimizer.add_param_group(group)
    if type(optimizer) is torch.optim.Adagrad:
        added = optimizer.param_groups[-1]["params"]
        optimizer.state.update(torch.optim.Adagrad(added, **optimizer.defaults).state)


class Both(list):
    """A list of optimizers that one process steps in turn."""

    def step(self):
        for optimizer in self:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self:
            optimizer.zero_grad()

    @property
    def param_groups(self):
        return [group for optimizer in self for group in optimizer.param_groups]


class Pair:
    """A wrapped model, beside a copy that one process trains on all ranks' data."""

    @functools.cached_property
    def spikes(self):
        block = self.strategy.get("skip_spikes")
        return block and Spikes(**block)

    def __init__(
        self,
        strategy=None,
        optimizer="sgd",
        model=None,
        ddp=None,
        reference=None,
        wrapped=None,
        **wrap_options,
    ):
        """`wrapped` builds the optimizer to wrap, if that is not of the reference's class."""
        self.strategy = SMALL_BUCKETS | possible_here(strategy or {})
        make = OPTIMIZERS.get(optimizer, optimizer)
        self.module = build() if model is None else model
        self.reference = copy.deepcopy(self.module) if reference is None else reference
        self.plain = make(self.reference.parameters())
        if lars := self.strategy.get("lars"):
            self.plain = Layerwise(self.plain, self.reference, lambda name: {} if lars is True else lars)
        self.model = self.module if ddp is None else DistributedDataParallel(self.module, **ddp)
        self.original = (wrapped or make)(self.module.parameters())
        self.optimizer = distopt.wrap(self.model, self.original, self.strategy, **wrap_options)

    def follow(self, losses, weights=None, max_norm=None):
        """One update of the reference by the weighted mean of these losses. Returns the gradient's norm."""
        losses = list(losses)
        weights = [1] * len(losses) if weights is None else weights
        sum(loss * weight for loss, weight in zip(losses, weights, strict=True) if weight).div(
            sum(weights)
        ).backward()
        grads = {
            name: param.grad for name, param in self.reference.named_parameters() if param.grad is not None
        }
        self.norms = {name: grad.to_dense().norm().item() for name, grad in grads.items()}
        if self.spikes and self.spikes.skips(self.reference):
            self.plain.zero_grad()
            return None
        if max_value := self.strategy.get("clip", {}).get("max_value"):
            nn.utils.clip_grad_value_(self.reference.parameters(), max_value)
        max_norm = max_norm or self.strategy.get("clip", {}).get("max_norm")
        norm = max_norm and nn.utils.clip_grad_norm_(self.reference.parameters(), max_norm)
        self.plain.step()
        self.plain.zero_grad()
        return norm

    def step(self, loss):
        """One update of both, where `loss(model, rank)` is a rank's loss."""
        loss(self.model, rank()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.follow(loss(self.reference, other) for other in range(world()))
        self.check()

    def train(self, steps=3, start=0):
        for step in range(start, start + steps):
            self.step(lambda model, other, step=step: loss_of(model, step, other))

    def sides(self):
        """For what a loop does alike with and without distopt."""
        return (self.module, self.optimizer), (self.reference, self.plain)

    def check(self, **tolerance):
        assert_same_weights(self.module, self.reference, **tolerance)
        assert_replicas_identical(self.module)


def assert_same_weights(model, reference, **tolerance):
    ours, theirs = dict(model.named_parameters()), dict(reference.named_parameters())
    for name, expected in theirs.items():
        wide = expected.dtype in (torch.float64, torch.complex128)
        bounds = tolerance or ({"rtol": 1e-9, "atol": 1e-11} if wide else {"rtol": 1e-4, "atol": 2e-6})
        torch.testing.assert_close(
            ours[name].detach().cpu(), expected.detach().cpu(), msg=f"{name}: {{}}".format, **bounds
        )


def held(optimizer):
    """The state as this rank holds it: of a sharded tensor, its own elements in a row."""
    optimizer.synchronize()
    return engine_of(optimizer).state.entries()


def bits(model):
    return b"".join(
        bytes(p.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
        for p in model.parameters()
        if p.numel()
    )


@contextlib.contextmanager
def count_sent_bytes():
    """What this rank sends point to point, as headers ("control") and as tensors ("data")."""
    sent, send = Counter(), Group.send

    def counting(self, tensor, peer, tag, what):
        sent["control" if tensor.dtype == torch.uint8 or "norm" in what else "data"] += tensor.nbytes
        return send(self, tensor, peer, tag, what)

    with mock.patch.object(Group, "send", counting):
        yield sent


def everyones(value, group=None):
    values = [value] * (dist.get_world_size(group) if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value, group)
    return values


def assert_replicas_identical(model, group=None):
    assert len(set(everyones(bits(model), group))) == 1, "the replicas differ"
