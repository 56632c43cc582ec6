"""Followed files and folders as a source.

A file is known by its content up to where it has been read, not by its name. So it is found again
after a rename or a copy, and one that has been truncated or replaced is new.
"""

import asyncio
import glob
import os
import re
import stat
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import msgspec
import xxhash
from msgspec.structs import replace

from headrace_services.capture.feed import RECORD_BYTES_MAX, Feed
from headrace_services.capture.reading import reader_for
from headrace_services.capture.records import Chunk, InputError, Reader
from headrace_services.connectors.link import ConnectorError
from headrace_services.connectors.source_link import SourceLink

_POLL_S = 0.1
_SAMPLE_BYTES = 1024
_WHOLE_S = 1.0
"""A format that cannot grow is read once the file has been left alone this long."""
_FINISHED_S = 10.0
"""So long, for a last line with no line break in a file that has been rotated or has never grown."""
_FORGET_S = 60.0
"""A file is held open this long after it has changed, and one that has been rotated is followed so long."""
_OPEN_MAX = 256
_IS_FOLDER = "is a folder"
_PACKED = (".gz", ".bz2", ".xz", ".zst", ".zip")


class Mark(msgspec.Struct, frozen=True):
    path: str
    inode: int
    size: int = 0
    """How many of its bytes `sample` stands for."""
    sample: int = 0
    offset: int = 0
    """How far it has been read, in its reader's unit."""
    has_grown: bool = False


def _sample(handle: int, size: int) -> int:
    count = min(size, _SAMPLE_BYTES)
    return (
        xxhash.xxh32_intdigest(os.pread(handle, count, 0) + os.pread(handle, count, size - count))
        if size
        else 0
    )


def _holds(handle: int, mark: Mark) -> bool:
    return os.fstat(handle).st_size >= mark.size and _sample(handle, mark.size) == mark.sample


def _files(paths: Iterator[str] | list[str]) -> dict[str, os.stat_result]:
    found = {}
    for path in paths:
        with suppress(OSError):
            if stat.S_ISREG((about := Path(path).stat()).st_mode):
                found[path] = about
    return found


class _File:
    def __init__(self, key: str, mark: Mark) -> None:
        self.key, self.mark = key, mark
        self.handle: int | None = None
        self.seen: object = None
        """Its size and time when there was last nothing more to do with it."""
        self.trouble = ""

    def open(self) -> int:
        if self.handle is None:
            self.handle = os.open(self.mark.path, os.O_RDONLY)
        return self.handle

    def close(self) -> None:
        if self.handle is not None:
            os.close(self.handle)
        self.handle = None


