"""Muon and its extensions, one matrix at a time, in the plainest way."""

import torch

POLAR = [
    (4.0848, -6.8946, 2.927),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
]
# The options, and shapes that they fit.
EXTENSIONS = {
    "plain": ({}, [(9, 37), (37, 9), (12, 12)]),
    "stacks": ({}, [(5, 6, 20), (3, 7, 6)]),
    "filters": ({"flatten": True}, [(6, 3, 2, 2), (30, 2, 3), (4, 5)]),
    "heads": ({"split": 3}, [(12, 7), (2, 30, 4)]),
    "qkv": ({"split": [8, 2, 2]}, [(12, 4), (3, 12, 9)]),
    "coefficients": ({"ns_coefficients": POLAR + POLAR[-1:] * 3}, [(9, 37), (12, 12)]),
    "normuon": ({"row_beta": 0.9, "adjust_lr_fn": "match_rms_adamw"}, [(9, 37), (37, 9), (3, 7, 6)]),
    "normuon in blocks": ({"row_beta": 0.9, "split": [5, 7], "nesterov": False}, [(12, 6), (5, 12, 3)]),
}


class Formula(torch.optim.Optimizer):
    def __init__(self, params, lr=0.02, **options):
        defaults = {"weight_decay": 0.1, "momentum": 0.95, "nesterov": True, "split": 1}
        super().__init__(
            params, {"lr": lr, "ns_coefficients": [(3.4445, -4.775, 2.0315)] * 5} | defaults | options
        )

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                state, mu = self.state[param], group["momentum"]
                buffer = state["momentum_buffer"] = (
                    mu * state.get("momentum_buffer", 0) + (1 - mu) * param.grad
                )
                u = (1 - mu) * param.grad + mu * buffer if group["nesterov"] else buffer
                stack = u.flatten(1)[None] if group.get("flatten") or u.ndim == 2 else u
                split, rows = group["split"], stack.shape[1]
                sizes = [rows // split] * split if isinstance(split, int) else split
                update = [
                    torch.cat(
                        [self._block(x, group, state, (n, i)) for i, x in enumerate(matrix.split(sizes))]
                    )
                    for n, matrix in enumerate(stack)
                ]
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.sub_(group["lr"] * torch.stack(update).view(param.shape))

    def _block(self, u, group, state, key):
        rows, columns = u.shape
        x = (u.T if rows > columns else u) / u.norm().clamp(min=1e-7)
        for a, b, c in group["ns_coefficients"]:
            s = x @ x.T
            x = a * x + (b * s + c * s @ s) @ x
        x = x.T if rows > columns else x
        if (beta := group.get("row_beta")) is not None:
            v = state[key] = beta * state.get(key, 0) + (1 - beta) * x.square().mean(1, keepdim=True)
            even = x / (v.sqrt() + 1e-8)
            x = even * x.norm() / even.norm()
        return x * (
            0.2 * max(rows, columns) ** 0.5 if group.get("adjust_lr_fn") else max(1, rows / columns) ** 0.5
        )


class AsOne(torch.optim.Optimizer):
    """Two optimizers, for a framework that takes one."""

    def __init__(self, *parts):
        super().__init__([{"params": []}], {})
        self.parts, self.param_groups = parts, [group for part in parts for group in part.param_groups]

    def load_state_dict(self, state_dict):
        pass  # Accelerate's round trip would replace the groups.

    def step(self, closure=None):
        loss = closure and closure()
        for part in self.parts:
            part.step()
        return loss
