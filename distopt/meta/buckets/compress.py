"""A bucket whose new weights travel as 8-bit codes.

An update moves the owner's exact weights. The owner then sends how far they are from the model's, rounded,
and all ranks add the same to the model's. What the rounding has left out goes with a later update.
"""

from collections.abc import Callable
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from distopt.kernels.blocks import filled_blocks, new_blocks
from distopt.kernels.codecs import codec_for
from distopt.meta.compress import EXACT, SHOWN
from distopt.plan import BLOCK
from distopt.runtime.buckets.bucket import OptimizedBucket
from distopt.runtime.buckets.optimizer import Updated
from distopt.runtime.buckets.reducer import Unsummed
from distopt.runtime.buckets.store import Weights
from distopt.runtime.core import bits
from distopt.runtime.core.bits import Bits
from distopt.runtime.core.hyperparams import UpdateArgs
from distopt.runtime.core.profiling import phase
from distopt.transport import Later, Pending, Prepared, Steps
from distopt.transport.coded import in_bytes


class ExactWeights(Weights):
    _shown: Tensor | None = None

    def __init__(self, of_model: Tensor) -> None:
        super().__init__(of_model)
        self.codec = codec_for(of_model.device, of_model.dtype)

    def allocate(self) -> dict[str, Tensor]:
        self.moved = self.newest = torch.empty_like(self.of_model)
        self._shown = torch.empty_like(self.of_model)
        return {EXACT: self.moved, SHOWN: self._shown}

    def follow_model(self) -> None:
        """In each block that the user has changed, the model's weights replace the exact ones."""
        if self._shown is not None:
            self.codec.take_edits(self.of_model, self._shown, self.moved)

    def show(self) -> None:
        if self._shown is not None:
            self._shown.copy_(self.of_model.copy_(self.moved))


class CodedBucket(OptimizedBucket):
    weights = ExactWeights
    _blocks: Tensor | None = None

    @cached_property
    def _filled(self) -> Prepared:
        return Prepared()

    def _all_blocks(self) -> Tensor:
        if self._blocks is None:
            self._blocks = new_blocks(self.plan.size // BLOCK, self.context.device)
        return self._blocks

    def _filled_by(self, used: Bits) -> Tensor:
        spans = [(slot.start, slot.stop) for slot in bits.pick(self.plan.slots, used)]
        return filled_blocks(spans, self.plan.size, self.context.device)

    def updating(self, grad: Tensor | Unsummed | None, used: Bits, args: UpdateArgs) -> Steps[list[Updated]]:
        if used or self.context.chain.bucket_followers:
            with phase("update"):
                self.store.keeper.follow_model()
        return (yield from super().updating(grad, used, args))

    def _expect(self, what: str) -> Callable[[], Pending]:
        return self.holders.transport.expect(self._all_blocks().view(-1), in_bytes(self.plan.cuts), what)

    def _send(self, start: Callable[[], Pending], used: Bits, args: UpdateArgs) -> Pending:
        store, flat, blocks = self.store, self.flat_params.flat, self._all_blocks()
        codec, own = cast(ExactWeights, store.keeper).codec, slice(store.start // BLOCK, store.stop // BLOCK)
        # A parameter without a gradient stays as it is, and so do all in an update that is skipped.
        filled = self._filled.get(None, used, self._filled_by, used)
        if args.skip is not None:
            filled = filled * (1 - args.skip).to(filled.dtype)
        store.allocate_for_stages()
        codec.encode_change(store.weights, store.model_weights, store[SHOWN], filled[own], blocks[own])
        arrivals = start()
        self._release_blocks()

        def take() -> None:
            arrivals.wait()
            for rows in (slice(0, own.start), slice(own.stop, len(blocks))):
                if rows.start < rows.stop:
                    codec.add_change(flat[rows.start * BLOCK : rows.stop * BLOCK], filled[rows], blocks[rows])

        return Pending([Later(take)])

    def _release_blocks(self) -> None:
        if self.context.scratch.fresh_is_cheap:
            self._blocks = None

    def rehearse_gather(self, what: str) -> None:
        self._expect(what)().wait()
        self._release_blocks()
