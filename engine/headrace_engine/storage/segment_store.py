"""The segment store: the local folder or the S3 prefix that holds a store's segment files."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from headrace_engine.storage.directory import open_private, sync_directory

S3 = "s3://"


@cache
def _file_system(root: str) -> tuple[Any, str]:
    """Return Arrow's file system for a path or an S3 URL, and the root's path within it."""
    from pyarrow import ArrowInvalid, fs

    if not root.startswith(S3):
        return fs.LocalFileSystem(), root
    try:
        system, path = fs.FileSystem.from_uri(root)
    except ArrowInvalid as error:
        raise OSError(str(error)) from None
    return system, path.rstrip("/")


class SegmentStore(NamedTuple):
    """Reads and writes whole files under `root/name`. Its methods block, and fail with `OSError`.

    It is a plain value, so it can be sent to a worker process and used as the key of a cache.
    """

    root: str
    """An absolute path, or an S3 URL."""
    name: str
    """The folder under `root`."""

    @property
    def is_remote(self) -> bool:
        return self.root.startswith(S3)

    @property
    def system(self) -> Any:
        """The `pyarrow.fs.FileSystem` that holds the files."""
        return _file_system(self.root)[0]

    @property
    def path(self) -> str:
        """The folder's path within `system`."""
        root = _file_system(self.root)[1] if self.is_remote else self.root
        return f"{root}/{self.name}"

    def url_of(self, file: str) -> str:
        """Return a file's absolute path or its S3 URL."""
        scheme = S3 if self.is_remote else ""
        return f"{scheme}{self.path}/{file}"

    def make(self) -> None:
        """Create the folder."""
        if self.is_remote:
            self.system.create_dir(self.path)
        else:
            Path(self.root).mkdir(mode=0o700, parents=True, exist_ok=True)
            Path(self.path).mkdir(mode=0o700)
            for parent in Path(self.root), Path(self.root).parent:
                sync_directory(parent)

    def exists(self) -> bool:
        return bool(self.system.get_file_info(self.path).type.name == "Directory")

    def files(self) -> list[str]:
        """Return the path of every file, relative to the folder."""
        if not self.is_remote:  # A run of plain control flow must not have to import Arrow.
            return [f"{path.parent.name}/{path.name}" for path in Path(self.path).glob("*/*")]
        from pyarrow.fs import FileSelector

        selector = FileSelector(self.path, allow_not_found=True, recursive=True)
        infos = self.system.get_file_info(selector)
        return [info.path.removeprefix(self.path + "/") for info in infos if info.is_file]

    def stamp(self, file: str) -> object:
        """Return a value that changes when a local file is written, replaced or deleted.

        A file on S3 always gives None.
        """
        if self.is_remote:
            return None
        try:
            status = Path(self.path, file).stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_ctime_ns

    def open(self, file: str) -> Any:
        """Open a file for reading, as a `pyarrow.NativeFile`."""
        return self.system.open_input_file(f"{self.path}/{file}")

    def rename(self, file: str, new_name: str) -> None:
        self.system.move(f"{self.path}/{file}", f"{self.path}/{new_name}")

    def delete(self, file: str) -> None:
        """Delete a file, and any partial copy that a crash has left. Neither has to exist."""
        with suppress(FileNotFoundError):
            self.system.delete_file(f"{self.path}/{file}")
        if not self.is_remote:
            _partial(Path(self.path, file)).unlink(missing_ok=True)

    def write(self, file: str, content: bytes | memoryview) -> None:
        """Write a file atomically, and return once it would survive a power cut."""
        if self.is_remote:
            with self.system.open_output_stream(f"{self.path}/{file}", compression=None) as out:
                out.write(content)
            return
        path = Path(self.path, file)
        Path(self.path).mkdir(mode=0o700, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with open(_partial(path), "wb", opener=open_private) as out:
            out.write(content)
            out.flush()
            os.fsync(out.fileno())
        _partial(path).rename(path)
        for directory in path.parents[:3]:
            sync_directory(directory)


def _partial(path: Path) -> Path:
    """Return the name that a file has while it is written, so that no reader finds half a file."""
    return path.with_suffix(".partial")
