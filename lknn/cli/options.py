"""A command's options are made from their declarations in `lknn.config`."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from lknn.options import declared, flag

PANELS = ["Columns", "Method", "Search", "Filters", "Results", "Index", "Reading files", "Running"]


def with_options(kind: Any) -> Callable[[Any], Any]:
    """Make Typer see a parameter for each field of the dataclass `kind`, in place of `**given`."""

    def decorate(command: Any) -> Any:
        own = list(inspect.signature(command).parameters.values())[:-1]
        known = declared(kind)
        names = sorted(known, key=lambda name: PANELS.index(known[name].panel))
        command.__signature__ = inspect.Signature([*own, *(_parameter(kind, n) for n in names)])
        return command

    return decorate


def describe(kind: Any, name: str) -> tuple[str, str, str, str]:
    """Return an option's flags, its metavar, its help and its default, as users read them."""
    own, default = declared(kind)[name], getattr(kind, name)
    choices = [c for t in _types(kind, name) if get_origin(t) is Literal for c in get_args(t)]
    text = own.help
    text += f" Not with {flag(own.excludes)}." if own.excludes else ""
    text += f" One of {', '.join(choices)}." if own.metavar and len(choices) > 1 else ""
    text += " Repeat it for several." if own.is_location else ""
    plain = ",".join(default) if isinstance(default, tuple) else default
    shown = own.if_absent or ("" if plain is None or plain is False else str(plain))
    # A flag gets a --no- form if leaving it out means something other than off.
    is_switch = _types(kind, name) == [bool] and own.if_absent
    flags = f"{flag(name)}/{flag(f'no_{name}')}" if is_switch else flag(name)
    return flags, own.metavar or "|".join(choices), text, shown


def _types(kind: Any, name: str) -> list[Any]:
    """List the types that a field's annotation allows, apart from None."""
    hint = kind.__dataclass_fields__[name].type
    members = [hint] if get_origin(hint) in (None, Literal, tuple) else get_args(hint)
    return [member for member in members if member is not type(None)]


def _parameter(kind: Any, name: str) -> inspect.Parameter:
    """Make the Typer parameter for one option.

    Its default is None, so that a config file's value stands. Values are checked later, by the same
    code as for Python callers.
    """
    (flags, metavar, text, default), (first, *others) = describe(kind, name), _types(kind, name)
    parsed = first if first in (bool, int, float) and not others else str
    option = typer.Option(
        flags,
        metavar=metavar or None,
        help=f"{text} Default: {default}." if default else text,
        rich_help_panel=declared(kind)[name].panel,
        show_default=False,
    )
    hint = Annotated[(list[str] if get_origin(first) is tuple else parsed) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
