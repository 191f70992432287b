"""Parameter adapters: all that buckets and checkpoints assume about where a parameter's elements are."""

from typing import Any

import torch
from torch import Tensor

from distopt._compat import dtensor
from distopt._compat.dtensor import FsdpParam, is_dtensor, local_tensor
from distopt.errors import DistoptError
from distopt.runtime.core.tensors import as_real


class ParamAdapter:
    """Stands for a parameter that this rank has whole. A flat range holds its elements in their memory
    order, as reals."""

    tensors_over_memory = 1
    """How many the parameter itself consists of. Any further one is the user's."""
    repeats = False
    """A rank with another part of the parameter has the same elements of this, and gives them."""

    def __init__(self, param: Tensor, shared: bool) -> None:
        self.param, self.tensor, self.origin = param, local_tensor(param), dtensor.origin(param)
        """`tensor` is the plain one with this rank's elements, which begin at the index `origin`."""
        self.shared = shared
        """The other ranks have one of its name, and reduce its gradient. If not, it is `unshared`."""
        # `empty_like` keeps the strides of a dense tensor, such as a channels-last one.
        self.like = torch.empty_like(self.local(), device="meta")
        real, self.complex = as_real(self.like), param.is_complex()
        self.shape, self.strides = real.shape, real.stride()

    def local(self) -> Tensor:
        return self.tensor.data

    def point_to(self, home: Tensor) -> None:
        """Let the parameter use that memory for its local elements from now on."""
        self.tensor.data = home

    def move_to(self, home: Tensor) -> None:
        self.point_to(home.copy_(self.local()))

    def own_part(self, whole: Tensor) -> Tensor:
        """This rank's elements of a gradient or a state that has the parameter's shape."""
        return whole

    def as_gradient(self, local: Tensor) -> Tensor:
        """What `.grad` is, if this rank has these elements of it."""
        return local

    def locate(self, flat: Tensor, start: int) -> tuple[Tensor, int, Tensor]:
        """For the local reals from `start` on: the same as elements, the offset of the first, and `like`."""
        if not self.complex:
            return flat, start, self.like
        return (flat if len(flat) else flat.new_empty(0)).view(flat.dtype.to_complex()), start // 2, self.like

    def real(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides)

    def flat(self, local: Tensor) -> Tensor:
        """The reals of a tensor with the local shape, in the order of the memory. It may be a view."""
        real = as_real(local)
        if type(real) is not Tensor or real.stride() != self.strides or real.is_neg() or not real.data_ptr():
            ordered = torch.empty(self.shape.numel(), dtype=real.dtype, device=real.device)
            real = self.real(ordered).copy_(real)
        return real.as_strided([real.numel()], [1])

    def view(self, flat: Tensor) -> Tensor:
        return torch.view_as_complex(self.real(flat)) if self.complex else self.real(flat)


class DTensorParam(ParamAdapter):
    """A rectangular part of a tensor, or a copy of all of it."""

    param: Any
    mixes = False
    """The model also has plain parameters, or some on another mesh."""

    def as_gradient(self, local: Tensor) -> Tensor:
        return dtensor.as_gradient(self.param, local, self.mixes)

    def own_part(self, whole: Any) -> Tensor:
        if not is_dtensor(whole):
            sides = zip(self.origin, self.like.shape, strict=True)
            return whole[tuple(slice(first, first + size) for first, size in sides)]
        if whole.placements != self.param.placements:  # As the partial sums of sequence parallelism are.
            whole = whole.redistribute(placements=self.param.placements).to_local()
            return whole.wait() if hasattr(whole, "wait") else whole
        return local_tensor(whole)

    def follow(self, name: str) -> None:
        """Take the values back if torch has given the parameter another tensor."""
        if (now := local_tensor(self.param)) is not self.tensor and self.tensor.numel():
            self.local().copy_(now)
            setattr(self.param, dtensor.LOCAL, self.tensor)
            self.point_to(self.local())


class FsdpShard(DTensorParam):
    """Its memory has room for FSDP's padding."""

    tensors_over_memory = 2

    def __init__(self, fsdp: FsdpParam, shared: bool) -> None:
        fsdp.refresh()
        super().__init__(fsdp.param, shared)
        self._fsdp = fsdp
        self.point_to(self.local())

    def point_to(self, home: Tensor) -> None:
        super().point_to(home)
        if home.numel():
            self._fsdp.gather_from(home)

    def follow(self, name: str) -> None:
        if self._fsdp.param is not self.param:
            raise DistoptError(
                f"{name} was replaced after wrap(), as load_state_dict(assign=True) does. Load without "
                "`assign`, or before building the optimizer."
            )
        super().follow(name)
