"""The file source, which tails files and folders, and follows logs through rotation.

The source polls. In each poll, the `FileTracker` works out where every known file is now and which
files are new, and a `ReadPass` reads each file that has changed. Each file has a `FileOffset`,
which commits with the file's events, so each line is stored exactly once. The package `following`
has those parts, and defines their terms.
"""

import asyncio
import math
import re
import time
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from headrace_broker.computing import MarkingExecutor
from headrace_dscl.durations import parse_duration
from headrace_dscl.errors import InvalidError
from headrace_engine.storage.keys import SourceKey
from headrace_services.connectors.context import ConnectorError
from headrace_services.connectors.files.following.listing import FolderListing
from headrace_services.connectors.files.following.losses import missed_by_restore
from headrace_services.connectors.files.following.offsets import (
    FileOffset,
    Gap,
    TrackedFile,
    version,
)
from headrace_services.connectors.files.following.reading import ReadPass, ReadStep
from headrace_services.connectors.files.following.tracker import OPEN_MAX, FileTracker
from headrace_services.connectors.source_context import SourceTaskContext
from headrace_services.formats.records import InputError

POLL_S = 0.1
_POLL_AFTER_ERROR_S = 1.0


class InitialScan(msgspec.Struct, frozen=True):
    """Records when and where the source looked for the rotated files that predate it."""

    began_ns: int
    olddir: str
    restored_at: float | None = None
    """The last restore of the store that the source has accounted for."""


