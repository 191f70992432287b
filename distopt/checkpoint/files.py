"""The bytes of a folder's files: checked before they are used, and fetched many ranges at a time."""

import hashlib
import io
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent import futures
from itertools import accumulate, islice
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, NamedTuple

from distopt.checkpoint.index import Chunk
from distopt.checkpoint.manifest import Checksum, File, altered
from distopt.checkpoint.places import is_url, medium, reaching
from distopt.checkpoint.progress import Meter

SECTION_BYTES = 8 << 20
_AT_ONCE = 16
_OPEN_FILES = 64
_KEPT_BYTES = 1 << 30


class Section(NamedTuple):
    """What is checked, and fetched from a store, as one."""

    file: str
    start: int
    stop: int
    checksum: str | None = None


def open_files(path: Path, files: Mapping[str, File], meter: Meter) -> "Files":
    return (StoreFiles if is_url(path) else Files)(path, files, meter)


class Files:
    """On a disk. A check reads a section through, and the system's cache then has it. `close` it."""

    def __init__(self, path: Path, files: Mapping[str, File], meter: Meter, threads: int = 4) -> None:
        self.path, self.meter, self._files = path, meter, files
        self._sections: dict[str, list[Section]] = {}
        for name, file in files.items():
            starts = accumulate((length for length, _ in file.sections), initial=0)
            pairs = zip(starts, file.sections, strict=False)
            self._sections[name] = [Section(name, at, at + length, own) for at, (length, own) in pairs]
        self._checked: set[Section] = set()
        self._streams: dict[str, IO[bytes]] = {}
        self._pool = futures.ThreadPoolExecutor(threads, "distopt-read")

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        while self._streams:
            self._streams.popitem()[1].close()

    def checkable(self) -> list[Section]:
        return [one for own in self._sections.values() for one in own if one.checksum]

    def _section(self, chunk: Chunk) -> Section:
        file, position, length = chunk[:3]
        sections = self._sections.get(file, [])
        index = bisect_right(sections, position, key=attrgetter("start"))
        if index and position + length <= sections[index - 1].stop:
            return sections[index - 1]
        return Section(file, position, position + length)

    def plan(self, chunks: Sequence[Chunk]) -> list[Section]:
        """Say what is going to be read, in order. Returns the sections that hold it."""
        self.meter.total += sum(chunk.length for chunk in chunks)
        return list(dict.fromkeys(map(self._section, chunks)))

    def _each(self, work: Callable[[Section], Any], sections: Iterable[Section]) -> Iterator[Any]:
        """In order, with only a few results waiting."""
        started = (self._pool.submit(work, section) for section in sections)
        waiting = deque(islice(started, _AT_ONCE))
        while waiting:
            yield waiting.popleft().result()
            waiting.extend(islice(started, 1))

    def check(self, sections: Iterable[Section], by_others: Iterable[Section] = ()) -> None:
        """Raises unless these are intact. Other ranks check those that are left to them."""
        own = [one for one in sections if one.checksum and one not in self._checked]
        self.meter.total += sum(one.stop - one.start for one in own)
        for section, _ in zip(own, self._each(self._check, own), strict=True):
            self.meter.add(section.stop - section.start)
        self._checked.update(by_others)

    def _check(self, section: Section) -> None:
        checksum, block, left = Checksum(), memoryview(bytearray(1 << 18)), section.stop - section.start
        with reaching(path := self.path / section.file), path.open("rb", buffering=0) as stream:
            stream.seek(section.start)
            while left and (count := stream.readinto(block[:left])):
                checksum.update(block[:count])
                left -= count
        if checksum.hexdigest() != section.checksum:
            raise altered(path)
        self._checked.add(section)

    def _fetch(self, section: Section) -> bytes:
        data = medium(self.path).read(path := self.path / section.file, section.start, section.stop)
        if section.checksum and Checksum(data).hexdigest() != section.checksum:
            raise altered(path)
        return data

    def check_whole(self, names: Iterable[str]) -> None:
        """Those of these files that have one checksum for all their bytes, as in formats 1 to 3."""
        files = {name: self._files[name] for name in names if self._files[name].sha256}
        self.meter.total += sum(file.bytes for file in files.values())
        for name, file in files.items():
            checksum, starts = hashlib.sha256(), range(0, file.bytes, SECTION_BYTES)
            sections = (Section(name, at, min(at + SECTION_BYTES, file.bytes)) for at in starts)
            for data in self._each(self._fetch, sections):
                checksum.update(data)
                self.meter.add(len(data))
            if checksum.hexdigest() != file.sha256:
                raise altered(self.path / name)

    def whole(self, name: str) -> bytes:
        """A file of one section, checked."""
        file = self._files[name]
        data = self._fetch(Section(name, 0, file.bytes, file.sections[0][1] if file.sections else None))
        if file.sha256 and hashlib.sha256(data).hexdigest() != file.sha256:
            raise altered(self.path / name)
        return data

    def at(self, chunk: Chunk) -> Any:
        """A stream at the chunk's first byte."""
        self.meter.add(chunk.length)
        if (section := self._section(chunk)).checksum and section not in self._checked:
            self._check(section)
        if (stream := self._streams.get(chunk.file)) is None:
            if len(self._streams) == _OPEN_FILES:
                self._streams.pop(next(iter(self._streams))).close()
            stream = self._streams[chunk.file] = (self.path / chunk.file).open("rb", buffering=0)
        stream.seek(chunk.position)
        return stream


