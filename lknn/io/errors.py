"""These are the errors and messages for a user's file that cannot be read."""

import errno
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from lknn import limits, paths
from lknn.errors import InputError, LknnError

SHOWN_CHARACTERS = 40
# 121 is Linux's EREMOTEIO, which s3fs gives for a server's own error.
_NOT_THE_FILES_FAULT = {errno.EIO, errno.EBUSY, errno.ESTALE, errno.EMFILE, errno.ENOMEM, 121}


class BadCellError(Exception):
    """A value does not fit its column.

    `row` counts from the start of the array that was being converted. The caller knows the file,
    and turns this into an error that says where the value lies.
    """

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row

    def __reduce__(self) -> tuple[Any, ...]:
        # A Dask worker pickles this too, as the context of the error that it becomes.
        return BadCellError, (self.row, *self.args)


class NoRowsError(InputError):
    """A file has no data rows."""


class EmptyPartError(NoRowsError):
    """A valid Parquet or Arrow file has no rows, as Spark and Dask write for an empty partition."""


def shown(value: object) -> str:
    """Quote a user's value for a message, shortened and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "...")


@contextmanager
def reading(location: str) -> Iterator[None]:
    """Turn whatever a parsing library raises into an `InputError` that names the file.

    The libraries' errors share no base class, so all are caught. Faults of the network or the
    machine pass through unchanged.
    """
    try:
        yield
    except (LknnError, MemoryError, ConnectionError, TimeoutError):
        raise
    except FileNotFoundError as error:
        raise InputError(f"{location}: no such file. Check the path.") from error
    except PermissionError as error:
        why = f" S3 says: {error}" if paths.is_remote(location) else ""
        raise InputError(f"{location}: permission to read it was denied.{why}") from error
    except Exception as error:
        from_s3 = type(error).__module__.startswith(("botocore", "aiobotocore", "aiohttp"))
        if from_s3 or getattr(error, "errno", None) in _NOT_THE_FILES_FAULT:
            raise
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise InputError(
            f"{location} cannot be read: {cause}\n"
            "It may be cut short, damaged, or not in the format that its suffix says. "
            "Save or copy it again."
        ) from error


def import_extra(module: str, extra: str, location: str) -> ModuleType:
    """Import an optional package, or say which of lknn's extras the file at `location` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{location}: this format needs lknn's `{extra}` extra (the {module} package)."
        ) from error


def no_rows(location: str, kind: type[InputError] = NoRowsError) -> InputError:
    return kind(f"{location} is empty: it has no data rows. Save it again or leave it out.")


def check_width(location: str, width: int, is_sparse: bool = False) -> None:
    """Refuse a file that has no feature columns or too many."""
    if width == 0:
        raise InputError(
            f"{location} has no feature columns. Check --features, --ignore and --delimiter."
        )
    if width > (most := limits.MAX_SPARSE_COLUMNS if is_sparse else limits.MAX_COLUMNS):
        raise InputError(
            f"{location} has {width:,} columns, and lknn takes at most {most:,}. "
            "Use fewer features."
        )


def wrong_width(location: str, found: int, wanted: int) -> InputError:
    return InputError(
        f"{location} has {found} features in a row, but the training rows have {wanted}. "
        "Every file must hold the same features."
    )
