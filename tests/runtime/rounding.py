"""What `compress` does, straight from docs/stages.md, in NumPy and in one process."""

import copy

import numpy as np
import torch

from tests.runtime.oracle import assert_replicas_identical, assert_same_weights


def rounded(tensor, factor=1.0):
    """As it arrives, times a factor, in fp32."""
    flat = tensor.detach().cpu().float().numpy().ravel()
    blocks = np.pad(flat, (0, -len(flat) % 256)).reshape(-1, 256)
    scales = np.maximum(np.abs(blocks).max(1, keepdims=True) / np.float32(127), np.float32(2.0**-126))
    values = np.rint(blocks * (1 / scales)) * (scales * np.float32(factor))
    return torch.from_numpy(values.ravel()[: len(flat)]).view(tensor.shape)


class Rounding:
    """The oracle for a float64 model. The pair's reference has the exact weights, and `shown` the model's.

    `twice` says that the sum travels back to all ranks. `every` says that each micro-batch is reduced.
    """

    def __init__(self, pair, twice, every=False, group_size=None):
        self.pair, self.shown, self.keys = pair, copy.deepcopy(pair.reference), pair.strategy["compress"]
        self.twice, self.every, self.group_size = twice or group_size, every, group_size

    def after_backward(self):
        pass

    def _gradients(self, loss):
        params = {name: param for name, param in self.shown.named_parameters() if param.requires_grad}
        grads = torch.autograd.grad(loss, list(params.values()), allow_unused=True)
        return {name: grad for name, grad in zip(params, grads, strict=True) if grad is not None}

    def _reduce(self, terms, total):
        """`terms` has the rank, the weight and the gradient of each micro-batch."""
        if not self.keys.get("gradients"):
            return sum(weight * grad for _, weight, grad in terms) / total
        size, result = self.group_size or 1, 0
        for sender in sorted({index // size for index, _, _ in terms}):
            own = [(weight, grad) for index, weight, grad in terms if index // size == sender]
            weighted, weight = sum(weight * grad for weight, grad in own), sum(weight for weight, _ in own)
            result += (
                rounded(weighted / total) if self.group_size else rounded(weighted / weight, weight / total)
            )
        return (rounded(result) if self.twice else result).double()

    def follow(self, loss, parts, weights):
        """One update. A part is (update, micro-batch, rank, ...), and `loss(model, part)` its loss."""
        work = [
            (part[1] if self.every else 0, part[2], weight, self._gradients(loss(self.shown, part)))
            for part, weight in zip(parts, weights, strict=True)
            if weight
        ]
        means, total = {}, 0
        for turn in sorted({turn for turn, *_ in work}):
            now = [item[1:] for item in work if item[0] == turn]
            before, total = total, total + sum(weight for _, weight, _ in now)
            means = {name: mean * (before / total) for name, mean in means.items()}
            for name in {name for *_, grads in now for name in grads}:
                zero = torch.zeros_like(self.shown.get_parameter(name))
                terms = [(index, weight, grads.get(name, zero)) for index, weight, grads in now]
                means[name] = means.get(name, 0) + self._reduce(terms, total)
        exact = dict(self.pair.reference.named_parameters())
        self.pair.follow([sum((exact[name] * mean).sum() for name, mean in means.items())])
        if self.pair.spikes and self.pair.spikes.skipped:
            return
        with torch.no_grad():
            for name in means:
                shown = self.shown.get_parameter(name)
                coded = self.keys.get("weights") and not self.group_size
                shown.copy_(shown + rounded(exact[name] - shown) if coded else exact[name])

    def check(self):
        assert_same_weights(self.pair.module, self.shown)
        assert_replicas_identical(self.pair.module)