class StoreFiles(Files):
    """A section is fetched ahead of its first use, and kept until its last.

    What was fetched for a check is kept too, up to `_KEPT_BYTES`. The rest is fetched again.
    """

    def __init__(self, path: Any, files: Mapping[str, File], meter: Meter) -> None:
        # The clients for FTP and SFTP have one connection, which takes one request at a time.
        super().__init__(path, files, meter, threads=_AT_ONCE if path.fs.async_impl else 1)
        self._held: dict[Section, futures.Future[bytes]] = {}
        self._room = _KEPT_BYTES
        self._turns: dict[Chunk, int] = {}
        self._spans: dict[Section, tuple[int, int]] = {}
        """The first and the last turn in which each is needed."""
        self._coming: deque[Section] = deque()
        self._asked: deque[Section] = deque()
        self._going: deque[Section] = deque()

    def close(self) -> None:
        super().close()
        self._held.clear()

    def plan(self, chunks: Sequence[Chunk]) -> list[Section]:
        self._join_neighbours(chunk for chunk in chunks if not self._section(chunk).checksum)
        self._turns = {chunk: turn for turn, chunk in enumerate(dict.fromkeys(chunks))}
        spans = self._spans = {}
        for chunk, turn in self._turns.items():
            section = self._section(chunk)
            spans[section] = (spans.get(section, (turn,))[0], turn)
        self._coming, self._asked = deque(spans), deque()
        self._going = deque(sorted(spans, key=lambda section: spans[section][1]))
        self._held = {section: data for section, data in self._held.items() if section in spans}
        return super().plan(chunks)

    def _join_neighbours(self, chunks: Iterable[Chunk]) -> None:
        """Sections for files that have none."""
        joined: dict[str, list[Section]] = {}
        for file, start, length, *_ in sorted(set(chunks)):
            own = joined.setdefault(file, [])
            if own and own[-1].stop == start and start + length - own[-1].start <= SECTION_BYTES:
                own[-1] = own[-1]._replace(stop=start + length)
            else:
                own.append(Section(file, start, start + length))
        for file, own in joined.items():
            if not any(one.checksum for one in self._sections.get(file, ())):
                self._sections[file] = own

    def _check(self, section: Section) -> None:
        data = self._fetch(section)
        self._room -= len(data)
        if self._room >= 0 and section in self._spans:
            self._hold(section, data)

    def _hold(self, section: Section, data: bytes) -> None:
        self._held[section] = futures.Future()
        self._held[section].set_result(data)

    def at(self, chunk: Chunk) -> Any:
        self.meter.add(chunk.length)
        section, turn = self._section(chunk), self._turns.get(chunk, -1)
        while self._going and self._spans[self._going[0]][1] < turn:
            self._held.pop(self._going.popleft(), None)
        while self._asked and self._spans[self._asked[0]][0] <= turn:
            self._asked.popleft()
        while turn >= 0 and self._coming and len(self._asked) < _AT_ONCE:
            if self._spans[coming := self._coming.popleft()][1] >= turn and coming not in self._held:
                self._asked.append(coming)
                self._held[coming] = self._pool.submit(self._fetch, coming)
        if section not in self._held:
            self._hold(section, self._fetch(section))
        self._checked.add(section)
        (stream := io.BytesIO(self._held[section].result())).seek(chunk.position - section.start)
        return stream
