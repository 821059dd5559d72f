"""This module tells a file's format from its name or from `--input-format`."""

import posixpath
from typing import get_args

from lknn import paths
from lknn.config import InputFormat
from lknn.errors import InputError

FORMATS = {
    ".csv": "delimited",
    ".tsv": "delimited",
    ".tab": "delimited",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".arff": "arff",
    ".libsvm": "libsvm",
    ".svmlight": "libsvm",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".arrows": "arrow",
    ".feather": "arrow",
    ".ipc": "arrow",
    ".npy": "npy",
    ".npz": "npz",
    ".zarr": "zarr",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".fvecs": "vecs",
    ".bvecs": "vecs",
    ".ivecs": "vecs",
}
# Notes and settings have some of these suffixes too, and the others mark a set's training and test
# halves, which lie in one folder. So such a file is read only when it is asked for by name.
FORMATS_BY_REQUEST = {
    **dict.fromkeys((".txt", ".dat", ".data", ".asc", ".psv", ".all"), "delimited"),
    **dict.fromkeys((".train", ".training", ".tra", ".trn"), "delimited"),
    **dict.fromkeys((".test", ".testing", ".tes", ".tst", ".val", ".valid"), "delimited"),
    ".json": "jsonl",
    ".svm": "libsvm",  # Trained models have this suffix too.
}
# These files lie beside data without being data, so discovery skips them silently.
COMPANIONS = {
    *(".md", ".rst", ".pdf", ".html", ".doc", ".docx", ".names", ".info", ".log"),
    *(".png", ".jpg", ".svg", ".py", ".r", ".sh", ".ipynb", ".toml", ".yaml", ".yml", ".ini"),
    *(".crc", ".md5", ".sha256", ".tmp", ".part", ".lock"),
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
TEXT_FORMATS = ("delimited", "jsonl", "arff", "libsvm")
TABLE_FORMATS = (*TEXT_FORMATS, "xlsx", "parquet", "arrow")
ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
# Each kind of table keeps a log folder that records which of its files are live.
TABLE_LOGS = {
    "_delta_log": "a Delta Lake",
    ".hoodie": "a Hudi",
    "metadata": "an Iceberg",
    "snapshot": "a Paimon",
}
SUPPORTED = (
    "CSV, TSV, JSON Lines, ARFF, LIBSVM, xlsx, Parquet, Arrow, npy, npz, Zarr, HDF5 and fvecs"
)


def split_name(location: str) -> tuple[str, str, str | None]:
    """Return the stem, the lower-case suffix and the compression.

    For example, a.CSV.gz gives a, .csv and gzip.
    """
    stem, suffix = posixpath.splitext(location)
    compression = COMPRESSIONS.get(suffix.lower())
    if compression:
        stem, suffix = posixpath.splitext(stem)
    return stem, suffix.lower(), compression


def suffix_of(location: str, input_format: str | None) -> str:
    """Return the file's suffix if it is in `FORMATS`, or else that of any `input_format`."""
    suffix = split_name(location)[1]
    return f".{input_format}" if input_format and suffix not in FORMATS else suffix


def format_of(location: str, input_format: str | None = None) -> str:
    """Return the name of the input's format, which is one of the values of `FORMATS`.

    An unknown suffix, a compressed binary file and the log of a table such as Delta Lake's are
    refused.
    """
    folder, name = posixpath.split(location)
    if split_name(location)[1] not in FORMATS and paths.filesystem(location).isdir(location):
        if any(paths.exists(f"{location}/{marker}") for marker in ZARR_MARKERS):
            return "zarr"
        if name in TABLE_LOGS:
            raise InputError(
                f"{folder} is {TABLE_LOGS[name]} table, whose files can hold rows that were "
                "deleted or replaced. Export it as plain Parquet; or, if it was only ever "
                "appended to, name its files."
            )
    suffix = suffix_of(location, input_format)
    found = FORMATS.get(suffix) or FORMATS_BY_REQUEST.get(suffix)
    if found is None:
        raise InputError(
            f"{location}: the name does not end in a suffix that lknn knows. Say which format it "
            f"has with --input-format: {', '.join(get_args(InputFormat))}."
        )
    if split_name(location)[2] and found not in TEXT_FORMATS:
        raise InputError(f"{location}: only text files may be compressed. Unpack it first.")
    return found
