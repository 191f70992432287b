"""Gloo for the simulated device's tensors. As with CUDA's, they pass through the host, which waits."""

from torch import Tensor

from distopt.transport import Group, Later, Pending


def install():
    start = Group.start

    def staged(self, what, collective, result, *others, **options):
        on_host = [one.cpu() if isinstance(one, Tensor) else one for one in (result, *others)]
        message = start(self, what, collective, *on_host, **options)
        return Pending([message, Later(lambda: result.copy_(on_host[0], non_blocking=True))])

    Group.start = staged
