"""This module writes and reads single Zarr arrays, with a checksum on every read.

An array is stored in one of two ways, and Zarr opens both:

- Numbers on a local disk are one chunk, so that they can be mapped into memory. The writer returns
  a running checksum for each page of it, by which any part can be checked without the rest.
- Text, arrays on S3 and those of format 1 are cut into chunks of whole rows.

Zarr's own library takes a fifth of a small job's time to import, copies each chunk twice, and reads
a missing chunk as zeros. So the chunks are handled here.
"""

import ctypes
import json
import math
import mmap
import os
from collections.abc import Iterator, Sequence
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa

from lknn import paths
from lknn.errors import DamagedStoreError
from lknn.io.records import TEXT
from lknn.threads import chunks, map_in_threads

_PAGE_BYTES = 256 << 10
_CHUNK_BYTES = _HUGE_PAGE = 2 << 20
_WRITTEN_BYTES = 8 << 20
_TEXTS_IN_CHUNK = 1 << 15
_AT_ONCE = 8  # pages or chunks
_CHECKSUM_BYTES = 4


def describe(array: np.ndarray) -> list[Any]:
    """List an array's type and then its dimensions."""
    return ["text" if array.dtype.kind == "T" else array.dtype.name, *array.shape]


def write_array(location: str, array: np.ndarray, spend: bool = False) -> list[int] | None:
    """Write an array that is not empty. If it is one chunk, return its pages' checksums.

    With `spend`, the array's content is lost: its memory is given back as the writing goes on, to
    serve as the file's cache. The rows then take their size in memory once, and not twice.
    """
    is_text, fs = array.dtype.kind == "T", paths.filesystem(location)
    if not is_text and not paths.is_remote(location):
        content, checksums = _as_bytes(array), [0]
        with fs.open(_chunk_file(location, 0, array.ndim), "wb") as stream:
            for run in (content[some] for some in chunks(len(content), _WRITTEN_BYTES)):
                for page in chunks(len(run), _PAGE_BYTES):
                    checksums.append(google_crc32c.extend(checksums[-1], run[page]))
                stream.write(run)
                if spend:
                    _give_back(content, run)
            stream.write(checksums[-1].to_bytes(_CHECKSUM_BYTES, "little"))
        fs.pipe_file(f"{location}/zarr.json", _metadata(describe(array), len(array)))
        return checksums[1:]
    count = math.ceil(len(array) / _TEXTS_IN_CHUNK if is_text else array.nbytes / _CHUNK_BYTES)
    rows = math.ceil(len(array) / count)
    fs.pipe_file(f"{location}/zarr.json", _metadata(describe(array), rows))
    for some in chunks(math.ceil(len(array) / rows), _AT_ONCE):
        files = {
            _chunk_file(location, n, array.ndim): _encoded(array[n * rows :][:rows], rows)
            for n in range(some.start, some.stop)
        }
        fs.pipe(files)
    return None


