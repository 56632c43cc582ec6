"""Where a store's segments lie: in a folder, or in a bucket on S3. Its failures are `OSError`s."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

S3 = "s3://"


def sync_directory(directory: Path) -> None:
    handle = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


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


class Shelf(NamedTuple):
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
        return f"{_mounted(self.root)[1]}/{self.name}"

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
        from pyarrow.fs import FileSelector

        found = self.system.get_file_info(FileSelector(self.path, True, recursive=True))
        return [one.path.removeprefix(self.path + "/") for one in found if one.is_file]

    def open(self, file: str) -> Any:
        return self.system.open_input_file(f"{self.path}/{file}")

    def delete(self, file: str) -> None:
        self.system.delete_file(f"{self.path}/{file}")

    @contextmanager
    def create(self, file: str) -> Iterator[IO[bytes]]:
        """After the block it survives a power cut."""
        if self.is_remote:
            yield (held := io.BytesIO())
            with self.system.open_output_stream(f"{self.path}/{file}", compression=None) as out:
                out.write(held.getbuffer())
            return
        (path := Path(self.path, file)).parent.mkdir(parents=True, exist_ok=True)
        with (partial := path.with_suffix(".partial")).open("wb") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        partial.rename(path)
        for directory in path.parents[:3]:
            sync_directory(directory)
