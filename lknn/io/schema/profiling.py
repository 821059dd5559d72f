"""This module reads through a training file to count what its columns hold."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lknn import limits
from lknn.config import ReadOptions, Roles
from lknn.io.errors import check_width, reading
from lknn.io.readers import parsing
from lknn.io.readers.arrays import open_arrays
from lknn.io.readers.names import Names, is_unnamed, names_an_id
from lknn.io.readers.opening import is_table, open_table
from lknn.io.readers.sparse_npz import SparseArray
from lknn.io.readers.tables import Chunk, Table
from lknn.io.readers.text import Section
from lknn.io.readers.wide import WideColumns
from lknn.io.schema.profiles import ColumnProfile, Profile
from lknn.io.schema.value_counts import ValueCounter, integer_range
from lknn.kernels.columns import column_ranges
from lknn.preprocessing.offsets import EXACT, may_need_offsets

_GATHERED_VALUES = 1 << 21
_TRIED_ROWS = 64


def profile_file(
    location: str,
    roles: Roles,
    options: ReadOptions,
    layout: Sequence[str] = (),
    rows: tuple[int, int | None] = (0, None),
    section: Section | None = None,
) -> Profile:
    """Profile a training file, or only a range of its `rows` or one `section` of it.

    `layout` is the first training file's header. `rows` must begin and end at the edges of the
    file's row groups.
    """
    with reading(location):
        if not is_table(location, options):
            return _profile_arrays(location, roles, options)
        table = open_training_table(location, roles, options, layout)
        table.section = section
        return _Profiler(table, roles).run(*rows)


def open_training_table(
    location: str, roles: Roles, options: ReadOptions, layout: Sequence[str] = ()
) -> Table:
    """Open a training table, using the names in `roles` and `layout` to recognise its header.

    A file with no header takes the names in `layout`, if it has as many columns.
    """
    named = (roles.label, roles.target, roles.id, *roles.features, *roles.ignore, *roles.carried)
    known = [name for name in (*named, *roles.categories, *roles.numbers, *layout) if name]
    table = open_table(location, options, known)
    for names in ([name for name in layout if not is_unnamed(name)], layout):
        if not table.has_header and len(names) == sum(map(bool, table.own_names)):
            table.names[: len(names)] = names
    return table


def _profile_arrays(location: str, roles: Roles, options: ReadOptions) -> Profile:
    """Profile an array file. Only 64-bit integers are read, to find the range for their offsets."""
    profile = Profile()
    with open_arrays(location, options) as arrays:
        name = arrays.features(roles.features[0] if roles.features else None, training=True)
        rows, width = arrays.shape(name)
        if isinstance(member := arrays.members[name], SparseArray):
            profile.arrays.add_sparse(rows, member.stored)
        elif may_need_offsets(member.dtype):
            step = max(_GATHERED_VALUES // max(width, 1), arrays.chunk_rows(name))
            for start in range(0, rows, step):
                values = arrays.vectors(name, start, min(start + step, rows))
                profile.arrays.add_vectors([], integer_range(values))
            profile.arrays.vectors = rows
    return profile


class _Profiler:
    """A profiler counts the values of one table.

    Plain number columns are gathered and counted as matrices, because a call for each column of
    each chunk would take a wide table longer than reading it does.
    """

    def __init__(self, table: Table, roles: Roles) -> None:
        self._table, self._roles = table, roles
        self._counter = ValueCounter(table.location, table.decimal.presume_point)
        self._columns: dict[int, ColumnProfile] = {}
        self._gathered: dict[tuple[int, ...], list[np.ndarray]] = {}
        self._gathered_values = 0
        self._wordy: set[int] = set()  # the columns that are counted one by one
        self._find = functools.lru_cache(maxsize=1)(self._positions)

    def run(self, start: int, stop: int | None) -> Profile:
        """Profile the rows from `start` to `stop`, or to the end if `stop` is None."""
        table, rows = self._table, 0
        # A column of vectors is most of its file, and its first rows tell all that is needed.
        lists = set(filter(self._is_wanted, table.float_vectors))
        for at in lists:
            for _, chunk in table.read([at], start=start):
                self._add_column(at, chunk.columns[at])
                if self._columns[at].vectors:
                    break
        for row, chunk in table.read_wanted(
            lambda at: at not in lists and self._is_wanted(at), start
        ):
            if len(chunk.columns) > limits.MAX_COLUMNS + 3:  # the 3 are the label, target and id
                check_width(table.location, len(chunk.columns))
            self._add_chunk(chunk)
            rows += chunk.rows
            if stop is not None and row + chunk.rows >= stop:
                break
        self._count_gathered()
        columns = [self._column(at) for at in range(len(table.names))]
        for at in lists:
            columns[at].rows = rows
        for at in table.copies:
            columns[at].copied_rows = rows
        return Profile(
            rows,
            columns,
            [] if table.ragged else [(table.location, table.names)],
            {table.names[at] for at in table.indexes},
            {table.names[at] for at in table.folder_keys},
        )

    def _positions(self, count: int) -> dict[str, set[int | None]]:
        """Map each role to the positions of the columns that its option names.

        `count` is the number of columns met so far. It serves only as the cache key, because a JSON
        Lines file gains columns as it is read.
        """
        names = Names(self._table.location, self._table.names)
        given = {
            role: (n,) if isinstance(n, str) else n or () for role, n in vars(self._roles).items()
        }
        return {role: set(map(names.find, listed)) for role, listed in given.items()}

    def _has_role(self, at: int, *roles: str) -> bool:
        return any(at in self._find(len(self._table.names))[role] for role in roles)

    def _is_wanted(self, at: int) -> bool:
        """Return whether a column is the label, the target or a possible feature."""
        if self._has_role(at, "label", "target", "features"):
            return True
        aside = is_unnamed(self._table.names[at]) or at in self._table.indexes
        if self._roles.features or self._has_role(
            at, "id", "ignore", "carry", "row_weight", "group"
        ):
            return False
        return not aside or self._has_role(at, "numbers", "categories")

    def _column(self, at: int) -> ColumnProfile:
        """Return the profile of the column at a position, creating it on first use."""
        if at not in self._columns:
            name, declared = self._table.names[at], at in self._table.categories
            self._columns[at] = ColumnProfile(name, declared_category=declared)
            if names_an_id(name) or self._has_role(at, "label"):
                self._wordy.add(at)
        return self._columns[at]

    def _add_chunk(self, chunk: Chunk) -> None:
        text, stored, parsed = [], [], []
        wide = chunk.columns if isinstance(chunk.columns, WideColumns) else None
        for at in chunk.columns:
            self._column(at)
            if at in self._wordy:
                self._add_column(at, chunk.columns[at])
            elif wide and wide.is_plain[at]:
                parsed.append(at)
            elif chunk.columns[at].type == pa.string():
                text.append(at)
            elif _is_plain(chunk.columns[at].type):
                stored.append(at)
            else:
                self._add_column(at, chunk.columns[at])
        if wide and parsed:
            self._gather(parsed, wide.matrix(parsed), chunk)
        if stored:
            matrix = np.array([chunk.columns[at].to_numpy(False) for at in stored], np.float64)
            self._gather(stored, matrix.T, chunk)
        self._add_text(text, chunk)

    def _add_text(self, positions: list[int], chunk: Chunk) -> None:
        """Add text columns as one matrix if they all hold plain numbers.

        Otherwise the columns are halved until those that do not are found, and those are counted
        one by one from then on.
        """
        if not positions:
            return
        try:
            # A cast spends long on each value that fails, so a few rows are tried first.
            for rows in (_TRIED_ROWS, chunk.rows)[chunk.rows <= _TRIED_ROWS :]:
                text = pa.concat_arrays([chunk.columns[at][:rows] for at in positions])
                numbers = _plain_numbers(text, self._table.missing_words)
        except pa.ArrowInvalid:
            if len(positions) > 1:
                self._add_text(positions[: len(positions) // 2], chunk)
                self._add_text(positions[len(positions) // 2 :], chunk)
            else:
                self._wordy.add(positions[0])
                self._add_column(positions[0], chunk.columns[positions[0]])
            return
        self._gather(positions, numbers.reshape(len(positions), -1).T, chunk)

    def _gather(self, positions: list[int], matrix: np.ndarray, chunk: Chunk) -> None:
        """Hold numbers to be counted later. `matrix` has a column for each of the `positions`.

        A column with values that float64 may have rounded is counted at once, from the chunk.
        """
        low, high, _, _ = column_ranges(matrix := np.ascontiguousarray(matrix))
        if (huge := np.maximum(-low, high) >= EXACT).any():
            for at in np.compress(huge, positions).tolist():
                self._add_column(at, chunk.columns[at])
            positions, matrix = np.compress(~huge, positions).tolist(), matrix[:, ~huge]
        self._gathered.setdefault(tuple(positions), []).append(matrix)
        self._gathered_values += matrix.size
        if self._gathered_values >= _GATHERED_VALUES:
            self._count_gathered()

    def _count_gathered(self) -> None:
        for positions, matrices in self._gathered.items():
            self._counter.add_matrix([self._columns[at] for at in positions], np.vstack(matrices))
        self._gathered, self._gathered_values = {}, 0

    def _add_column(self, at: int, column: pa.Array) -> None:
        words = ("",) if self._has_role(at, "label") else self._table.missing_words_of(at)
        typed = self._table.typed and at not in self._table.folder_keys
        self._counter.add_column(self._column(at), column, words, typed)


def _is_plain(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind)


def _plain_numbers(text: pa.Array, missing: Sequence[str]) -> np.ndarray:
    """Parse text as float64, with NaN for a missing value.

    Raises `pa.ArrowInvalid` if any value is not a number, is zero-padded or is infinite.
    """
    try:
        numbers = text.cast(pa.float64())
    except pa.ArrowInvalid:
        text = pc.ascii_trim_whitespace(text)
        gaps = pc.is_in(pc.ascii_lower(text), pa.array(missing, pa.string()))
        numbers = parsing.null_where(gaps, text).cast(pa.float64())
    if pc.any(pc.and_(pc.starts_with(text, "0"), pc.greater_equal(numbers, 1.0))).as_py():
        raise pa.ArrowInvalid("zero-padded")
    if np.isinf(values := numbers.to_numpy(zero_copy_only=False)).any():
        raise pa.ArrowInvalid("it may be the word INF")
    return values
