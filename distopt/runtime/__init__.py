"""Runs a plan: from a gradient in an autograd hook to new weights on every rank.

docs/architecture.md follows one gradient through this package, and says which thread owns what.

Words
-----
plan, program    What runs where, as data (`distopt.plan`); the same as objects that a step replays.
slot             A parameter's place in a bucket. A set of slots, or of parameters, is `Bits`.
owned, held      The range of a bucket that a rank updates for all; the range that it has state for.
mirror           A rank with `sharded: false` among sharded ones. It holds all, and owns its share.
shared           A parameter that all ranks have. One that is `unshared` is not, and its spec says `local`.
spread, holders  How a parameter differs between ranks, under FSDP, tensor parallelism or `experts`; the
                 ranks that have the same part. A bucket's reduction, cuts and gather are among its `Holders`.
home, away       A parameter's range of its bucket; a parameter that the user has given other memory.
namesakes        Tensors that share a name, and are not parts of one tensor: the experts of several ranks.
solo             A reduction of this rank's gradient alone: of such a parameter, or under `local_sgd`.
kept, consumed   A `.grad` that shows the average; one whose gradient only distopt has.
weight           A sample weight: the number of items of which a loss is the mean. Tensors are `params`.
window           The micro-batches of one update.
folded, unsent   A gradient that is in this rank's own sum over the window; one that is not reduced yet.
live, used       A parameter that may get a gradient in this pass; one that has got one, on some rank.
                 The others keep their state and step count. A bucket that was never live is dormant.
bystander        A rank that joined a reduction from `step()`, without a backward of its own.
loose            A large gradient that travels from where autograd left it, and is not packed.
lane             A set of scratch buffers. Buckets that are under way at one time have different ones.
fixed            An update that has begun during backward, and that nothing can change any more.

A package imports only those before it: core, buckets, grads, setup, step, backward, state, and engine.py.
The buckets in meta/buckets build on core and buckets. The rest of distopt uses only the names below.
"""

from distopt.runtime.backward.ddp_hook import CommHook, has_foreign_hook
from distopt.runtime.buckets.optimizer_attributes import REPLACED, attributes, own_methods
from distopt.runtime.buckets.optimizer_clone import step_takes
from distopt.runtime.core.agreement import require_same, together
from distopt.runtime.core.boxes import Box, boxes, tiles
from distopt.runtime.core.context import Disagreement, RankContext
from distopt.runtime.core.header import Op
from distopt.runtime.core.pipe import Pipe, Stages
from distopt.runtime.core.profiling import Phase, recording
from distopt.runtime.core.progress import StepResult
from distopt.runtime.core.sharing import Sharing, plain_name
from distopt.runtime.core.tensors import digest, fingerprint, plain_parts, with_own_storage
from distopt.runtime.engine import Engine
from distopt.runtime.setup import blocks, cluster, layout, stages, unfilled, weight_sharding
from distopt.runtime.setup.inventory import Inventory, named_parameters, unwrap
from distopt.runtime.setup.planner import Planner, make_planner
from distopt.runtime.setup.same_work import Source, agree_on_strategy, require_same_work
from distopt.runtime.setup.wrapped import WRAPPED
from distopt.runtime.shard import MOMENTUM, SHARD, Frame, Shard
from distopt.runtime.state.param_state import SAME_BUILD, ParamState
from distopt.runtime.state.save import PROGRESS, loose_state, whole_entry

# fmt: off
__all__ = [  # noqa: RUF022
    # A running optimizer: `Engine`, with its `context`, `inventory`, `state` and `progress`.
    "Engine", "Op", "ParamState", "StepResult", "Disagreement", "WRAPPED",
    # Making one, or only its plan.
    "CommHook", "Inventory", "Planner", "RankContext", "Source", "REPLACED", "agree_on_strategy",
    "cluster", "has_foreign_hook", "make_planner", "require_same_work", "together",
    "Pipe", "Sharing", "Stages", "blocks", "layout", "plain_name", "require_same",
    "stages", "unfilled", "weight_sharding",
    # The layout of a saved state.
    "Box", "Frame", "Shard", "MOMENTUM", "PROGRESS", "SAME_BUILD", "SHARD", "boxes", "loose_state",
    "whole_entry",
    # Tools without state.
    "Phase", "attributes", "digest", "fingerprint", "named_parameters", "own_methods", "recording",
    "plain_parts", "step_takes", "tiles", "unwrap", "with_own_storage",
]
# fmt: on
