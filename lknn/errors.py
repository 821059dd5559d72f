"""These are the errors that lknn raises on purpose. Each names the cause and the remedy."""


class LknnError(Exception):
    """This is a failure that lknn can explain. The command line exits with status 1."""


class LockLostError(LknnError):
    """Another job has taken over the folder on S3 that this one was writing to."""


class GpuFullError(LknnError):
    """The GPU has no room for even the smallest piece of a search."""


class InputError(LknnError, ValueError):
    """The user's files or options are at fault. The command line exits with status 2."""


class ColumnsError(InputError):
    """A table's columns cannot be used without further options.

    `fixes` gives the option values that would mend every problem. The caller that knows how the job
    was started sets `corrected` to the whole corrected command or call.
    """

    def __init__(self, message: str, fixes: dict[str, object] | None = None) -> None:
        super().__init__(message)
        self.fixes = fixes or {}
        self.corrected = ", ".join(f"{name}={value!r}" for name, value in self.fixes.items())

    def __str__(self) -> str:
        return f"{self.args[0]}\nIf the likeliest remedies suit you, use:\n  {self.corrected}"


class BelowFloorError(InputError):
    """A new index scored under its floor, and was not made current."""


class DamagedStoreError(InputError):
    """Something that lknn stored is missing or fails its checksum."""