class _Folder:
    """All of this runs on one thread."""

    def __init__(self, pattern: str, marks: dict[str, Mark]) -> None:
        self._pattern = str(Path(glob.escape(pattern), "*")) if Path(pattern).is_dir() else pattern
        self.files = {key: _File(key, mark) for key, mark in marks.items()}
        self.matching: dict[str, os.stat_result] = {}

    def look(self) -> list[_File]:
        """Find each file where it is now. Gives those that may have more, oldest first."""
        paths = glob.glob(self._pattern, recursive=True) or [self._pattern]  # noqa: PTH207
        self.matching = _files(paths)
        present, lost, unclaimed = {}, [], dict(self.matching)
        for file in self.files.values():
            about = self.matching.get(file.mark.path) or _files([file.mark.path]).get(
                file.mark.path
            )
            if (
                about
                and about.st_ino == file.mark.inode
                and (file.seen == _version(about) or self._is_intact(file))
            ):
                present[file] = about
            else:
                lost.append(file)
        for file in lost:
            if about := self._seek(file, {found.st_ino for found in present.values()}, unclaimed):
                present[file] = about
        claimed = {about.st_ino for about in present.values()}
        for path, about in unclaimed.items():
            if about.st_ino not in claimed and not self._is_rotated_copy(
                path, about, list(present)
            ):
                claimed.add(about.st_ino)
                present[_File(os.urandom(8).hex(), Mark(path, about.st_ino))] = about
        self._keep(present)
        due = [file for file in self.files.values() if file.seen != _version(present[file])]
        return sorted(due, key=lambda file: (present[file].st_mtime_ns, file.mark.path))

    def _keep(self, present: dict[_File, os.stat_result]) -> None:
        before, self.files, room = self.files, {}, _OPEN_MAX
        for file, about in present.items():
            is_idle = file.seen == _version(about) and time.time() - about.st_mtime > _FORGET_S
            if file.mark.path in self.matching or not is_idle:
                self.files[file.key] = file
            if is_idle or (room := room - 1) < 0:
                file.close()
        for key in before.keys() - self.files.keys():
            before[key].close()

    def _is_intact(self, file: _File) -> bool:
        try:
            is_open = file.handle is not None
            is_intact = _holds(file.open(), file.mark)
            if not is_open:
                file.close()
            return is_intact
        except OSError:
            return True  # Reading it will say what is wrong.

    def _seek(
        self, file: _File, claimed: set[int], unclaimed: dict[str, os.stat_result]
    ) -> os.stat_result | None:
        """Where a file has gone: to another name, into a copy, or to nowhere but our handle on it."""
        mark, home = file.mark, Path(file.mark.path)
        near = _files([str(path) for path in home.parent.glob("*")]) | self.matching
        stem = home.name.partition(".")[0]
        for path, about in sorted(near.items(), key=lambda pair: pair[1].st_ino != mark.inode):
            is_copy = mark.size and Path(path).name.startswith(stem)
            if about.st_ino in claimed or not (about.st_ino == mark.inode or is_copy):
                continue
            with suppress(OSError), Path(path).open("rb") as candidate:
                if not _holds(candidate.fileno(), mark):
                    continue
                file.close()
                file.mark, file.seen = replace(mark, path=path, inode=about.st_ino), None
                if path not in self.matching:  # It may have been rotated more than once meanwhile.
                    unclaimed |= {
                        later: found
                        for later, found in near.items()
                        if Path(later).name.startswith(home.name) and not later.endswith(_PACKED)
                        and found.st_mtime_ns > about.st_mtime_ns
                    }  # fmt: skip
                return about
        if file.handle is not None and _holds(file.handle, mark):
            about = os.fstat(file.handle)
            return about if file.seen != _version(about) else None
        return None

    def _is_rotated_copy(self, path: str, about: os.stat_result, others: list[_File]) -> bool:
        """Packed from a file that is followed, or copied from one that is about to be truncated."""
        if path.endswith(_PACKED):
            return any(
                path.startswith(f"{other.mark.path}{dot}") for other in others for dot in ".-"
            )
        if not about.st_size or abs(time.time() - about.st_mtime) > _FINISHED_S:
            return False
        with suppress(OSError), Path(path).open("rb") as candidate:
            start, folder, name = candidate.read(_SAMPLE_BYTES), *os.path.split(path)
            for other in others:
                is_kin = other.mark.path.startswith(f"{folder}/") and name.startswith(
                    Path(other.mark.path).name.partition(".")[0]
                )
                if (
                    is_kin
                    and other.mark.size
                    and other.handle is not None
                    and os.pread(other.handle, len(start), 0) == start
                ):
                    return True
        return False

    def read(
        self, file: _File, link: SourceLink
    ) -> Generator[tuple[Reader, Chunk, Mark], None, None]:
        """What a file has beyond its mark. The caller moves the mark."""
        handle, mark = file.open(), file.mark
        about = os.fstat(handle)
        quiet_s = abs(time.time() - about.st_mtime)
        may_be_finished = not mark.has_grown or mark.path not in self.matching
        is_finished = link.is_once or (may_be_finished and quiet_s > _FINISHED_S)
        with closing(Feed(mark.path, handle=handle)) as feed:
            if feed.is_whole and quiet_s < _WHOLE_S and not link.is_once:
                return
            if not (feed.is_whole or is_finished):
                feed.grow_to(_complete(handle, about.st_size))
            known = link.inlet.known
            reader = reader_for(feed, known.declared, known.habits)
            for chunk in reader.chunks(mark.offset):
                size = about.st_size if feed.is_whole else chunk.offset
                moved = replace(
                    file.mark, size=size, sample=_sample(handle, size), offset=chunk.offset
                )
                if not _holds(handle, file.mark):
                    return  # It was truncated while it was being read.
                yield reader, chunk, replace(moved, has_grown=mark.offset > 0 and not feed.is_whole)
            if (
                feed.is_whole
                or file.mark.size >= about.st_size
                or is_finished
                or not may_be_finished
            ):
                file.seen = _version(about)

    def close(self) -> None:
        for file in self.files.values():
            file.close()