def _give_back(content: np.ndarray, run: np.ndarray) -> None:
    """Free the whole huge pages of `content` up to the end of `run`, which is a part of it."""
    start = max(-(-content.ctypes.data // _HUGE_PAGE), run.ctypes.data // _HUGE_PAGE) * _HUGE_PAGE
    if (size := (run.ctypes.data + len(run)) // _HUGE_PAGE * _HUGE_PAGE - start) > 0:
        _drop_pages(start, size)


def unmap_pages(mapped: np.ndarray) -> None:
    """Take a mapped array's pages out of the process's memory. They return when they are read."""
    _drop_pages(mapped.ctypes.data, mapped.nbytes)


def _drop_pages(start: int, size: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)


def _encoded(chunk: np.ndarray, rows: int) -> bytes:
    """Fill a chunk up to the full number of rows, as Zarr requires, and append its checksum."""
    if len(chunk) < rows:
        chunk = np.concatenate(
            [chunk, np.zeros((rows - len(chunk), *chunk.shape[1:]), chunk.dtype)]
        )
    is_text = chunk.dtype.kind == "T"
    content = bytes(_text_codec().encode(chunk.astype(object)) if is_text else _as_bytes(chunk))
    return content + int(google_crc32c.value(content)).to_bytes(_CHECKSUM_BYTES, "little")


def _text_codec() -> Any:
    from numcodecs import VLenUTF8  # A job with no text is spared this import.

    return VLenUTF8()


def _chunk_file(location: str, chunk: int, dimensions: int) -> str:
    return "/".join([location, "c", str(chunk), *"0" * (dimensions - 1)])


def _metadata(described: Sequence[Any], chunk_rows: int) -> bytes:
    kind, *shape = described
    serializer = {"name": "bytes", "configuration": {"endian": "little"}}
    fields = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": shape,
        "data_type": "string" if kind == "text" else kind,
        "chunk_grid": {
            "name": "regular",
            "configuration": {"chunk_shape": [chunk_rows, *shape[1:]]},
        },
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": {"text": "", "bool": False}.get(kind, 0),
        "codecs": [
            {"name": "vlen-utf8", "configuration": {}} if kind == "text" else serializer,
            {"name": "crc32c"},
        ],
    }
    return json.dumps(fields).encode()


class StoredArray:
    """This reads what `write_array` wrote, and raises `DamagedStoreError` at any damage."""

    def __init__(
        self, location: str, described: Sequence[Any], checksums: list[int] | None
    ) -> None:
        kind, *self.shape = described
        self.location, self.dtype = location, TEXT if kind == "text" else np.dtype(kind)
        self._checksums = checksums
        self._row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file = _chunk_file(location, 0, len(self.shape))
        self._is_checked = np.zeros(len(checksums or ()), bool)

    @property
    def can_be_mapped(self) -> bool:
        return self._checksums is not None and not paths.is_remote(self.location)

    def read_into(self, out: np.ndarray, start: int) -> None:
        """Fill `out`, which is C-ordered, with the rows from `start` on."""
        if not out.size:
            return
        if self._checksums is None:
            for first, rows in self._chunks(start, start + len(out)):
                _place(rows, first - start, out)
            return
        target = out if out.dtype == self.dtype else np.empty(out.shape, self.dtype)
        content, offset = target.reshape(-1).view(np.uint8), start * self._row_bytes
        for first, pages in self._pages(offset, offset + len(content)):
            _place(pages, first - offset, content)
        if target is not out:
            out[:] = target

    def mapped(self) -> np.ndarray:
        """Map the array into memory. No row of it may be trusted until `check` has passed it."""
        if not all(self.shape):  # An empty array has no file.
            return np.zeros(self.shape, self.dtype)
        try:
            # Unlike Python's own, Arrow's mapping outlasts its file descriptor.
            with pa.memory_map(os.fsencode(self._file)) as file:
                content = file.read_buffer(self.shape[0] * self._row_bytes)
            return np.frombuffer(content, self.dtype).reshape(self.shape)
        except (FileNotFoundError, ValueError) as error:
            raise damaged(self._file, error) from None

    def check(self, mapped: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
        """Check the pages that hold some ranges of a mapped array's rows, each page only once."""
        if self._is_checked.all():
            return
        content, edges = mapped.reshape(-1).view(np.uint8), np.zeros(len(self._is_checked) + 1)
        np.add.at(edges, starts * self._row_bytes // _PAGE_BYTES, 1)
        np.add.at(edges, -(-stops * self._row_bytes // _PAGE_BYTES), -1)
        pages = np.flatnonzero((np.cumsum(edges[:-1]) > 0) & ~self._is_checked)

        def check_pages(some: slice) -> None:
            for page in pages[some].tolist():
                self._check_page(page, content[page * _PAGE_BYTES :][:_PAGE_BYTES])

        map_in_threads(check_pages, chunks(len(pages), 16 * _AT_ONCE))
        self._is_checked[pages] = True

    def verify(self) -> None:
        """Read the whole array and its metadata, so that any damage raises an error."""
        if not all(self.shape):
            return
        if self._checksums is None:
            for _ in self._chunks(0, self.shape[0]):
                pass
            return
        self._chunk_rows()
        for _ in self._pages(0, size := self.shape[0] * self._row_bytes):
            pass
        (ending,) = _fetch([(self._file, size, size + _CHECKSUM_BYTES)])
        if ending != self._checksums[-1].to_bytes(_CHECKSUM_BYTES, "little"):
            raise damaged(self._file, ValueError("its checksum is wrong"))

    def _pages(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the checked pages that hold bytes `start:stop`, in runs, each with its offset."""
        stop = min(-(-stop // _PAGE_BYTES) * _PAGE_BYTES, self.shape[0] * self._row_bytes)
        step = _AT_ONCE * _PAGE_BYTES
        runs = [(at, min(at + step, stop)) for at in range(start - start % _PAGE_BYTES, stop, step)]
        for (first, last), run in zip(runs, _fetch([(self._file, *r) for r in runs]), strict=True):
            content = np.frombuffer(run, np.uint8)
            for page in chunks(last - first, _PAGE_BYTES):
                self._check_page((first + page.start) // _PAGE_BYTES, content[page])
            yield first, content

    def _check_page(self, page: int, content: np.ndarray) -> None:
        assert self._checksums is not None
        before = self._checksums[page - 1] if page else 0
        if google_crc32c.extend(before, content) != self._checksums[page]:
            raise damaged(self._file, ValueError("its checksum is wrong"))

    def _chunks(self, start: int, stop: int) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the checked chunks that hold rows `start:stop`, each with its first row."""
        rows = self._chunk_rows()
        firsts = range(start - start % rows, stop, rows)
        files = [_chunk_file(self.location, first // rows, len(self.shape)) for first in firsts]
        contents = _fetch([(file, None, None) for file in files])
        for first, file, stored in zip(firsts, files, contents, strict=True):
            content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
            if not content or google_crc32c.value(content) != int.from_bytes(checksum, "little"):
                raise damaged(file, ValueError("its checksum is wrong"))
            is_text = self.dtype.kind == "T"
            values = (
                _text_codec().decode(content) if is_text else np.frombuffer(content, self.dtype)
            )
            if values.size != rows * math.prod(self.shape[1:]):
                raise damaged(f"{self.location}/zarr.json", ValueError("its chunks do not match"))
            yield first, values.reshape(rows, *self.shape[1:])

    def _chunk_rows(self) -> int:
        try:
            metadata = paths.read_json(f"{self.location}/zarr.json")
            kind = "string" if self.dtype.kind == "T" else self.dtype.name
            if (metadata["shape"], metadata["data_type"]) != (self.shape, kind):
                raise ValueError("its shape or type has changed")
            return max(int(metadata["chunk_grid"]["configuration"]["chunk_shape"][0]), 1)
        except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
            raise damaged(f"{self.location}/zarr.json", error) from None


def _place(source: np.ndarray, offset: int, target: np.ndarray) -> None:
    """Copy to `target` the part of `source` that overlaps it, if `source` begins at `offset`."""
    start, stop = max(offset, 0), min(offset + len(source), len(target))
    target[start:stop] = source[start - offset : stop - offset]


def _fetch(spans: Sequence[tuple[str, int | None, int | None]]) -> Iterator[bytes]:
    """Yield the bytes from a start to a stop in each file. S3 is asked for several at once."""
    fs = paths.filesystem(spans[0][0])
    for some in chunks(len(spans), _AT_ONCE if paths.is_remote(spans[0][0]) else 1):
        files, starts, stops = map(list, zip(*spans[some], strict=True))
        for file, content in zip(files, fs.cat_ranges(files, starts, stops), strict=True):
            if isinstance(content, Exception):
                raise damaged(file, content) if isinstance(content, FileNotFoundError) else content
            yield content


def damaged(location: str, cause: Exception) -> DamagedStoreError:
    """Make the error that names a damaged file, the cause and the remedy."""
    reason = "it is missing" if isinstance(cause, FileNotFoundError) else str(cause).split(". ")[0]
    return DamagedStoreError(
        f"{location} is damaged: {reason}.\nRestore it from a copy, or build the index again."
    )
