"""Reading a training file through, to count what its columns hold."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lknn import limits
from lknn.config import ReadOptions, Roles
from lknn.core.offsets import EXACT, may_need_offsets
from lknn.formats import cells, spelling, vectors
from lknn.formats.arrays import open_arrays
from lknn.formats.names import Names, is_unnamed, names_an_id
from lknn.formats.opening import is_table, open_table
from lknn.formats.problems import BadCellError, check_width, reading
from lknn.formats.profiles import KEPT_NUMBERS, KEPT_WORDS, ColumnProfile, Profile
from lknn.formats.tables import Chunk, Table
from lknn.formats.text import Section

_GATHERED_VALUES = 1 << 21
_TRIED_ROWS = 64
_GROUPED = r"^[+-]?[1-9]\d{0,2}([%s ']\d{3})+$"


def profile_file(
    location: str,
    roles: Roles,
    options: ReadOptions,
    layout: Sequence[str] = (),
    rows: tuple[int, int | None] = (0, None),
    section: Section | None = None,
) -> Profile:
    """`layout` is the first training file's header. `rows` must begin and end with its groups."""
    with reading(location):
        if not is_table(location, options):
            return _profile_arrays(location, roles, options)
        table = open_training_table(location, roles, options, layout)
        table.section = section
        return _Profiler(table, roles).run(*rows)


def open_training_table(
    location: str, roles: Roles, options: ReadOptions, layout: Sequence[str] = ()
) -> Table:
    """A file with no header takes the names in `layout`, if it has as many columns."""
    named = (roles.label, roles.target, roles.id, *roles.features, *roles.ignore)
    known = [name for name in (*named, *roles.categories, *roles.numbers, *layout) if name]
    table = open_table(location, options, known)
    for names in ([name for name in layout if not is_unnamed(name)], layout):
        if not table.has_header and len(names) == sum(map(bool, table.own_names)):
            table.names[: len(names)] = names
    return table


