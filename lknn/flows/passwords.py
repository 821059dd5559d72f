"""Every Prefect server that runs for lknn gets a password, and so do the flows that use it."""

import contextlib
import os
from collections.abc import Iterator

from prefect.exceptions import PrefectHTTPStatusError
from prefect.settings import get_current_settings
from pydantic import SecretStr

from lknn import credentials
from lknn.errors import InputError

# A temporary server serves only this process and its children, so nobody needs to look this up.
_THROWAWAY = SecretStr(credentials.new_password())


def use_a_password() -> None:
    """Fill in the passwords that this process's Prefect settings leave out.

    With no server configured, Prefect starts a temporary one for the first flow that runs, be it
    lknn's or the user's own. All later flows share it, so this cannot wait for a flow of lknn's.
    """
    settings = get_current_settings()
    client, server = settings.api, settings.server.api
    if client.key:  # Prefect would send a password in place of the key of Prefect Cloud.
        return
    if not client.url:
        client.auth_string = server.auth_string = (
            server.auth_string or client.auth_string or _THROWAWAY
        )
    elif credentials.is_loopback(client.url) and os.path.exists(credentials.password_file()):
        client.auth_string = client.auth_string or SecretStr(credentials.stored_password())


def server_password() -> tuple[str, str]:
    """Choose the password of a server that people will log in to, and say where they find it."""
    configured = get_current_settings().server.api.auth_string
    if configured and configured != _THROWAWAY:
        return configured.get_secret_value(), "as Prefect's settings give it"
    return credentials.stored_password(), f"in {credentials.password_file()}"


@contextlib.contextmanager
def explaining_a_refused_password() -> Iterator[None]:
    """Turn a Prefect server's 401 reply into an `InputError` that names the settings to fix."""
    try:
        yield
    except PrefectHTTPStatusError as error:
        if error.response.status_code != 401:
            raise
        raise InputError(
            f"The Prefect server at {get_current_settings().api.url} refused the password. Set "
            "PREFECT_API_AUTH_STRING to its user:password, or PREFECT_API_KEY for Prefect Cloud."
        ) from None
