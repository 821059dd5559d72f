"""A job's scratch space holds some tables as Arrow files, which keep any type of column."""

import pyarrow as pa

from lknn import paths
from lknn.errors import DamagedStoreError


def write_table(location: str, table: pa.Table) -> None:
    with (
        paths.filesystem(location).open(location, "wb") as stream,
        pa.ipc.new_stream(stream, table.schema) as writer,
    ):
        writer.write_table(table)


def read_table(location: str) -> pa.Table:
    try:
        with paths.filesystem(location).open(location) as stream:
            return pa.ipc.open_stream(stream).read_all()
    except (FileNotFoundError, pa.ArrowInvalid):  # Scratch data need not outlast a power cut.
        raise DamagedStoreError(
            f"{location}, which an interrupted job left, is damaged. Run the job again."
        ) from None
