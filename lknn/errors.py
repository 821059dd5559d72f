"""The errors that lknn raises on purpose. Each message names the cause and the remedy."""


class LknnError(Exception):
    """A failure that lknn can explain. The command line exits with status 1."""


class InputError(LknnError, ValueError):
    """The user's files or options are at fault. The command line exits with status 2."""


class BelowFloorError(InputError):
    """A new index scored under its floor, and was not made current."""


class DamagedStoreError(InputError):
    """Something that lknn stored is missing or fails its checksum."""