class Follower:
    """Polls a source's files. It scans and reads on its own thread, and commits on the event loop."""

    def __init__(self, context: SourceTaskContext) -> None:
        self._context = context
        self._offsets = context.tree.child(SourceKey.FILES)
        self._failure = InputError if context.is_once else ConnectorError
        olddir, self._last_line_after_s = self._options()
        self._root = self._find_root()
        stored_scan = context.tree.get(SourceKey.INITIAL_SCAN, InitialScan)
        is_new = context.tree.get(SourceKey.IS_NEW, bool)
        restored_at = context.restored_at if is_new else None
        self._initial_scan = stored_scan or InitialScan(time.time_ns(), olddir, restored_at)
        if self._initial_scan.olddir != olddir:
            self._initial_scan = replace(self._initial_scan, began_ns=time.time_ns(), olddir=olddir)
        self._listing = FolderListing(context.url, olddir)
        self._tracker = FileTracker(
            self._listing,
            {
                key: offset
                for key in self._offsets.values
                if (offset := self._offsets.get(key, FileOffset))
            },
            self._initial_scan.began_ns,
            is_first=self._initial_scan is not stored_scan,
        )
        self._offsets_at_start = {key: file.offset for key, file in self._tracker.files.items()}
        self._stored_keys = set(self._offsets_at_start)
        """The keys of the stored offsets of tracked files, which excludes vanished files."""
        self._thread = MarkingExecutor(1, "follow")
        self._call = partial(asyncio.get_running_loop().run_in_executor, self._thread)

    def _options(self) -> tuple[str, float]:
        """Return the options `olddir` and `last_line_after`, the latter in seconds."""
        options = self._context.options
        after_s = math.inf
        if "last_line_after" in options:
            try:
                after_s = parse_duration(str(options["last_line_after"]))
            except InvalidError as error:
                raise self._failure(f"options.last_line_after: {error}; {error.hint}") from None
        if self._context.is_once:
            after_s = 0.0
        return str(options.get("olddir", "")), after_s

    def _find_root(self) -> Path:
        """Return the folder that all of the source's files are in or under."""
        context = self._context
        if Path(context.url).is_dir() or context.tree.get(SourceKey.IS_FOLDER, bool):
            context.tree.set(SourceKey.IS_FOLDER, True)
            return Path(context.url)
        return Path(re.split(r"[*?[]", context.url)[0] + "_").parent

    async def poll(self) -> float:
        """Store all that the files hold now. Return the seconds to wait before the next poll."""
        if not self._root.is_dir():
            # The files are only unreachable, not deleted, so their offsets must be kept.
            raise self._failure(f"there is no folder {self._root}")
        began = time.monotonic()
        due, gaps = await self._call(self._tracker.scan)
        scan_s = time.monotonic() - began
        if self.is_settled and self._initial_scan.restored_at != self._context.restored_at:
            self._account_for_restore()
        self._store_offsets()
        for gap in gaps:
            self._report_gap(gap)
        blocked_logs = set()
        for file in due:
            if file.offset.log not in blocked_logs and not await self._read(file):
                blocked_logs.add(file.offset.log)
            if len(due) > OPEN_MAX and not file.offset.is_unlisted:
                await self._call(file.close)
        error = next((file.error for file in self._tracker.files.values() if file.error), "")
        self._context.report(error)
        return max(POLL_S, 10 * scan_s, _POLL_AFTER_ERROR_S if error else 0.0)

    @property
    def is_settled(self) -> bool:
        """Whether the last scan found out where every file is."""
        return self._tracker.is_settled

    def _report_gap(self, gap: Gap) -> None:
        self._context.report_gap(
            gap.where,
            gap.description,
            file=gap.file,
            offset=gap.offset,
            unread_bytes=gap.unread_bytes,
        )

    def _account_for_restore(self) -> None:
        """Report a gap if files may have come and gone since the backup that was restored."""
        context = self._context
        offsets = self._offsets_at_start
        gone = [offset for key, offset in offsets.items() if key not in self._tracker.files]
        # Format 1 does not tell when the source began.
        stored_scan = context.tree.get(SourceKey.INITIAL_SCAN, InitialScan)
        began_ns = stored_scan.began_ns if stored_scan else 0
        description = missed_by_restore(self._listing, began_ns, list(offsets.values()), gone)
        if description:
            context.report_gap(
                f"restore at {context.restored_at}", description, files_gone=len(gone)
            )
        self._initial_scan = replace(self._initial_scan, restored_at=context.restored_at)

    def _store_offsets(self) -> None:
        """Store the changes that the last scan made to the offsets."""
        files = self._tracker.files
        changes = self._tracker.vanished.changes
        for key in self._stored_keys - files.keys() - changes.keys():
            self._offsets.drop(key)
        for key, offset in changes.items():
            if offset:
                self._offsets.set(key, offset)
            else:
                self._offsets.drop(key)
        changes.clear()
        self._stored_keys = set(files)
        for key, file in files.items():
            if self._offsets.get(key, FileOffset) != file.offset:
                self._offsets.set(key, file.offset)
        if (
            not self._tracker.is_first
            and self._context.tree.get(SourceKey.INITIAL_SCAN, InitialScan) != self._initial_scan
        ):
            self._context.tree.set(SourceKey.INITIAL_SCAN, self._initial_scan)

    async def _read(self, file: TrackedFile) -> bool:
        """Store a file's unread records. Return whether the later files of its log may be read."""
        assert file.status
        began = time.monotonic()
        present = version(file.status)
        if file.read_version == present and began < file.retry_at:
            return True
        generations = self._tracker.generations(file.offset.log)
        steps = ReadPass(
            file, generations, self._context.stream_writer.schema, self._last_line_after_s
        ).steps()
        file.error = ""
        ahead = self._call(next, steps, None)
        try:
            while step := await ahead:
                ahead = self._call(next, steps, None)
                await self._commit(file, step)
        except FileNotFoundError:
            pass  # It has been rotated since the scan, and the next one finds it.
        except (InputError, OSError) as error:
            reason = getattr(error, "strerror", None) or error
            file.error = f"cannot read {file.offset.path}: {reason}"
            file.read_version = present
            if self._context.is_once:
                raise InputError(file.error) from None
        finally:
            if not ahead.cancel() and not ahead.cancelled():
                ahead.exception()  # If a commit has failed, a later failure is of no interest.
            self._thread.submit(steps.close)
        # A large archive that is damaged, or ends in mid-line, is not decompressed at every poll.
        spent_s = time.monotonic() - began
        file.retry_at = time.monotonic() + 10 * spent_s if spent_s > POLL_S else 0.0
        return file.read_version == present

    async def _commit(self, file: TrackedFile, step: ReadStep) -> None:
        """Commit a step's records, offsets and gap together."""

        def advance_offsets(_: object = None) -> None:
            for moved, offset in step.offsets.items():
                moved.offset = offset
                self._offsets.set(moved.key, offset)
            if step.gap:
                self._report_gap(step.gap)

        if not step.records:
            advance_offsets()
            return
        reader, chunk = step.records
        unit = "record" if reader.unit == "record" else "byte"
        where = f"{file.name} from {unit} {file.offset.position}, "
        await self._context.wait_for_room()
        await self._context.stream_writer.publish_chunk(
            reader, chunk.content, where, advance_offsets
        )

    def close(self) -> None:
        self._thread.submit(self._tracker.close)
        self._thread.shutdown(wait=False)


async def source(context: SourceTaskContext) -> None:
    """Poll the files without end, or with `is_once` until every file has been found and read."""
    follower = Follower(context)
    try:
        while True:
            pause_s = await follower.poll()
            if context.is_once and follower.is_settled:
                return
            await asyncio.sleep(pause_s)
    finally:
        follower.close()
