"""Followed files and folders as a source. Each file's offset commits with its events."""

import asyncio
import math
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from headrace_dscl.durations import parse_duration
from headrace_dscl.errors import InvalidError
from headrace_engine.storage.keys import SourceKey
from headrace_services.connectors.following.listing import FolderListing
from headrace_services.connectors.following.losses import missed_by_restore
from headrace_services.connectors.following.marks import File, Mark, version
from headrace_services.connectors.following.reading import Reading, Step
from headrace_services.connectors.following.tracker import OPEN_MAX, Tracker
from headrace_services.connectors.link import ConnectorError
from headrace_services.connectors.source_link import SourceLink
from headrace_services.formats.records import InputError

POLL_S = 0.1
_TROUBLED_POLL_S = 1.0


class InitialScan(msgspec.Struct, frozen=True):
    """When the source noted the rotations that were there before it, and where it looked."""

    began_ns: int
    olddir: str
    restored_at: float | None = None
    """The last restore of the store that the source has accounted for."""


class Follower:
    """Scans and reads on a thread of its own, and commits on the event loop."""

    def __init__(self, link: SourceLink) -> None:
        self._link = link
        self._marks = link.tree.child(SourceKey.FILES)
        self._failure = InputError if link.is_once else ConnectorError
        olddir, self._last_line_after_s = self._options()
        self._home = self._find_home()
        stored_scan = link.tree.get(SourceKey.INITIAL_SCAN, InitialScan)
        self._initial_scan = stored_scan or InitialScan(
            time.time_ns(),
            olddir,
            link.restored_at if link.tree.get(SourceKey.IS_NEW, bool) else None,
        )
        if self._initial_scan.olddir != olddir:
            self._initial_scan = replace(self._initial_scan, began_ns=time.time_ns(), olddir=olddir)
        self._listing = FolderListing(link.url, olddir)
        self._tracker = Tracker(
            self._listing,
            {key: mark for key in self._marks.values if (mark := self._marks.get(key, Mark))},
            self._initial_scan.began_ns,
            is_first=self._initial_scan is not stored_scan,
        )
        self._marks_at_start = {key: file.mark for key, file in self._tracker.files.items()}
        self._stored_keys = set(self._marks_at_start)
        """Those of the tracker's files, as against the vanished ones."""
        self._thread = ThreadPoolExecutor(1, "follow")
        self._call = partial(asyncio.get_running_loop().run_in_executor, self._thread)

    def _options(self) -> tuple[str, float]:
        options = self._link.options
        after_s = math.inf
        if "last_line_after" in options:
            try:
                after_s = parse_duration(str(options["last_line_after"]))
            except InvalidError as error:
                raise self._failure(f"options.last_line_after: {error}; {error.hint}") from None
        return str(options.get("olddir", "")), 0.0 if self._link.is_once else after_s

    def _find_home(self) -> Path:
        """The folder that all of the source's files are in or under."""
        link = self._link
        if Path(link.url).is_dir() or link.tree.get(SourceKey.IS_FOLDER, bool):
            link.tree.set(SourceKey.IS_FOLDER, True)
            return Path(link.url)
        return Path(re.split(r"[*?[]", link.url)[0] + "_").parent

    async def poll(self) -> float:
        """Store all that the files have now. Gives how long to wait before the next poll."""
        if not self._home.is_dir():
            # Its files are not gone but out of sight, so their marks must stay.
            raise self._failure(f"there is no folder {self._home}")
        began = time.monotonic()
        due, gaps = await self._call(self._tracker.scan)
        scan_s = time.monotonic() - began
        if self.is_settled and self._initial_scan.restored_at != self._link.restored_at:
            self._account_for_restore()
        self._store_marks()
        for gap in gaps:
            self._link.report_gap(gap.where, gap.known, **gap.facts)
        held_up = set()
        for file in due:
            if file.mark.log not in held_up and not await self._read(file):
                held_up.add(file.mark.log)
            if len(due) > OPEN_MAX and not file.mark.is_unlisted:
                await self._call(file.close)
        trouble = next((file.trouble for file in self._tracker.files.values() if file.trouble), "")
        self._link.report(trouble)
        return max(POLL_S, 10 * scan_s, _TROUBLED_POLL_S if trouble else 0.0)

    @property
    def is_settled(self) -> bool:
        """Whether the last scan found out where every file is."""
        return self._tracker.is_settled

    def _account_for_restore(self) -> None:
        link = self._link
        marks = self._marks_at_start
        gone = [mark for key, mark in marks.items() if key not in self._tracker.files]
        # Format 1 does not tell when the source began.
        stored_scan = link.tree.get(SourceKey.INITIAL_SCAN, InitialScan)
        began_ns = stored_scan.began_ns if stored_scan else 0
        known = missed_by_restore(self._listing, began_ns, list(marks.values()), gone)
        if known:
            link.report_gap(f"restore at {link.restored_at}", known, files_gone=len(gone))
        self._initial_scan = replace(self._initial_scan, restored_at=link.restored_at)

    def _store_marks(self) -> None:
        files = self._tracker.files
        changes = self._tracker.vanished.changes
        for key, mark in (dict.fromkeys(self._stored_keys - files.keys()) | changes).items():
            if mark:
                self._marks.set(key, mark)
            else:
                self._marks.drop(key)
        changes.clear()
        self._stored_keys = set(files)
        for key, file in files.items():
            if self._marks.get(key, Mark) != file.mark:
                self._marks.set(key, file.mark)
        if (
            not self._tracker.is_first
            and self._link.tree.get(SourceKey.INITIAL_SCAN, InitialScan) != self._initial_scan
        ):
            self._link.tree.set(SourceKey.INITIAL_SCAN, self._initial_scan)

    async def _read(self, file: File) -> bool:
        """Store what a file has. Gives whether the later files of its log may be read."""
        assert file.status
        began = time.monotonic()
        present = version(file.status)
        if file.read_at == present and began < file.retry_at:
            return True
        generations = self._tracker.generations(file.mark.log)
        steps = Reading(
            file, generations, self._link.stream_writer.known, self._last_line_after_s
        ).steps()
        file.trouble = ""
        ahead = self._call(next, steps, None)
        try:
            while step := await ahead:
                ahead = self._call(next, steps, None)
                await self._commit(file, step)
        except FileNotFoundError:
            pass  # It has been rotated since the scan, and the next one finds it.
        except (InputError, OSError) as error:
            reason = getattr(error, "strerror", None) or error
            file.trouble = f"cannot read {file.mark.path}: {reason}"
            file.read_at = present
            if self._link.is_once:
                raise InputError(file.trouble) from None
        finally:
            if not ahead.cancel() and not ahead.cancelled():
                ahead.exception()  # If a commit has failed, a later failure is of no interest.
            self._thread.submit(steps.close)
        # A large archive that is damaged, or ends in mid-line, is not decompressed at every poll.
        spent_s = time.monotonic() - began
        file.retry_at = time.monotonic() + 10 * spent_s if spent_s > POLL_S else 0.0
        return file.read_at == present

    async def _commit(self, file: File, step: Step) -> None:
        def move_marks(_: object = None) -> None:
            for moved, mark in step.marks.items():
                moved.mark = mark
                self._marks.set(moved.key, mark)
            if step.gap:
                self._link.report_gap(step.gap.where, step.gap.known, **step.gap.facts)

        if not step.records:
            move_marks()
            return
        reader, chunk = step.records
        unit = "record" if reader.unit == "record" else "byte"
        where = f"{file.name} from {unit} {file.mark.offset}, "
        await self._link.room()
        await self._link.stream_writer.publish_read(reader, chunk.content, where, move_marks)

    def close(self) -> None:
        self._thread.submit(self._tracker.close)
        self._thread.shutdown(wait=False)


async def source(link: SourceLink) -> None:
    follower = Follower(link)
    try:
        while True:
            pause_s = await follower.poll()
            if link.is_once and follower.is_settled:
                return
            await asyncio.sleep(pause_s)
    finally:
        follower.close()