def _profile_arrays(location: str, roles: Roles, options: ReadOptions) -> Profile:
    profile = Profile()
    with open_arrays(location, options) as arrays:
        name = arrays.features(roles.features[0] if roles.features else None, training=True)
        rows, width = arrays.shape(name)
        if may_need_offsets(arrays.members[name].dtype):
            step = max(_GATHERED_VALUES // width, arrays.chunk_rows(name))
            for start in range(0, rows, step):
                values = arrays.vectors(name, start, min(start + step, rows))
                profile.arrays.add_vectors([], _ends(values))
            profile.arrays.vectors = rows
    return profile


class _Profiler:
    """Counts one table. Its plain number columns are gathered and counted as matrices, since a
    call for each column of each chunk would take a wide table longer than reading it does."""

    def __init__(self, table: Table, roles: Roles) -> None:
        self._table, self._roles = table, roles
        self._columns: dict[int, ColumnProfile] = {}
        self._gathered: dict[tuple[int, ...], list[np.ndarray]] = {}
        self._gathered_values = 0
        self._wordy: set[int] = set()  # the columns that are counted one by one
        self._find = functools.lru_cache(maxsize=1)(self._positions)

    def run(self, start: int, stop: int | None) -> Profile:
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
            if len(chunk.columns) > limits.MAX_COLUMNS + 3:  # the label, target and id
                check_width(table.location, len(chunk.columns))
            self._add_chunk(chunk)
            rows += chunk.rows
            if stop is not None and row + chunk.rows >= stop:
                break
        self._count_gathered()
        columns = [self._column(at) for at in range(len(table.names))]
        for at in lists:
            columns[at].rows = rows
        return Profile(
            rows,
            columns,
            [] if table.ragged else [(table.location, table.names)],
            {table.names[at] for at in table.indexes},
            [(table.names[at], value) for at, value in table.folder_keys.items()],
        )

    def _positions(self, count: int) -> dict[str, set[int | None]]:
        """The columns that each option names, among the `count` that have been met so far."""
        names = Names(self._table.location, self._table.names)
        given = {
            role: (n,) if isinstance(n, str) else n or () for role, n in vars(self._roles).items()
        }
        return {role: set(map(names.find, listed)) for role, listed in given.items()}

    def _has_role(self, at: int, *roles: str) -> bool:
        return any(at in self._find(len(self._table.names))[role] for role in roles)

    def _is_wanted(self, at: int) -> bool:
        if self._has_role(at, "label", "target", "features"):
            return True
        aside = is_unnamed(self._table.names[at]) or at in self._table.indexes
        if self._roles.features or self._has_role(at, "id", "ignore"):
            return False
        return not aside or self._has_role(at, "numbers", "categories")

    def _column(self, at: int) -> ColumnProfile:
        if at not in self._columns:
            name, declared = self._table.names[at], at in self._table.categories
            self._columns[at] = ColumnProfile(name, declared_category=declared)
            if names_an_id(name) or self._has_role(at, "label"):
                self._wordy.add(at)
        return self._columns[at]

    def _add_chunk(self, chunk: Chunk) -> None:
        text, stored = [], []
        for at, column in chunk.columns.items():
            self._column(at)
            if at not in self._wordy and column.type == pa.string():
                text.append(at)
            elif at not in self._wordy and _is_plain(column.type):
                stored.append(at)
            else:
                self._add_column(at, column)
        if stored:
            matrix = np.array([chunk.columns[at].to_numpy(False) for at in stored], np.float64)
            self._gather(stored, matrix, chunk)
        self._add_text(text, chunk)

    def _add_text(self, positions: list[int], chunk: Chunk) -> None:
        """As plain numbers, if they all are. Halving finds the columns that are not."""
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
        self._gather(positions, numbers.reshape(len(positions), -1), chunk)

    def _gather(self, positions: list[int], matrix: np.ndarray, chunk: Chunk) -> None:
        """`matrix` has a row for each of the columns at `positions`."""
        if (huge := (np.abs(matrix) >= EXACT).any(axis=1)).any():
            for at in np.compress(huge, positions).tolist():
                self._add_column(at, chunk.columns[at])
            positions, matrix = np.compress(~huge, positions).tolist(), matrix[~huge]
        self._gathered.setdefault(tuple(positions), []).append(matrix)
        self._gathered_values += matrix.size
        if self._gathered_values >= _GATHERED_VALUES:
            self._count_gathered()

    def _count_gathered(self) -> None:
        for positions, matrices in self._gathered.items():
            for at, values in zip(positions, np.hstack(matrices), strict=True):
                self._columns[at].rows += len(values)
                self._add_numbers(self._columns[at], values)
        self._gathered, self._gathered_values = {}, 0

    def _add_column(self, at: int, column: pa.Array) -> None:
        profile, table = self._column(at), self._table
        profile.rows += len(column)
        self._add_missing(profile, column.null_count)
        if not len(column := column.drop_null() if column.null_count else column):
            return
        typed = table.typed and at not in table.folder_keys
        profile.types.add(cells.value_type(column.type) if typed else "text")
        if vectors.is_vector_type(column.type):
            _add_vectors(profile, column)
        elif pa.types.is_floating(column.type):
            self._add_numbers(profile, column.to_numpy().astype(np.float64))
        elif pa.types.is_integer(column.type):
            self._add_numbers(profile, column.to_numpy())
        elif column.type in (pa.string(), pa.bool_()) or cells.is_numeric(column.type):
            words = ("",) if self._has_role(at, "label") else table.missing_words_of(at)
            self._add_spelled(profile, pc.utf8_trim_whitespace(column.cast(pa.string())), words)
        else:
            profile.other_type = "dates or times" if pa.types.is_temporal(column.type) else None
            profile.other_type = profile.other_type or f"{column.type} values"

    def _add_spelled(self, profile: ColumnProfile, text: pa.Array, missing: Sequence[str]) -> None:
        counted = pc.value_counts(text)
        values, counts = counted.field("values"), counted.field("counts").to_numpy()
        plain = spelling.plain(values)
        is_missing, is_number, is_vector = (
            mask.fill_null(False).to_numpy(zero_copy_only=False)
            for mask in (
                pc.is_in(pc.utf8_lower(values), pa.array(missing, pa.string())),
                pc.match_substring_regex(plain, spelling.ANY_NUMBER),
                vectors.spells_vector(values),
            )
        )
        self._add_missing(profile, int(counts[is_missing].sum()))
        if is_number.any():
            self._add_spelled_numbers(profile, plain.filter(is_number), counts[is_number])
        if is_vector.any():
            _add_vectors(profile, values.filter(is_vector), counts[is_vector])
        if (is_word := ~(is_missing | is_number | is_vector)).any():
            words, counts = values.filter(is_word), counts[is_word]
            stray = pc.min(words.filter(plain.filter(is_word).is_valid())).as_py()
            lowest = pc.bottom_k_unstable(words, KEPT_WORDS).to_numpy()
            profile.words += int(counts.sum())
            profile.add_words(
                list(zip(words.take(lowest).to_pylist(), counts[lowest].tolist(), strict=True)),
                stray and (stray, self._table.location),
            )

    def _add_spelled_numbers(
        self, profile: ColumnProfile, text: pa.Array, counts: np.ndarray
    ) -> None:
        """The decimal mark is not settled yet, so 1,234 counts as whole. It could be an id."""
        marks = "," if self._table.decimal.presume_point else ",."
        grouped = pc.match_substring_regex(text, _GROUPED % marks)
        text = pc.if_else(grouped, pc.replace_substring_regex(text, "[., ']", ""), text)
        text = pc.replace_substring_regex(text, r"^([+-]?\d+)[.,]0*$", r"\1")
        padded = pc.binary_length(text.filter(pc.match_substring_regex(text, r"^0\d+$")))
        profile.zero_padded = max(profile.zero_padded, pc.max(padded).as_py() or 0)
        is_integer = cells.spells_integer(text)
        if is_integer.any():
            integers = cells.exact_integers(text.filter(is_integer))
            self._add_numbers(profile, np.repeat(integers, counts[is_integer]))
        # Of the marks that are left in a number, the last is the decimal one.
        rest = pc.replace_substring_regex(text.filter(~is_integer), r"[.,](\d*(e.*)?)$", r"_\1")
        rest = pc.replace_substring(pc.replace_substring_regex(rest, "[., ']", ""), "_", ".")
        self._add_numbers(profile, np.repeat(rest.cast(pa.float64()), counts[~is_integer]))

    def _add_numbers(self, profile: ColumnProfile, values: np.ndarray) -> None:
        """`values` are float64, or integers of any size."""
        if is_float := values.dtype.kind == "f":
            finite = np.isfinite(values)
            self._add_missing(profile, len(values) - int(finite.sum()))
            values = values if finite.all() else values[finite]
        if not len(values):
            return
        profile.numbers += len(values)
        profile.whole += int((values == np.rint(values)).sum()) if is_float else len(values)
        kind = float if is_float else int
        profile.add_range(kind(values.min()), kind(values.max()))
        if profile.is_settled:
            return
        if not is_float and max(-int(values.min()), int(values.max())) > EXACT:
            values = values % EXACT  # which keeps them apart, as rounding would not
        lowest, counts = np.unique(values.astype(np.float64), return_counts=True)
        profile.add_lowest(lowest[:KEPT_NUMBERS], counts[:KEPT_NUMBERS])

    def _add_missing(self, profile: ColumnProfile, count: int) -> None:
        profile.missing += count
        profile.first_gap = profile.first_gap or (self._table.location if count else None)


def _is_plain(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind)


def _plain_numbers(text: pa.Array, missing: Sequence[str]) -> np.ndarray:
    """Raises unless each value is missing or a number that needs no closer look."""
    try:
        numbers = text.cast(pa.float64())
    except pa.ArrowInvalid:
        text = pc.ascii_trim_whitespace(text)
        gaps = pc.is_in(pc.ascii_lower(text), pa.array(missing, pa.string()))
        numbers = spelling.null_where(gaps, text).cast(pa.float64())
    if pc.any(pc.and_(pc.starts_with(text, "0"), pc.greater_equal(numbers, 1.0))).as_py():
        raise pa.ArrowInvalid("zero-padded")
    return numbers.to_numpy(zero_copy_only=False)


def _add_vectors(
    profile: ColumnProfile, column: pa.Array, counts: np.ndarray | None = None
) -> None:
    profile.vectors += len(column) if counts is None else int(counts.sum())
    # A cell that is not a whole vector gets its message, with its line, when the rows are read.
    with contextlib.suppress(BadCellError):
        lengths, ends = pc.value_counts(vectors.vector_lengths(column).drop_null()), None
        if len(lengths) == 1 and vectors.holds_long_integers(column.type):
            ends = _ends(vectors.as_vectors(column, lengths[0]["values"].as_py()))
        profile.add_vectors([(n["values"], n["counts"]) for n in lengths.to_pylist()], ends)


def _ends(rows: np.ndarray) -> tuple[list[int], list[int]] | None:
    if not may_need_offsets(rows.dtype):
        return None
    return rows.min(axis=0).tolist(), rows.max(axis=0).tolist()
