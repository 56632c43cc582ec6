"""Where a store's segments lie: in a folder, or in a bucket on S3. Its failures are `OSError`s."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from headrace_engine.storage.directory import open_private, sync_directory

S3 = "s3://"


@cache
def _mounted(root: str) -> tuple[Any, str]:
    from pyarrow import ArrowInvalid, fs

    if not root.startswith(S3):
        return fs.LocalFileSystem(), root
    try:
        system, path = fs.FileSystem.from_uri(root)
    except ArrowInvalid as error:
        raise OSError(str(error)) from None
    return system, path.rstrip("/")


class SegmentStore(NamedTuple):
    root: str
    """An absolute path, or a URL."""
    name: str

    @property
    def is_remote(self) -> bool:
        return self.root.startswith(S3)

    @property
    def system(self) -> Any:
        """A `pyarrow.fs.FileSystem`."""
        return _mounted(self.root)[0]

    @property
    def path(self) -> str:
        root = _mounted(self.root)[1] if self.is_remote else self.root
        return f"{root}/{self.name}"

    def url_of(self, file: str) -> str:
        return f"{S3 * self.is_remote}{self.path}/{file}"

    def make(self) -> None:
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
        if not self.is_remote:  # Without Arrow, which a run of control flow never imports.
            return [f"{path.parent.name}/{path.name}" for path in Path(self.path).glob("*/*")]
        from pyarrow.fs import FileSelector

        found = self.system.get_file_info(FileSelector(self.path, True, recursive=True))
        return [one.path.removeprefix(self.path + "/") for one in found if one.is_file]

    def stamp(self, file: str) -> object:
        """Changes when a local file is written to, replaced or deleted."""
        if self.is_remote:
            return None
        try:
            about = Path(self.path, file).stat()
        except FileNotFoundError:
            return None
        return about.st_ino, about.st_size, about.st_ctime_ns

    def open(self, file: str) -> Any:
        return self.system.open_input_file(f"{self.path}/{file}")

    def rename(self, file: str, new_name: str) -> None:
        self.system.move(f"{self.path}/{file}", f"{self.path}/{new_name}")

    def delete(self, file: str) -> None:
        """Delete it, or what a crash has left of it, if there is any."""
        with suppress(FileNotFoundError):
            self.system.delete_file(f"{self.path}/{file}")
        if not self.is_remote:
            _partial(Path(self.path, file)).unlink(missing_ok=True)

    def write(self, file: str, content: bytes) -> None:
        """Return once it would survive a power cut."""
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
    """Other tools may read the segments, and must not find half a file."""
    return path.with_suffix(".partial")
