"""This module tightens Typer's parsing, and writes a parsed command out again."""

import shlex
from collections import Counter
from collections.abc import Mapping
from typing import Any

from typer.core import TyperCommand, TyperOption

from lknn.options import flag, join_list


class StrictCommand(TyperCommand):
    """This command refuses a single-valued option given twice, where Typer keeps the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = Counter(self.make_parser(ctx).parse_args(list(args))[2])
        for option, count in given.items():
            if count > 1 and not option.multiple:
                names = "/".join([*option.opts, *option.secondary_opts])
                ctx.fail(f"{names} is given twice, and takes one value. Give it once.")
        return super().parse_args(ctx, args)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        """Fill the names of the metrics into the help just before it is shown."""
        from lknn.metrics import METRICS  # It imports Numba, which only this help should wait for.

        for option in (option for option in self.params if isinstance(option, TyperOption)):
            option.help = option.help and option.help.replace("{metrics}", ", ".join(METRICS))
        super().format_help(ctx, formatter)


def command_line(command: str, given: Mapping[str, Any]) -> str:
    """Write the `build` or `tune` command with these files and options, quoted for a shell."""
    words = ["lknn", command, *(f"./{n}" if n.startswith("-") else n for n in given["files"])]
    for name, value in given.items():
        if name == "files" or value is None or (value is False and name != "header"):
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
            continue
        values = [join_list(value)] if isinstance(value, tuple) else value
        for text in map(str, values if isinstance(values, list) else [values]):
            words += [f"{flag(name)}={text}"] if text.startswith("-") else [flag(name), text]
    return shlex.join(words)
