"""One table in each of the forms that users hand to lknn."""

import dask.dataframe
import duckdb
import polars
import pyarrow as pa

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "tsv": lambda frame, path: frame.to_csv(path, index=False, sep="\t"),
    "jsonl": lambda frame, path: frame.to_json(
        path, orient="records", lines=True, double_precision=15
    ),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False, engine="xlsxwriter"),
    "parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "feather": lambda frame, path: frame.reset_index(drop=True).to_feather(path),
}
OBJECTS = {
    "pandas": lambda frame: frame,
    "dask": lambda frame: dask.dataframe.from_pandas(frame, npartitions=3, sort=False),
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "polars": lambda frame: polars.from_pandas(frame),
    "duckdb": lambda frame: duckdb.connect().from_arrow(OBJECTS["arrow"](frame)),
}


def in_form(form, frame, stem):
    """An object, or a file whose name is `stem` with the form's suffix."""
    if form in OBJECTS:
        return OBJECTS[form](frame)
    WRITERS[form](frame, path := stem.with_suffix(f".{form}"))
    return path
