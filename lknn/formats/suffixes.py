"""Which format a file has, told from its name."""

import posixpath

from lknn import paths
from lknn.errors import InputError

FORMATS = {
    ".csv": "delimited",
    ".tsv": "delimited",
    ".tab": "delimited",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".npy": "npy",
    ".npz": "npz",
    ".zarr": "zarr",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".fvecs": "vecs",
    ".bvecs": "vecs",
    ".ivecs": "vecs",
}
# Notes and settings have these suffixes too, so such a file is read only when asked for by name.
FORMATS_BY_REQUEST = {
    ".txt": "delimited",
    ".dat": "delimited",
    ".data": "delimited",
    ".json": "jsonl",
}
COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
TEXT_FORMATS = ("delimited", "jsonl")
TABLE_FORMATS = (*TEXT_FORMATS, "xlsx", "parquet")
ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
TABLE_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
SUPPORTED = "CSV, TSV, JSON Lines, xlsx, Parquet, npy, npz, Zarr, HDF5, fvecs and bvecs"


def split_name(location: str) -> tuple[str, str, str | None]:
    """The stem, the lower-case suffix and the compression: a.CSV.gz is a, .csv and gzip."""
    stem, suffix = posixpath.splitext(location)
    compression = COMPRESSIONS.get(suffix.lower())
    if compression:
        stem, suffix = posixpath.splitext(stem)
    return stem, suffix.lower(), compression


def is_zarr(location: str) -> bool:
    return any(paths.exists(f"{location}/{marker}") for marker in ZARR_MARKERS)


def format_of(location: str) -> str:
    folder, name = posixpath.split(location)
    if name in TABLE_LOGS:
        raise InputError(
            f"{folder} is a {TABLE_LOGS[name]} table, whose files can hold rows that were deleted "
            "or replaced. Export it as plain Parquet; or, if it was only ever appended to, name "
            "its files."
        )
    _, suffix, compression = split_name(location)
    found = FORMATS.get(suffix) or FORMATS_BY_REQUEST.get(suffix)
    if found is None and is_zarr(location):
        return "zarr"
    if found is None:
        raise InputError(
            f"{location}: the name does not end in a suffix that lknn knows. It reads "
            f"{SUPPORTED} files: rename the file, or save it as one of those."
        )
    if compression and found not in TEXT_FORMATS:
        raise InputError(
            f"{location}: only CSV, TSV and JSON Lines files may be compressed. Unpack it first."
        )
    return found
