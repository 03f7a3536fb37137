"""The list of commands, and what they all do with errors and signals."""

from __future__ import annotations

import errno
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer

from distlab.base.errors import LabError, ScenarioError
from distlab.cli import interrupts
from distlab.cli.streams import Streams

# Each is a function in the module of this package that has its name, but for `watch`, which holds two of the others.
COMMANDS = (
    "run",
    "audit",
    "check",
    "explain",
    "hunt",
    "replay",
    "shell",
    "compose",
    "matrix",
    "init",
    "list",
    "schema",
    "doctor",
    "clean",
    "watch",
)

# Those that take a COMMAND of the user's after `--`.
_TAKING_A_COMMAND = ("run", "audit", "watch", "hunt", "shell", "compose", "matrix", "init")
_WATCHABLE = ("run", "audit")

_WATCH_HELP = "Run or audit again whenever the project changes, and show what is new and what is fixed."
_DEBUG_HELP = "Log what the lab does, to stderr and to debug.log in the run folder."


def build_app(only: str | None = None) -> typer.Typer:
    """With `only`, the other commands' modules are not even imported, which keeps start-up short."""
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
    )

    @app.callback()
    def distlab(
        version: bool = typer.Option(
            False, "--version", callback=_print_version, is_eager=True, help="Show the version and exit."
        ),
    ) -> None:
        """Run a distributed training job on a simulated cluster, and learn what would go wrong on a real one."""

    for name in [only] if only in COMMANDS else COMMANDS:
        if name == "watch":
            watch = typer.Typer(help=_WATCH_HELP, rich_markup_mode=None)
            app.add_typer(watch, name=name)
            for each in _WATCHABLE:
                _add_command(watch, each)
        else:
            _add_command(app, name)
    return app


def _add_command(app: typer.Typer, name: str) -> None:
    command = getattr(importlib.import_module(f"distlab.cli.{name}"), f"{name}_command")
    app.command(name, short_help=command.__doc__.splitlines()[0])(_with_debug_option(command))


def _with_debug_option(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def with_debug(debug: bool = False, **given: Any) -> None:
        interrupts.raise_from_now()
        if debug:
            from distlab.lab.debug_log import log_to_stderr

            log_to_stderr()
        command(**given)

    annotation = Annotated[bool, typer.Option("--debug", help=_DEBUG_HELP)]
    option = inspect.Parameter("debug", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=annotation)
    parameters = [*inspect.signature(command, eval_str=True).parameters.values(), option]
    with_debug.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_debug.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_debug


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"distlab {version('distlab')}")
        raise typer.Exit


def main() -> None:
    streams = Streams()
    try:
        try:
            status = _run_command()
            lost = streams.finish()
        finally:
            interrupts.ignore()
    except KeyboardInterrupt:
        sys.exit(interrupts.STATUS)
    if lost:
        _complain(f"the output could not be written: {lost.strerror}")
    sys.exit(status or (3 if lost else 0))


def _run_command() -> int | str | None:
    arguments, command = sys.argv[1:], []
    if "--" in arguments and arguments[0] in _TAKING_A_COMMAND:
        split = arguments.index("--")
        arguments, command = arguments[:split], arguments[split + 1 :]
    if arguments[:1] == ["watch"] and not set(arguments[1:2]) & {*_WATCHABLE, "-h", "--help"}:
        arguments.insert(1, "run")
    try:
        app = build_app(arguments[0] if arguments else None)
        # The user's COMMAND travels as the context's `obj`, so that no word of it is read as an option.
        app(arguments, prog_name="distlab", obj=command)
    except SystemExit as request:
        return request.code
    except (ScenarioError, LabError) as error:
        _complain(str(error))
        return 2 if isinstance(error, ScenarioError) else 3
    except BaseException as error:
        # A library may have turned Ctrl-C into an error of its own.
        if interrupts.has_come or isinstance(error, KeyboardInterrupt):
            return interrupts.STATUS
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            _complain(f"{error.filename or 'a file'} could not be written: {error.strerror}")
        else:
            sys.excepthook(*sys.exc_info())
        # Status 1 would say that the job failed.
        return 3
    return 0


def _complain(text: str) -> None:
    from distlab.report.text import for_log

    print("\n".join(for_log(line, "utf-8") for line in f"distlab: {text}".splitlines()), file=sys.stderr)
