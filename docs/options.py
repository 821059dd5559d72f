"""Write the table of options in reference.md from their declarations: `make docs`."""

import re
from pathlib import Path

from lknn.cli.options import PANELS, describe
from lknn.config import JOB_OPTIONS
from lknn.metrics import METRICS
from lknn.options import declared

REFERENCE = Path(__file__).with_name("reference.md")


def table() -> str:
    commands: dict[tuple[int, str, str, str, str], list[str]] = {}
    for command, kind in JOB_OPTIONS.items():
        for name, option in declared(kind).items():
            key = PANELS.index(option.panel), *describe(kind, name)
            commands.setdefault(key, []).append(command)
    lines = ["| Option | Commands | Default | Meaning |", "|---|---|---|---|"]
    flags_in_order = [key[1] for key in commands]
    for key in sorted(commands, key=lambda key: (key[0], flags_in_order.index(key[1]))):
        _, flags, metavar, text, default = key
        usage = f"{flags} {metavar}".strip().replace("|", r"\|")
        meaning = text.replace("{metrics}", ", ".join(METRICS))
        lines.append(f"| `{usage}` | {', '.join(commands[key])} | {default} | {meaning} |")
    return "\n".join(lines) + "\n"


def updated() -> str:
    """Give the reference's text with a fresh table."""
    return re.sub(r"\| Option \|.*\n(\|.*\n)*", lambda _: table(), REFERENCE.read_text())


if __name__ == "__main__":
    REFERENCE.write_text(updated())
