"""Writing the embedded store's tail. Every change follows one order, which any crash may cut short:

1. Commit the name of a new log file, and then create the file.
2. Write batches to the file, and sync them.
3. Commit pointers to those batches.
4. Once no pointer refers to a file, delete the file, and then its name.

So a pointer always leads to synced bytes, and a file that the database does not list is not its own.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from headrace_engine.storage import BatchRecord, checksums, log_files
from headrace_engine.storage.log_files import Appender, Frame, Pointer
from headrace_engine.storage.sqlite_write import Writer, execute_rows

_FRAME_BYTES = 2**23


class Copies(NamedTuple):
    """A new log file with copies of some batches, to which nothing points yet."""

    file: str
    size: int
    pointers: list[Pointer]


def write_copies(folder: Path, file: str, chunks: Iterable[Sequence[BatchRecord]]) -> Copies:
    """Create a file whose name has been committed, with one frame for each chunk of batches."""
    pointers = []
    try:
        with closing(Appender(folder, file)) as appender:
            for batches in chunks:
                frame = appender.next_frame(log_files.NO_COMMIT, batches)
                appender.append(frame, expects_more=False)
                pointers += frame.pointers
    except OSError:
        log_files.delete(folder, file)  # The disk may be full.
        raise
    return Copies(file, appender.size, pointers)


class TailWriter:
    """Appends to the active log file, and keeps the tables of sqlite_tail.sql.

    The methods block, and only one thread at a time may use the `Writer` or this.
    """

    def __init__(self, writer: Writer, folder: Path) -> None:
        self._writer = writer
        self._folder = folder
        self._active: Appender | None = None
        self.active_file: str | None = None
        """The file that commits append to. It is set before that file is listed."""

    @property
    def has_room(self) -> bool:
        return self._active is not None and self._active.size < log_files.FILE_BYTES

    def list_new_file(self) -> str:
        """Commit the name of a file that `write_copies` is about to create, and return it."""
        name = log_files.new_name(self._writer.next_commit)
        self._list(name)
        return name

    def start_file(self) -> None:
        """Seal the active file, and create the next."""
        self.close()
        self.active_file = log_files.new_name(self._writer.next_commit)
        self._list(self.active_file)
        self._active = Appender(self._folder, self.active_file)

    def _list(self, file: str) -> None:
        with self._writer.transaction() as db:
            db.execute("INSERT INTO log_files VALUES (?, 0, 0)", (file,))

    def add_pointers(self, batches: Sequence[BatchRecord]) -> Frame:
        """Point to these batches, in the open transaction. `append` the frame before committing."""
        assert self._active
        frame = self._active.next_frame(self._writer.next_commit, batches)
        self._insert_pointers(self._active.name, frame.end, frame.pointers)
        return frame

    def append(self, frame: Frame) -> None:
        assert self._active
        self._active.append(frame, expects_more=True)

    def take_back(self, frame: Frame) -> None:
        """Undo `append`, whether or not that has succeeded."""
        assert self._active
        self._active.cut_back(frame.start)

    def _insert_pointers(self, file: str, size: int, pointers: list[Pointer]) -> None:
        execute_rows(self._writer.db, "INSERT INTO batch_pointers VALUES {}", pointers)
        self._record_growth(file, size, pointers)

    def _record_growth(self, file: str, size: int, pointers: list[Pointer]) -> None:
        sql = "UPDATE log_files SET size = ?, batch_bytes = batch_bytes + ? WHERE name = ?"
        self._writer.db.execute(sql, (size, sum(pointer.length for pointer in pointers), file))

    def trim(self, trimmed: Mapping[str, int]) -> None:
        """Delete the pointers that `Changes.trimmed` names, in the open transaction."""
        for stream, stop in trimmed.items():
            sql = "DELETE FROM batch_pointers WHERE stream = ? AND part = 0 AND stop <= ?"
            self._writer.db.execute(sql, (stream, stop))

    def seal(self, file: str) -> None:
        """Make sure that this process is still the writer, and appends no more to this file."""
        self._writer.check_epoch()
        if file == self.active_file:
            self.close()

    def point_to(self, copies: Copies) -> None:
        """Redirect the pointers of the copied batches, except those that were deleted meanwhile."""
        sql = """UPDATE batch_pointers SET file = ?, position = ?
            WHERE stream = ? AND part = ? AND stop = ?"""
        rows = [(p.file, p.position, p.stream, p.partition, p.stop) for p in copies.pointers]
        with self._writer.transaction() as db:
            db.executemany(sql, rows)
            self._record_growth(*copies)

    def unlist(self, file: str) -> None:
        """Forget a file that has been deleted."""
        with self._writer.transaction() as db:
            db.execute("DELETE FROM log_files WHERE name = ?", (file,))

    def set_aside_end(self, file: str) -> None:
        """Give up the frames of a file that follow the last one that the database knows."""
        sql = "SELECT size FROM log_files WHERE name = ?"
        ((size,),) = self._writer.db.execute(sql, (file,))
        log_files.set_aside_end(self._folder / file, size)

    def move_inline_batches(self) -> None:
        """Move every inline batch to a log file, with one transaction for each file."""
        while self._has_inline_batches():
            self._delete_unfinished_copies()
            copies = write_copies(self._folder, self.list_new_file(), self._inline_chunks())
            with self._writer.transaction() as db:
                self._insert_pointers(*copies)
                sql = """DELETE FROM batches
                    WHERE rowid IN (SELECT rowid FROM batches ORDER BY rowid LIMIT ?)"""
                db.execute(sql, (len(copies.pointers),))
                self._writer.shrink(is_thorough=not self._has_inline_batches())

    def _delete_unfinished_copies(self) -> None:
        """Delete what an interrupted move has left, as the next attempt may need that space."""
        sql = "SELECT name FROM log_files WHERE batch_bytes = 0"
        for (file,) in self._writer.db.execute(sql).fetchall():
            log_files.delete(self._folder, file)
            self.unlist(file)

    def _has_inline_batches(self) -> bool:
        return bool(self._writer.db.execute("SELECT 1 FROM batches LIMIT 1").fetchall())

    def _inline_chunks(self) -> Iterator[list[BatchRecord]]:
        """Yield the first inline batches, enough for one file. Those of format 1 get a checksum."""
        chunk = []
        chunk_bytes = 0
        file_bytes = 0
        with closing(self._writer.db.execute("SELECT * FROM batches ORDER BY rowid")) as rows:
            for stream, partition, start, stop, stored in rows:
                data = stored if checksums.has_trailer(stored) else checksums.with_trailer(stored)
                chunk.append(BatchRecord(stream, partition, start, stop, data))
                chunk_bytes += len(data)
                file_bytes += len(data)
                if file_bytes >= log_files.FILE_BYTES:
                    break
                if chunk_bytes >= _FRAME_BYTES:
                    yield chunk
                    chunk = []
                    chunk_bytes = 0
        if chunk:
            yield chunk

    def close(self) -> None:
        if self._active:
            self._active.close()
        self._active = None
        self.active_file = None
