"""Packs parameters into buckets: flat ranges that are reduced, updated and gathered as one."""

import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from distopt.plan import matrices
from distopt.plan.accumulation import LocalAccumulation
from distopt.plan.ownership import Cuts, Dealer, Ownership
from distopt.plan.policy import Policy
from distopt.plan.spread import Spread
from distopt.plan.storage import MASTER, Columns, Residence
from distopt.plan.wire import ALIGN, ITEM_BYTES, Wire

_PLAIN = Wire()
# No portion need be a smaller part of the gradient than this, so a large model keeps large messages.
_LEAST_PORTION = 1 / 128
# A bucket of whole tensors may grow by this much to get equal parts, which take one collective.
_MOST_PADDING = 1 / 4


class BlockPlace(NamedTuple):
    """Where a parameter lies among others that have to stay as they are in memory, as cuDNN's RNNs do."""

    block: str
    offset: int
    block_numel: int


@dataclass(frozen=True)
class ParamSpec:
    """What planning needs to know of a parameter. A complex one counts as twice as many reals."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    numel: int
    """Both are of this rank's part."""
    optimizer: int | None = None
    """Position in the list of optimizers. None: the gradient is averaged, and nothing more."""
    group: int = -1
    states: int | None = 0
    """State tensors of its size. None: the optimizer is not one that distopt knows."""
    layerwise: bool = False
    """Its update needs the norms of the whole tensor."""
    frozen: bool = False
    sparse: bool = False
    rows_only: bool = False
    """It is sparse, and an update moves only the rows that have a gradient."""
    local: bool = False
    """Each rank has its own."""
    cohort: int = 0
    """How many `add_param_group` calls it took to bring it in."""
    table: bool = False
    """Only an embedding reads it, so most rows of a dense gradient are zero."""
    place: BlockPlace | None = None
    state_format: str | None = None
    """What the optimizer asks for. `storage` says what the state gets."""
    row_wise: bool = False
    """Its state has one number for each row."""
    spread: Spread | None = None
    padding: int = 0
    """By how much another rank's part is larger."""
    dtensor: bool = False
    cost: int = 0
    """If its rule needs whole matrices: the operations of an update, which are the same on all ranks."""
    joint: bool = False
    """Its update needs the other ranks' parts too."""
    piecewise: bool = False
    """An unknown optimizer updates this rank's part of it by itself."""
    row_dims: int = 1
    """How many of its first dimensions count rows."""
    row_states: int = 0
    """State tensors with one number for each row, beside its `states`."""

    @property
    def whole(self) -> bool:
        """No cut between owners may go through it."""
        return self.states is None or self.cost > 0

    @property
    def room(self) -> int:
        """The same on all ranks, which therefore have the same buckets and cuts."""
        return self.numel + self.padding

    @property
    def kind(self) -> tuple:
        """Only parameters of one kind can share a bucket."""
        return (
            self.cohort,
            self.optimizer,
            self.dtype,
            self.frozen,
            self.local,
            self.state_format,
            self.spread,
            self.joint,
        )

    @property
    def row_width(self) -> int:
        return max(1, math.prod(self.shape[self.row_dims :]))


@dataclass(frozen=True)
class Setting:
    """What the layout depends on, beside the policy and the parameters."""

    bucket_bytes: float
    transport: str
    """A value of the strategy's key, other than `auto`."""
    backend: str = "gloo"
    kernel_widens: bool = True
    """The update reads a gradient that is narrower than the masters as it is, without a copy."""
    matrix_factor: int = 1
    """So many times larger are the buckets of whole matrices that are not sharded."""

    @property
    def direct(self) -> bool:
        """Each part goes straight to its owner, who adds in fp32 or wider."""
        return self.transport in ("p2p", "shared_memory")


