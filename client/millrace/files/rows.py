"""A data file as rows, whatever its format and wherever it lies."""

import gzip
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, cast

from millrace.files.json_rows import is_object, json_rows
from millrace.files.parquet_rows import parquet_rows
from millrace.files.table_rows import table_rows
from millrace.files.text import read_lines
from millrace_schemas.errors import BadInput, describe

_OTHER_FORMATS = {
    b"PK\x03\x04": "a spreadsheet or a zip archive",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"%PDF-": "a PDF",
    b"version https://git-lfs": "a Git LFS pointer to the data",
}


class Row(NamedTuple):
    fields: dict[str, Any]  # only values that JSON can hold
    origin: str  # "train.csv line 14"


def is_url(location: str) -> bool:
    return "://" in location


def file_name(location: str) -> str:
    """What messages call the file. A URL's query is left out, since it may hold a signature."""
    return PurePosixPath(location.partition("?")[0] if is_url(location) else location).name or location


def read_rows(location: str) -> Iterator[Row]:
    """Raises BadInput on reaching a line that cannot be read. A file with no rows gives none."""
    name = file_name(location)
    try:
        with _open(location) as file:
            yield from map(Row._make, _parse(file, name))
    except FileNotFoundError as error:
        raise BadInput(f"{location.partition('?')[0]}: no such file; check the path") from error
    except IsADirectoryError as error:
        raise BadInput(f"{location}: this is a folder; name one file in it") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise BadInput(f"{name}: the gzip data is damaged or cut short; copy the file again") from error
    except OSError as error:
        raise BadInput(f"{name}: cannot be read ({error.strerror or describe(error)})") from error


def read_some_rows(location: str) -> Iterator[Row]:
    """Like `read_rows`, but a file with no rows is an error."""
    rows = read_rows(location)
    if (first := next(rows, None)) is None:
        raise BadInput(f"{file_name(location)}: no rows; add some (in a table, below its header)")
    return chain([first], rows)


@contextmanager
def _open(location: str) -> Iterator[IO[bytes]]:
    """Always seekable: telling the encoding takes a pass of its own."""
    with ExitStack() as stack:
        file: IO[bytes]
        if is_url(location):
            file = stack.enter_context(tempfile.TemporaryFile())
            _download(location, file)
        else:
            file = stack.enter_context(Path(location).expanduser().open("rb"))
            if not file.seekable():
                pipe, file = file, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, file)
        if _head(file).startswith(b"\x1f\x8b"):
            file = cast(IO[bytes], stack.enter_context(gzip.open(file)))
        yield file


def _download(url: str, target: IO[bytes]) -> None:
    import fsspec

    try:
        # Not fsspec.open, which takes the "?" of a signed URL for a wildcard.
        filesystem, path = fsspec.url_to_fs(url)
        whole = {"block_size": 0} if url.startswith(("http://", "https://")) else {}  # needs no ranges
        with filesystem.open(path, "rb", **whole) as source:
            shutil.copyfileobj(source, target)
    except FileNotFoundError as error:
        if error.__cause__ is None or getattr(error.__cause__, "status", None) == 404:
            raise
        raise _unreachable(url, error.__cause__) from error  # fsspec calls any HTTP failure a missing file
    except Exception as error:  # each back end has errors of its own
        raise _unreachable(url, error) from error


def _unreachable(url: str, error: BaseException) -> BadInput:
    address, _, query = url.partition("?")
    cause = describe(error).replace(f"?{query}", "") if query else describe(error)
    return BadInput(f"{address}: cannot be read ({cause}); check the address and your credentials")


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    head = file.read(32)
    file.seek(0)
    return head


def _parse(file: IO[bytes], name: str) -> Iterator[tuple[dict[str, Any], str]]:
    suffix = PurePosixPath(name.lower().removesuffix(".gz")).suffix
    head = _head(file)
    for mark, kind in _OTHER_FORMATS.items():
        if head.startswith(mark):
            raise BadInput(f"{name}: this is {kind}; Millrace reads JSON Lines, JSON, CSV, TSV and Parquet")
    if suffix == ".parquet" or head.startswith(b"PAR1\x15"):
        return parquet_rows(file, name)

    lines = read_lines(file, name)
    blank = 0
    for first in lines:
        if first.strip():
            break
        blank += 1
    else:
        return iter(())
    lines = chain(["\n"] * blank, [first], lines)
    if suffix in (".csv", ".tsv"):
        is_json = is_object(first)
    else:
        is_json = suffix in (".json", ".jsonl", ".ndjson") or first.lstrip().startswith(("{", "["))
    return json_rows(lines, name) if is_json else table_rows(lines, name, "\t" if suffix == ".tsv" else ",")
