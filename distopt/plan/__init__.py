"""From a policy and parameter shapes to buckets, owners and predicted bytes. No torch, no processes."""

from distopt.plan.flow import Flow, Portion, portions_of
from distopt.plan.layout import BucketPlan, ParamSpec, Piece, Setting, Slot, make_buckets
from distopt.plan.ownership import Ownership
from distopt.plan.plan import Plan
from distopt.plan.policy import Consumer, Policy
from distopt.plan.schedule import INSTEAD, TOO_LATE, Schedule, Timing
from distopt.plan.spread import Cause, Split, Spread
from distopt.plan.storage import MASTER, ElementState, Residence
from distopt.plan.wire import ALIGN, BLOCK, BLOCK_BYTES, ITEM_BYTES, Wire

__all__ = [
    "ALIGN",
    "BLOCK",
    "BLOCK_BYTES",
    "INSTEAD",
    "ITEM_BYTES",
    "MASTER",
    "TOO_LATE",
    "BucketPlan",
    "Cause",
    "Consumer",
    "ElementState",
    "Flow",
    "Ownership",
    "ParamSpec",
    "Piece",
    "Plan",
    "Policy",
    "Portion",
    "Residence",
    "Schedule",
    "Setting",
    "Slot",
    "Split",
    "Spread",
    "Timing",
    "Wire",
    "make_buckets",
    "portions_of",
]