def storage(spec: ParamSpec, columns: Columns) -> tuple[str | None, bool]:
    """The format of a parameter's state, unless that is the plain one, and whether its masters are packed."""
    known = spec.optimizer is not None and spec.states is not None
    wanted = (columns.state_format or spec.state_format) if known else None
    # Codes come in groups, which neither a few rows of a table nor the slots of a block are aligned to.
    wanted = "fp32" if wanted and (spec.sparse or spec.place is not None) else wanted
    plain = spec.row_wise or (wanted, columns.state_dtype(spec.dtype)) == ("fp32", "float32")
    packed = columns.packed and known and spec.dtype == "bfloat16"
    return None if plain else wanted, packed


def residence(spec: ParamSpec, policy: Policy, rank: int) -> Residence:
    """A sparse table picks its rows on the model's device, and an unknown optimizer may run only there."""
    return Residence() if spec.sparse or spec.states is None else policy.residences[rank]


class Slot(NamedTuple):
    param: int
    start: int
    stop: int


class Piece(NamedTuple):
    """A part of a slot, in the bucket's coordinates, and the owner of its first element."""

    slot: int
    start: int
    stop: int
    owner: int


@dataclass(frozen=True)
class BucketPlan:
    slots: tuple[Slot, ...]
    cuts: Sequence[int]
    """Rank r of each group owns `cuts[r]:cuts[r + 1]`. Unsharded, they only divide the work of reducing."""
    dtype: str
    """Of the weights."""
    state_dtype: str
    """Of the gradient that the update takes and, without a `state_format`, of the optimizer's state."""
    state_format: str | None
    packed: bool
    row_wise: bool
    wire_dtype: str
    stage_state: tuple[tuple[str, str, float | None], ...]
    """The name, dtype and first value of what the stages keep for each element."""
    optimizer: int | None
    sharded: bool
    consumed: bool
    """The reduced gradient is not put back in `.grad`."""
    scatter: bool
    """Only its owner receives each part of the reduced gradient."""
    sparse: bool
    local: bool
    frozen: bool
    table: bool
    """It is one such table, and nothing else."""
    block: bool
    """It is one block, whose slots need not be aligned, and whose gaps must stay zero."""
    spread: Spread | None = None
    """If there is one, ranks are counted among its `reducers`, here and in `cuts`."""
    gradients: Wire = _PLAIN
    weights: Wire = _PLAIN
    portions: int = 1
    """In how many a gradient that is too large for the scratch buffers passes through them."""
    computers: tuple[int, ...] = ()
    """If its tensors are `joint`: for each slot, the member of the team that gets it whole."""

    @property
    def sum_dtype(self) -> str:
        """Of the reduced gradient."""
        return self.state_dtype if self.consumed else self.dtype

    @property
    def staged(self) -> bool:
        """Whether the gradient is packed into scratch. If not, it is summed in the memory where it stays."""
        return (self.sharded and self.consumed) or self.wire_dtype != self.sum_dtype

    @property
    def alignment(self) -> int:
        """Of its slots and cuts. So nothing that a wire encodes as one has two tensors, or two owners."""
        return max(self.gradients.alignment, self.weights.alignment)

    @property
    def size(self) -> int:
        return self.cuts[-1]

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_BYTES[self.dtype]

    def owned(self, rank: int) -> tuple[int, int]:
        position = rank % (len(self.cuts) - 1)
        return self.cuts[position], self.cuts[position + 1]

    def held(self, rank: int, ownership: Ownership) -> tuple[int, int]:
        """The range that `rank` has state for."""
        return self.owned(rank) if self.sharded and rank not in ownership.mirrors else (0, self.size)

    def pieces(self, *edges: int) -> list[Piece]:
        """The slots from the first edge to the last, cut at the others."""
        pieces = []
        for start, stop in pairwise(edges):
            for index, slot in enumerate(self.slots):
                low, high = max(slot.start, start), min(slot.stop, stop)
                if low < high:
                    pieces.append(Piece(index, low, high, bisect_right(self.cuts, low) - 1))
        return pieces

    def owners(self, slot: Slot) -> range:
        """From the first to the last rank with a part of `slot`."""
        first = min(bisect_right(self.cuts, slot.start), len(self.cuts) - 1) - 1
        return range(first, max(bisect_right(self.cuts, slot.stop - 1), first + 1))


