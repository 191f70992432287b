"""What step.py trains: the models, their batches and their losses."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import reference
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distopt.demo.model import GPT

SEQUENCE = 64
TINY_WIDTH = 32
CLASSES = 10

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: Callable[[], Batch]
    """Random inputs, and the classes that the model should give them."""
    miniature: "Workload | None" = None
    """The same kind of work, in a few milliseconds."""

    def shrunk(self) -> "Workload":
        return self.miniature or self


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = batch
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


class BasicBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(_conv(before, after, 3, stride), nn.ReLU(), _conv(after, after, 3, 1))
        self.shortcut = nn.Identity() if stride == 1 else _conv(before, after, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


def _conv(before: int, after: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after))


def resnet18(width: int = 64) -> nn.Module:
    widths = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = [_conv(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 1000)]
    return nn.Sequential(*stem, *map(BasicBlock, widths, widths[1:]), *head)


class TinyTensors(nn.Module):
    """Residual layers so small that a step costs by the tensor, not by the byte."""

    def __init__(self, tensors: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(TINY_WIDTH, TINY_WIDTH) for _ in range(tensors // 2))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x.add(layer(x), alpha=0.03)
        return x


class LlamaBlock(nn.Module):
    """Three query heads share a key, and the MLP has a gate. It leaves out the rotation of positions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        linear, hidden = partial(nn.Linear, bias=False), width * 8 // 3
        self.query, self.out = linear(width, width), linear(width, width)
        self.key, self.value = linear(width, width // 3), linear(width, width // 3)
        self.gate, self.up, self.down = linear(width, hidden), linear(width, hidden), linear(hidden, width)
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        y, size = self.norms[0](x), x.shape[-1] // 9
        heads = (
            one(y).unflatten(-1, (-1, size)).transpose(1, 2) for one in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)  # type: ignore[arg-type]
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.gate(y := self.norms[1](x))) * self.up(y))


class Llama(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens, self.norm = nn.Embedding(vocabulary, width), nn.RMSNorm(width)
        self.blocks = nn.Sequential(*(LlamaBlock(width) for _ in range(layers)))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(tokens))))


def _text(vocabulary: int, tokens: int) -> Batch:
    length = min(tokens, SEQUENCE)
    text = torch.randint(vocabulary, (tokens // length, length + 1))
    return text[:, :-1], text[:, 1:]


def _noise(*shape: int) -> Batch:
    return torch.randn(shape), torch.randint(CLASSES, shape[:1])


def gpt(tokens: int) -> Workload:
    """The reference model, at that many tokens per rank."""
    miniature = Workload(partial(GPT, 256, width=32), partial(_text, 256, SEQUENCE))
    return Workload(reference.GPT, partial(_text, reference.VOCABULARY, tokens), miniature)


LARGE_GPT = replace(
    gpt(SEQUENCE), model=partial(GPT, reference.VOCABULARY, reference.CONTEXT, 1024, layers=25, heads=16)
)
NARROW_GPT = Workload(
    partial(GPT, 256, width=16, layers=12),
    partial(_text, 256, 4),
    Workload(partial(GPT, 256, width=16), partial(_text, 256, 4)),
)
LLAMA = Workload(
    partial(Llama, reference.VOCABULARY, 576, 7),
    partial(_text, reference.VOCABULARY, SEQUENCE),
    Workload(partial(Llama, 256, 36, 2), partial(_text, 256, SEQUENCE)),
)
CNN = Workload(
    resnet18, partial(_noise, 8, 3, 64, 64), Workload(partial(resnet18, 4), partial(_noise, 8, 3, 64, 64))
)
TINY_TENSORS = Workload(
    partial(TinyTensors, 2000),
    partial(_noise, 8, TINY_WIDTH),
    Workload(partial(TinyTensors, 20), partial(_noise, 8, TINY_WIDTH)),
)
