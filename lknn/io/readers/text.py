"""This module reads a text file as whole lines, whatever its compression and encoding."""

import codecs
import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import IO

import charset_normalizer
import pyarrow as pa

from lknn import limits, paths
from lknn.errors import InputError
from lknn.io.errors import shown
from lknn.io.suffixes import split_name

ENCODINGS = ["utf_8", "utf_16", "cp1252", "gb18030"]
ENCODING_SAMPLE_BYTES = 1 << 20
BLOCK_CHARACTERS = 2 << 20
_SEEKABLE_ENCODINGS = {"utf-8", "ascii", "cp1252", "iso8859-1", "gb18030", "gbk"}
_LINE_SEARCH_BYTES = 1 << 20

Section = tuple[int, int]  # a range of bytes, or of record batches in an Arrow file


@contextmanager
def _open_bytes(location: str) -> Iterator[IO[bytes]]:
    with paths.filesystem(location).open(location, "rb", block_size=8 << 20) as file:
        compression = split_name(location)[2]
        yield io.BufferedReader(pa.input_stream(file, compression)) if compression else file


def find_encoding(location: str, given: str | None) -> str:
    """Return the codec name of the `given` encoding, or detect one from the start of the file."""
    if given is not None:
        try:
            return codecs.lookup(given).name
        except LookupError:
            raise InputError(f"--encoding {shown(given)} is unknown. Try utf-8.") from None
    with _open_bytes(location) as stream:
        sample = stream.read(ENCODING_SAMPLE_BYTES)
    if len(sample) == ENCODING_SAMPLE_BYTES and (end := sample.rfind(b"\n")) > 0:
        # An even length keeps the characters whole in UTF-16 too.
        sample = sample[: end + end % 2]
    readings = charset_normalizer.from_bytes(sample, cp_isolation=ENCODINGS, threshold=math.inf)
    # The candidates are ranked by how much they look like prose, which a table never does. UTF-8 is
    # preferred, because bytes are almost never valid UTF-8 by accident.
    match = min(readings, key=lambda reading: reading.encoding != "utf_8", default=None)
    if match is None:
        raise InputError(
            f"{location} is not UTF-8, UTF-16, Windows-1252 or GBK text. "
            "If it is text, name its encoding with --encoding."
        )
    return match.encoding


class Lines:
    """This reader gives whole lines, each ended by a line feed. `line` numbers the next, from 1."""

    def __init__(self, location: str, stream: IO[str], encoding: str) -> None:
        self.line = 1
        self._location = location
        self._stream = stream
        self._encoding = encoding

    def read(self, characters: int = 0) -> bytes:
        """Read that many characters and the rest of their line, and return them as UTF-8.

        The default reads one line. The result is empty at the end of the file. Overlong lines,
        undecodable bytes and zero bytes are refused.
        """
        text = self._stream.read(characters)
        rest = self._stream.readline(limits.MAX_LINE_BYTES + 1)
        text += rest
        if len(rest) > limits.MAX_LINE_BYTES - characters and (
            len(text) - text.rfind("\n", 0, -1) > limits.MAX_LINE_BYTES
        ):
            raise InputError(
                f"{self._place(text, len(text) - 1)} is longer than "
                f"{limits.MAX_LINE_BYTES >> 20} MiB. Put each row on a line of its own."
            )
        if self.line == 1:
            text = text.removeprefix("\ufeff")
        if text and not text.endswith("\n"):
            text += "\n"
        try:
            block = text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"{self._place(text, error.start)} is not {self._encoding} text. "
                "Name the file's encoding with --encoding, for example --encoding cp1252."
            ) from error
        if (nul := text.find("\0")) >= 0:
            raise InputError(
                f"{self._place(text, nul)} holds a zero byte: the file is damaged, or is UTF-16 "
                "without a byte-order mark. Save it again, or try --encoding utf-16-le."
            )
        self.line += block.count(b"\n")
        return block

    def numbered_blocks(self) -> Iterator[list[tuple[int, str]]]:
        """Yield the remaining lines that are not blank, with their numbers, a block at a time."""
        first = self.line
        while block := self.read(BLOCK_CHARACTERS):
            numbered = enumerate(block.decode().split("\n"), first)
            yield [(line, text) for line, text in numbered if text.strip()]
            first = self.line

    def _place(self, text: str, offset: int) -> str:
        line = self.line + text.count("\n", 0, offset)
        return f"{self._location}, line {line}"


def line_sections(location: str, encoding: str, size: int) -> list[Section]:
    """Cut a file into byte ranges of whole lines, each of about `size` bytes.

    There are none if its compression or encoding lets it be read only from the start.
    """
    if split_name(location)[2] or codecs.lookup(encoding).name not in _SEEKABLE_ENCODINGS:
        return []
    edges, end = [0], paths.filesystem(location).size(location)
    with paths.filesystem(location).open(location, "rb", block_size=1 << 16) as file:
        for offset in range(size, end - size // 2, size):
            file.seek(offset)
            # Lines may be ended by carriage returns alone, so the search must be bounded.
            if (found := file.read(_LINE_SEARCH_BYTES).find(b"\n")) >= 0:
                edges.append(offset + found + 1)
    return list(pairwise(sorted({*edges, end})))


@contextmanager
def open_lines(
    location: str, encoding: str, section: Section | None = None, first_line: int = 1
) -> Iterator[Lines]:
    """Open a text file, or one section of it, and skip the lines before `first_line`.

    A section's lines are numbered from its own start, and only the first section has lines to skip.
    """
    with _open_bytes(location) as stream:
        if section:
            stream.seek(section[0])
            stream = io.BytesIO(stream.read(section[1] - section[0]))
        # Bad bytes are escaped here and refused by Lines, which knows their line.
        lines = Lines(location, io.TextIOWrapper(stream, encoding, "surrogateescape"), encoding)
        if section is None or section[0] == 0:
            for _ in range(1, first_line):
                lines.read()
        yield lines