def make_buckets(specs: Sequence[ParamSpec], policy: Policy, setting: Setting) -> list[BucketPlan]:
    """The buckets, in the order in which backward usually fills them. Each rank's local ones come last.

    A later cohort leaves the optimizer's earlier buckets as they are, so their state stays in place.
    """
    dealers: dict[tuple, Dealer] = {}
    buckets, burdens = [], _burdens(specs) if policy.ownership.by_compute else {}
    totals = Counter[int]()
    for spec in specs:
        totals[spec.cohort] += spec.room * ITEM_BYTES[spec.dtype]
    runs = [(members, None) for members in _members(specs, policy, setting)]
    for members, workers in (*runs, *_dealt(specs, policy, setting.bucket_bytes)):
        first = specs[members[0]]
        own = _ownership(first, policy)
        if (key := (first.cohort, first.frozen, first.spread)) not in dealers:
            dealers[key] = Dealer((own.shares or [1] * own.size)[: own.owners])
        bucket = _bucket(members, specs, policy, own, setting, dealers[key], burdens, workers)
        limit = max(setting.bucket_bytes, totals[first.cohort] * _LEAST_PORTION)
        # Only a single tensor travels in portions. A direct transport has chunks of its own.
        oversized = len(members) == 1 and bucket.nbytes >= 2 * limit > 0
        if oversized and not (setting.direct or bucket.sparse or bucket.block or bucket.local):
            most = max(1, bucket.size // bucket.alignment // own.owners)
            bucket = replace(bucket, portions=min(math.ceil(bucket.nbytes / limit), most))
        buckets.append(bucket)
    return sorted(buckets, key=lambda bucket: (bucket.local, -min(slot.param for slot in bucket.slots)))


def _ownership(spec: ParamSpec, policy: Policy) -> Ownership:
    return policy.ownership.among(spec.spread.reducers(0)) if spec.spread else policy.ownership


def _team_size(spec: ParamSpec, policy: Policy) -> int:
    return len(matrices.team(spec.spread, policy, 0)) if spec.joint and spec.spread else 1


def is_dealt(spec: ParamSpec, policy: Policy) -> bool:
    """Whether its bucket is made for the work of the ranks, and not only to have a size."""
    return spec.joint or (
        spec.cost > 0 and not (spec.local or spec.place) and _ownership(spec, policy).sharded
    )


def _dealt(
    specs: Sequence[ParamSpec], policy: Policy, limit: float
) -> Iterator[tuple[list[int], dict[int, int]]]:
    """The members of such buckets, and their workers: one for each owner and each member of its team."""
    kinds: dict[tuple, list[int]] = defaultdict(list)
    for index in (index for index in reversed(range(len(specs))) if is_dealt(specs[index], policy)):
        kinds[specs[index].kind].append(index)
    dealers: dict[tuple, Dealer] = {}
    for members in kinds.values():
        first = specs[members[0]]
        own = _ownership(first, policy)
        shares = np.repeat(
            own.shares[: own.owners] if own.sharded and own.shares else [1], _team_size(first, policy)
        )
        dealer = dealers.setdefault(
            (first.cohort, first.frozen, first.spread, first.joint), Dealer(shares.tolist())
        )
        rooms = {index: specs[index].room for index in members}
        costs = {index: specs[index].cost or specs[index].room for index in members}
        for workers in matrices.deal(rooms, costs, dealer, limit / ITEM_BYTES[first.dtype]):
            yield list(workers), workers


def _burdens(specs: Sequence[ParamSpec]) -> dict[str, int]:
    """For the matrices of unknown optimizers, by name: elements that stand for the work of their update.

    To orthogonalise m by n elements takes m n min(m, n) operations. All that work counts as much as the size
    of all those matrices.
    """
    work = {
        (spec.name, spec.cohort): spec.numel * min(spec.shape[0], spec.row_width)
        for spec in specs
        if spec.states is None and len(spec.shape) > 1 and not spec.table
    }
    sizes, totals = Counter[int](), Counter[int]()
    for spec in specs:
        if own := work.get((spec.name, spec.cohort)):
            sizes[spec.cohort] += spec.numel
            totals[spec.cohort] += own
    return {name: own * sizes[cohort] // totals[cohort] for (name, cohort), own in work.items() if own}


def _members(specs: Sequence[ParamSpec], policy: Policy, setting: Setting) -> Iterator[list[int]]:
    """Runs of like parameters that fill a bucket. A large or sparse one has its own, and so has a block."""
    limit = setting.bucket_bytes
    blocks: dict[str, list[int]] = defaultdict(list)
    filling: dict[tuple, list[int]] = defaultdict(list)
    filled: dict[tuple, int] = defaultdict(int)
    for index in reversed(range(len(specs))):
        spec = specs[index]
        size = spec.room * ITEM_BYTES[spec.dtype]
        if is_dealt(spec, policy):
            continue
        if spec.place is not None:
            blocks[spec.place.block].append(index)
            continue
        if spec.sparse or size >= limit:
            yield [index]
            continue
        kind = spec.kind
        filling[kind].append(index)
        filled[kind] += size
        if filled[kind] >= limit * (setting.matrix_factor if spec.cost else 1):
            del filled[kind]
            yield filling.pop(kind)
    yield from filling.values()
    yield from blocks.values()


def _bucket(
    members: list[int],
    specs: Sequence[ParamSpec],
    policy: Policy,
    ownership: Ownership,
    setting: Setting,
    dealer: Dealer,
    burdens: Mapping[str, int],
    workers: Mapping[int, int] | None,
) -> BucketPlan:
    first = specs[members[0]]
    optimized = first.optimizer is not None
    sharded = ownership.sharded and optimized and not first.local
    stays = first.local or bool(first.spread and first.spread.averaged)
    encodable = ownership.size > 1 and not (stays or first.sparse) and first.place is None
    gradients = policy.gradients if encodable else _PLAIN
    weights = policy.weights if encodable and sharded and ownership.groups == 1 else _PLAIN
    unit = max(gradients.alignment, weights.alignment)
    # Neighbours of one group merge into one flat range for the kernel.
    members = sorted(members, key=lambda index: specs[index].group)
    sizes = {i: specs[i].numel if first.sparse else align(specs[i].room, unit) for i in members}
    total = sum(sizes.values()) if first.place is None else align(first.place.block_numel)
    # Ranks that update at different times cannot meet to add up partial norms.
    whole = ownership.whole_tensors or first.whole or (first.layerwise and policy.schedule.staggered)
    whole |= first.row_wise and first.place is not None
    cuts: Sequence[int]
    team, starts = _team_size(first, policy), None
    if sharded and workers is not None:
        members.sort(key=lambda index: workers[index] // team)
        cuts, starts = _by_owner(
            [(workers[index] // team, sizes[index]) for index in members], ownership.owners
        )
    elif sharded and whole and first.place is not None:
        cuts = Cuts.of(total * (np.arange(ownership.owners) == dealer.deal([total])[0]))
    elif sharded and whole:
        loads = [size + burdens.get(specs[index].name, 0) for index, size in sizes.items()]
        owners = dict(zip(members, dealer.deal(loads), strict=True))
        members.sort(key=owners.__getitem__)
        cuts = Cuts.of(np.bincount([*owners.values()], [*sizes.values()], ownership.owners))
    elif first.sparse:
        rows, width = first.shape
        cuts = (dealer if sharded else Dealer([1] * ownership.owners)).cut(rows, width)
    elif sharded and not dealer.even:
        cuts = dealer.cut(total // unit, unit)
    else:
        # Equal parts let a collective back end use its own reduce-scatter and all-gather.
        part = align(max(1, -(-total // ownership.owners)), unit)
        cuts = range(0, part * ownership.owners + 1, part)
    starts = starts or list(accumulate((sizes[index] for index in members), initial=0))
    if offsets := {index: place.offset for index in members if (place := specs[index].place)}:
        members, starts = sorted(members, key=offsets.__getitem__), sorted(offsets.values())

    slots = tuple(Slot(i, start, start + specs[i].numel) for i, start in zip(members, starts, strict=False))
    if sharded and first.row_wise and not (whole or first.sparse):
        cuts = _between_rows(cuts, slots, specs, unit)
    state_format, packed = storage(first, policy.columns)

    of_stages = (*policy.columns.of_stages, *weights.element_state)
    kept = {state.name: state for state in of_stages if optimized and first.dtype in state.dtypes}
    consumed = optimized and policy.consumes(first.dtype)
    scatter = sharded and consumed and not ownership.mirrors
    # An owner who adds widens what it receives, so gradients that go to it as they are stay narrow.
    summed_by_owner = (setting.direct or gradients.to_owners) and (scatter or not consumed)
    summed_by_owner &= not isinstance(policy.accumulations[0], LocalAccumulation)
    # A group's sum travels on to the other groups, so it has to be wide.
    wide = MASTER in kept and (ownership.groups > 1 or not summed_by_owner)
    wanted = None if stays else policy.gradients.dtype
    return BucketPlan(
        slots=slots,
        cuts=cuts,
        dtype=first.dtype,
        state_dtype=policy.columns.state_dtype(first.dtype),
        state_format=state_format,
        packed=packed,
        row_wise=first.row_wise,
        stage_state=tuple((name, state.dtypes[first.dtype], state.start) for name, state in kept.items()),
        wire_dtype=wanted or ("float32" if wide else first.dtype),
        optimizer=first.optimizer,
        sharded=sharded,
        consumed=consumed,
        scatter=scatter,
        sparse=first.sparse,
        local=first.local,
        frozen=first.frozen,
        table=first.table and len(members) == 1 and not first.sparse and 0 < first.room == total,
        block=first.place is not None,
        spread=first.spread,
        gradients=gradients,
        weights=weights,
        computers=tuple(workers[index] % team for index in members) if workers and first.joint else (),
    )


def _by_owner(tensors: Sequence[tuple[int, int]], owners: int) -> tuple[Sequence[int], list[int]]:
    """The cuts, and where each tensor starts, from their owners in order and their sizes."""
    owned, offsets = np.zeros(owners, np.int64), []
    for owner, size in tensors:
        offsets.append(int(owned[owner]))
        owned[owner] += size
    part = int(owned.max())
    even = 0 < part * owners <= (1 + _MOST_PADDING) * owned.sum()
    cuts = range(0, part * owners + 1, part) if even else Cuts.of(owned)
    return cuts, [cuts[owner] + offset for (owner, _), offset in zip(tensors, offsets, strict=True)]


def _between_rows(
    cuts: Sequence[int], slots: Sequence[Slot], specs: Sequence[ParamSpec], alignment: int
) -> Sequence[int]:
    """Move each cut to the nearest place that is aligned, and lies between two rows."""
    starts, moved = [slot.start for slot in slots], list(cuts)
    for position, cut in enumerate(cuts):
        param, start, stop = slots[bisect_right(starts, cut) - 1]
        if cut < stop:
            unit = math.lcm(specs[param].row_width, alignment)
            moved[position] = min(start + round((cut - start) / unit) * unit, align(stop, alignment))
    return cuts if moved == list(cuts) else Cuts.of(np.diff(moved))


def align(numel: int, unit: int = ALIGN) -> int:
    return -(-numel // unit) * unit
