"""Chooses how a run is shown while it goes on."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from distlab.history.progress import Progress
from distlab.report.terminal.plain import PlainProgress

if TYPE_CHECKING:
    from rich.console import Console

__all__ = ["Progress", "make_progress", "open_console"]


def open_console() -> Console | None:
    """None where only plain text is wanted, which spares a run in CI from importing rich."""
    if not (sys.stdout.isatty() or os.environ.get("FORCE_COLOR") or os.environ.get("TTY_COMPATIBLE") == "1"):
        return None
    from rich.console import Console

    return Console()


def make_progress(console: Console | None, *, verbose: bool = False, prefix: str = "") -> Progress:
    """A live table on a terminal, and otherwise plain lines.

    A `prefix` marks the lines of a run that shares its console with others. Only one table can own a
    terminal, so such a run always gets plain lines.
    """
    if prefix or not console or not console.is_terminal or console.is_dumb_terminal or not console.is_interactive:
        return PlainProgress(console, verbose=verbose, prefix=prefix)
    from distlab.report.terminal.live import LiveProgress

    return LiveProgress(console, verbose=verbose)
