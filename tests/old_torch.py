"""Mends two faults of older torch in the ranks of tests. Both show without distopt, and 2.11 has neither."""

import torch
from torch.nn.utils import clip_grad

IS_OLD = torch.__version__ < "2.11"


def mend():
    if not IS_OLD:
        return
    from torch.distributed.pipelining import PipelineStage
    from torch.distributed.tensor import DTensor, Replicate

    # Neighbours greet each other with 8 bytes for a buffer of 4, at which Gloo aborts.
    PipelineStage._get_init_p2p_neighbors_ops = lambda self: []
    clip = clip_grad._clip_grads_with_norm_

    def clip_by_whole_norm(parameters, max_norm, norm, *rest):
        """The epsilon would be added to each rank's part of the norm."""
        if isinstance(norm, DTensor):
            norm = norm.redistribute(placements=[Replicate()] * norm.device_mesh.ndim)
        clip(parameters, max_norm, norm, *rest)

    clip_grad._clip_grads_with_norm_ = clip_by_whole_norm
