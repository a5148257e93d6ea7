"""Immutable files in a folder or a bucket, through fsspec."""

import asyncio
import contextlib
import os
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from millrace_schemas.errors import Unavailable

T = TypeVar("T")
DEADLINE_SECONDS = 600


class Blobs:
    """A reader sees a whole file or none. A missing one raises FileNotFoundError."""

    def __init__(self, url: str) -> None:
        self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False)
        self._root = root.rstrip("/")

    async def put(self, key: str, content: bytes | Path) -> None:
        await self._call(self._write, self._path(key), content)

    async def get(self, key: str, start: int | None = None, end: int | None = None) -> bytes:
        data: bytes = await self._call(self._fs.cat_file, self._path(key), start=start, end=end)
        return data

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

    def _write(self, path: str, content: bytes | Path) -> None:
        if isinstance(self._fs, LocalFileSystem):
            _write_then_rename(Path(path), content)
        elif isinstance(content, Path):
            self._fs.put_file(str(content), path)
        else:
            self._fs.pipe_file(path, content)

    async def _call(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        try:
            return await asyncio.wait_for(asyncio.to_thread(function, *args, **kwargs), DEADLINE_SECONDS)
        except TimeoutError as error:
            raise Unavailable(f"the blob store did not answer in {DEADLINE_SECONDS} s") from error


def _write_then_rename(path: Path, content: bytes | Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("wb") as file:
            if isinstance(content, Path):
                with content.open("rb") as source:
                    shutil.copyfileobj(source, file)
            else:
                file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
