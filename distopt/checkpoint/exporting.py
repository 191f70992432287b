"""`export`: each file of whole weights is put together on one rank, and the ranks take turns."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from distopt._compat.dtensor import is_dtensor, local_tensor, origin
from distopt.checkpoint import folder as folders
from distopt.checkpoint.digests import digests
from distopt.checkpoint.hub_format import Output, prepare_folder, require_storable
from distopt.checkpoint.index import Chunk, Stored, require_whole
from distopt.checkpoint.names import Names, engines_of, require_model
from distopt.checkpoint.places import Location, as_path, medium, new_marker
from distopt.checkpoint.ranks import Ranks
from distopt.checkpoint.view import of_rank
from distopt.errors import CheckpointError
from distopt.runtime import Engine, Op, cluster, unfilled, with_own_storage
from distopt.transport import Control, Group

_TAG, _ALIGNMENT = 50, 64
_FIRST = "the first rank's"


class _Offer(NamedTuple):
    """What one rank has under a name."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    part: tuple[tuple[int, ...], tuple[int, ...]]
    digest: str | None
    """None if all ranks that have this part have the same values."""


class _Entry(NamedTuple):
    """One tensor of the export."""

    name: str
    like: Tensor
    holders: dict[tuple[tuple[int, ...], tuple[int, ...]], list[int]]
    """The ranks that can give each part, by its offsets and sizes."""


@torch.inference_mode(False)
def export(folder: Location, model: nn.Module) -> Path:
    """Collective. Write the whole weights as safetensors, in the layout that `from_pretrained` reads.

    An earlier export in `folder` is replaced, and other files stay. Returns the folder.

    Raises:
        CheckpointError: On every rank, if any rank cannot write. An earlier export stays as it is.
    """
    engines = engines_of(require_model(model))
    with _among_ranks(engines) as ranks, torch.no_grad():
        return _export(folder, model, engines, ranks)


@contextlib.contextmanager
def _among_ranks(engines: Sequence[Engine]) -> Iterator[Ranks]:
    with contextlib.ExitStack() as stack:
        for engine in engines:
            stack.enter_context(engine.mean_weights())
            stack.enter_context(engine.collective(Op.EXPORT))
        if engines:
            control, guard = engines[0].context.job_control, engines[0].context.all_or_nothing
        else:
            team, guard = cluster.find_team(None, torch.device("cpu")), contextlib.nullcontext  # type: ignore[assignment]
            control = Control(Group(team.ranks, team.index, "gloo", team.timeout_s, mesh=False))
            stack.callback(control.group.close)
        yield stack.enter_context(Ranks(control, guard, "export"))


def _offers(names: Names, engines: Sequence[Engine], alone: bool) -> dict[str, _Offer]:
    """As in a script under DDP, buffers are the first rank's. Parameters that differ are all kept."""
    shared = {id(param) for one in engines for param in one.inventory.shared_parameters().values()}
    names.require_values()
    unfilled.require_filled(names.module, names.keys)
    offers, unknown = {}, {}
    for name in (name for name in names.keys if name not in names.ties and names.value(name) is not None):
        value = names.value(name)
        require_storable(name, value.dtype if names.is_plain(name) else None)
        part, spread = (origin(value), tuple(local_tensor(value).shape)), names.spread(name)
        offers[name] = _Offer(tuple(value.shape), value.dtype, part, None)
        if is_dtensor(value) or alone:
            continue
        if spread or (name in names.params and id(names.params[name]) not in shared):
            unknown[name] = value
        elif name not in names.params:
            offers[name] = offers[name]._replace(digest=_FIRST)
    return offers | {name: offers[name]._replace(digest=own) for name, own in digests(unknown).items()}


