"""`distlab explain`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

from distlab.cli import completion


def explain_command(
    kind: Annotated[
        str | None,
        typer.Argument(
            metavar="[KIND]",
            help="A kind of finding, such as write-conflict, or the name of a check. Without one, all are listed.",
            autocompletion=completion.kinds_and_checks,
            show_default=False,
        ),
    ] = None,
) -> None:
    """Say what a kind of finding means, how to fix it and how to accept it."""
    from rich.console import Console

    from distlab.report.explaining.answers import answer

    console = Console(soft_wrap=True, highlight=False)
    for line in answer(kind, console.width if sys.stdout.isatty() else None):
        # Another package's text may hold characters that this stream cannot encode.
        line.plain = line.plain.encode(console.encoding, "backslashreplace").decode(console.encoding)
        console.print(line)
