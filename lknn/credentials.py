"""These secrets keep a machine's other users out of the servers that lknn starts on it.

Whoever can use a Prefect server or a Dask scheduler can run code as the user who started it, and
loopback is open to every user. `infra/local.sh` gets its secrets from here too.
"""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from lknn.errors import InputError


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")


def new_password() -> str:
    """Make a password in the form that Prefect wants: a user's name, a colon and a secret."""
    return f"lknn:{secrets.token_urlsafe(24)}"


def password_file() -> Path:
    return _folder() / "prefect-password"


def stored_password() -> str:
    """Read the password of this user's local Prefect servers, which is made on first use."""
    password = _private_file(password_file(), new_password).read_text().strip()
    if not password:
        raise InputError(f"{password_file()} is empty. Delete it, and lknn makes a new password.")
    return password


def scheduler_key_file(port: int) -> Path:
    """Return the path of the TLS key and certificate for a scheduler of `infra/local.sh`.

    The file exists only while that scheduler runs.
    """
    return _folder() / f"scheduler-{port}.pem"


def stored_scheduler_key(port: int) -> Path:
    """Create the key file for the scheduler on `port` if it is missing, and return its path."""

    def new_key() -> str:
        from distributed import Security

        made = Security.temporary()
        return f"{made.tls_client_key}{made.tls_client_cert}"

    return _private_file(scheduler_key_file(port), new_key)


def _folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")) / "lknn"


def _private_file(path: Path, make: Callable[[], str]) -> Path:
    """Create a file that only its owner can read, unless another process already has."""
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
            print(make(), file=draft, flush=True)
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    if path.stat().st_mode & 0o077:
        raise InputError(f"Other users can read {path}. Delete it, and lknn makes a new one.")
    return path