def _entries(everyone: Sequence[dict[str, _Offer]]) -> tuple[dict[str, _Entry], dict[str, int]]:
    """By key. And for each name under which the ranks have different tensors, after how many those repeat."""
    entries, periods, size = dict[str, _Entry](), {}, len(everyone)
    for name in dict.fromkeys(name for offers in everyone for name in offers):
        rows = [offers.get(name) for offers in everyone]
        having = [(rank, row) for rank, row in enumerate(rows) if row]
        kinds = [row and row.digest for row in rows]
        if len({row.digest for _, row in having}) > 1:
            periods[name] = next(n for n in range(1, size + 1) if kinds == kinds[:n] * (size // n))
            sets = [[(rank, row)] for rank, row in having if rank < periods[name]]
        else:
            sets = [having[:1] if having[0][1].digest == _FIRST else having]
        for own in sets:
            (first, row), key = own[0], name if own is sets[0] else of_rank(own[0][0], name)
            entries[key] = _Entry(name, torch.empty(row.shape, dtype=row.dtype, device="meta"), {})
            for rank, other in own:
                if (other.shape, other.dtype) != (row.shape, row.dtype):
                    raise CheckpointError(
                        f"The ranks {first} and {rank} differ in {name}. Pass the same model."
                    )
                if 0 not in other.part[1]:
                    entries[key].holders.setdefault(other.part, []).append(rank)
            require_whole(
                key, Stored([Chunk("", 0, 0, *part) for part in entries[key].holders], None, row.shape)
            )
    return entries, periods


def _export(location: Any, model: nn.Module, engines: Sequence[Engine], ranks: Ranks) -> Path:
    def look() -> tuple[Path, Names]:
        return as_path(location, "folder"), Names(model, engines[0] if engines else None)

    (given, names), offers = ranks.run(look, lambda own: _offers(own[1], engines, ranks.size == 1))
    (entries, periods), _ = ranks.run(partial(_entries, offers))
    path, store = given.absolute(), medium(given)

    def begin() -> tuple[str, set[str]]:
        taken = prepare_folder(path)
        store.put(path / (marker := new_marker()), b"")
        return marker, taken

    marker, taken = ranks.on_first(begin)
    sizes = {key: entry.like.nbytes for key, entry in entries.items()}
    ties = {name: first for own in ranks.run(lambda: names.ties, dict)[1] for name, first in own.items()}
    output = Output(path, sizes, {"ties": ties, "periods": periods}, taken)
    try:
        _, seeing = ranks.on_disk(lambda: not ranks.rank or folders.sees(path / marker), bool)
        _write(output, entries, names, [rank for rank, sees in enumerate(seeing) if sees], ranks)
    except Exception:
        ranks.clean_up(partial(output.abandon, marker))
        raise
    ranks.on_disk(lambda: None if ranks.rank else output.finish())
    return given


def _write(
    output: Output, entries: dict[str, _Entry], names: Names, writers: list[int], ranks: Ranks
) -> None:
    files = list(output.files)
    turns = [dict(zip(writers, files[at:], strict=False)) for at in range(0, len(files), len(writers))]
    own = [output.files[turn[ranks.rank]] for turn in turns if ranks.rank in turn]
    sizes = [sum(entries[key].like.nbytes + _ALIGNMENT for key in keys) for keys in own]
    ranks.meter.total = sum(sizes)
    # NumPy asks for huge pages, whose first use takes a fraction of the time.
    memory, _ = ranks.run(lambda: torch.from_numpy(np.empty(max(sizes, default=0), np.uint8)))

    def write(name: str | None, tensors: dict[str, Tensor]) -> None:
        if name is not None:
            output.write(name, tensors)
            ranks.meter.add(sum(tensor.nbytes + _ALIGNMENT for tensor in tensors.values()))

    for turn in turns:
        keys = output.files[turn[ranks.rank]] if ranks.rank in turn else []
        tensors = _places({key: entries[key] for key in keys}, memory)
        with ranks.guard():
            # One tensor of each file at a time, so that a sender holds few copies on the host.
            for row in zip_longest(*(output.files[name] for name in turn.values())):
                wanted = {writer: key for writer, key in zip(turn, row, strict=True) if key is not None}
                _collect(wanted, entries, names, tensors, ranks.control.group)
        ranks.on_disk(partial(write, turn.get(ranks.rank), tensors))


def _places(entries: dict[str, _Entry], memory: Tensor) -> dict[str, Tensor]:
    places, start = {}, 0
    for key, (_, like, _) in entries.items():
        places[key] = with_own_storage(memory[start : start + like.nbytes].view(like.dtype).view(like.shape))
        start += -(-like.nbytes // _ALIGNMENT) * _ALIGNMENT
    return places


def _bytes(dense: Tensor) -> Tensor:
    return dense.view(-1).view(torch.uint8)


def _collect(
    wanted: dict[int, str], entries: dict[str, _Entry], names: Names, tensors: dict[str, Tensor], group: Group
) -> None:
    """Bring each writer the tensor that it wants."""
    messages, late = [], []
    for writer, key in wanted.items():
        name, like, holders = entries[key]
        for (offsets, sizes), having in holders.items():
            source, what = writer if writer in having else having[writer % len(having)], f"a part of {name}"
            if group.rank == source:
                own = local_tensor(names.value(name)).data.resolve_conj()
            if group.rank == writer:
                place = tensors[key][tuple(slice(at, at + n) for at, n in zip(offsets, sizes, strict=True))]
                if source != writer:
                    room = (
                        place if place.is_contiguous() else torch.empty(sizes, dtype=like.dtype, device="cpu")
                    )
                    messages.append(group.receive(_bytes(room), source, _TAG, what))
                    late += [(place, room)] * (room is not place)
                elif own.is_cpu and own.is_contiguous() and own.shape == like.shape:
                    tensors[key] = with_own_storage(own)
                else:
                    place.copy_(own)
            elif group.rank == source:
                messages.append(group.send(_bytes(own.cpu().contiguous()), writer, _TAG, what))
    for message in messages:
        message.wait()
    for place, room in late:
        place.copy_(room)