def _version(about: os.stat_result) -> object:
    return about.st_size, about.st_mtime_ns


def _complete(handle: int, size: int) -> int:
    """How much of a file is whole lines. A JSON object is whole without a line break."""
    tail = b""
    while b"\n" not in tail and len(tail) < min(size, RECORD_BYTES_MAX):
        count = min(max(4 * len(tail), 2**12), size)
        if len(tail := os.pread(handle, count, size - count)) < count:
            return 0
    with suppress(ValueError, RecursionError):
        msgspec.json.decode(last := tail.rpartition(b"\n")[2], type=dict)
        return size
    return size - len(last)


async def source(link: SourceLink) -> None:
    place = link.place.child("files")
    folder = _Folder(
        link.url, {key: mark for key in place.values if (mark := place.get(key, Mark))}
    )
    home = (
        Path(link.url)
        if Path(link.url).is_dir() or link.place.get(_IS_FOLDER, bool)
        else Path(re.split(r"[*?[]", link.url)[0] + "_").parent
    )
    if home == Path(link.url):
        link.place.set(_IS_FOLDER, True)
    thread = ThreadPoolExecutor(1, "follow")
    call = partial(asyncio.get_running_loop().run_in_executor, thread)

    def move(file: _File, mark: Mark, _: object = None) -> None:
        file.mark = mark
        place.set(file.key, mark)

    try:
        while True:
            began = time.monotonic()
            if (
                not home.is_dir()
            ):  # Its files are not gone but out of sight, so their marks must stay.
                raise (InputError if link.is_once else ConnectorError)(f"there is no folder {home}")
            due = await call(folder.look)
            looking_s = time.monotonic() - began
            for key in place.values.keys() - folder.files.keys():
                place.drop(key)
            for file in due:
                if place.get(file.key, Mark) != file.mark:
                    move(file, file.mark)
                parts, file.trouble = folder.read(file, link), ""
                try:
                    while part := await call(next, parts, None):
                        await link.room()
                        reader, chunk, mark = part
                        where = f"{Path(mark.path).name} from {'record' if reader.unit == 'record' else 'byte'} {file.mark.offset}, "
                        await link.inlet.publish_read(
                            reader, chunk.content, where, partial(move, file, mark)
                        )
                except (InputError, OSError) as error:
                    file.trouble = (
                        f"cannot read {file.mark.path}: {getattr(error, 'strerror', None) or error}"
                    )
                    await call(parts.close)
                    if link.is_once:
                        raise InputError(file.trouble) from None
                if len(due) > _OPEN_MAX:
                    await call(file.close)
            troubles = [file.trouble for file in folder.files.values() if file.trouble]
            link.report(troubles[0] if troubles else "")
            if link.is_once:
                return
            await asyncio.sleep(max(_POLL_S, 10 * looking_s) if not troubles else 1)
    finally:
        thread.submit(folder.close)
        thread.shutdown(wait=False)
