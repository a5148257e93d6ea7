"""Immutable files in a folder or a bucket, through fsspec."""

import asyncio
import contextlib
import os
import secrets
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from millrace_schemas.errors import Unavailable

T = TypeVar("T")
Content = bytes | Path | Iterable[bytes | memoryview]
DEADLINE_SECONDS = 600
PIECE_BYTES = 2**24


class Blobs:
    """A reader sees a whole file or none. A missing one raises FileNotFoundError."""

    def __init__(self, url: str) -> None:
        self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False)
        self._root = root.rstrip("/")

    async def put(self, key: str, content: Content) -> None:
        await self._call(self._write, self._path(key), content)

    async def get(self, key: str, start: int | None = None, end: int | None = None) -> bytes:
        data: bytes = await self._call(self._fs.cat_file, self._path(key), start=start, end=end)
        return data

    async def size(self, key: str) -> int:
        return int(await self._call(self._fs.size, self._path(key)))

    async def stream(self, key: str, start: int, end: int) -> AsyncIterator[bytes]:
        for offset in range(start, end, PIECE_BYTES):
            yield await self.get(key, offset, min(end, offset + PIECE_BYTES))

    async def on_disk(self, key: str, scratch: Path) -> Path:
        """A file or a folder to read: in place if the store is local, else copied into `scratch`."""
        path = self._path(key)
        if not await self._call(self._fs.exists, path):
            raise FileNotFoundError(f"the store has no {key}")
        if isinstance(self._fs, LocalFileSystem):
            return Path(path)
        copy = scratch / key
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            await self._call(self._fs.get, path, str(copy), recursive=True)
        return copy

    async def names(self, folder: str) -> list[str]:
        try:
            paths = await self._call(self._fs.ls, self._path(folder), detail=False)
        except FileNotFoundError:
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in paths)

    async def delete(self, key: str) -> None:
        """Removes a file, or a folder with all it holds."""
        with contextlib.suppress(FileNotFoundError):
            await self._call(self._fs.rm, self._path(key), recursive=True)

    def _path(self, key: str) -> str:
        if {"", ".", ".."} & set(key.split("/")):
            raise ValueError(f"{key!r} is not a blob key")
        return f"{self._root}/{key}"

    def _write(self, path: str, content: Content) -> None:
        if isinstance(self._fs, LocalFileSystem):
            _write_then_rename(Path(path), content)
        elif isinstance(content, Path):
            self._fs.put_file(str(content), path)
        elif isinstance(content, bytes):
            self._fs.pipe_file(path, content)
        else:
            # By way of a file: closing a remote one after a failure would publish the part written so far.
            with tempfile.NamedTemporaryFile(prefix="millrace-") as spool:
                spool.writelines(content)
                spool.flush()
                self._fs.put_file(spool.name, path)

    async def _call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        try:
            return await asyncio.wait_for(asyncio.to_thread(function, *args, **kwargs), DEADLINE_SECONDS)
        except TimeoutError as error:
            raise Unavailable(f"the blob store did not answer in {DEADLINE_SECONDS} s") from error


def _pieces(content: Content) -> Iterator[bytes | memoryview]:
    if isinstance(content, Path):
        with content.open("rb") as source:
            while piece := source.read(PIECE_BYTES):
                yield piece
    else:
        yield from [content] if isinstance(content, bytes) else content


def _write_then_rename(path: Path, content: Content) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines(_pieces(content))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
