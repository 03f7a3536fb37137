"""`--debug`: what the lab itself does, for bug reports. It holds no value of the caller's variables."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator

from distlab.history.folder import RunFolder
from distlab.report.text import for_log

_log = logging.getLogger("distlab")


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return for_log(
            f"debug {record.relativeCreated / 1000:8.3f} {record.name.removeprefix('distlab.')}: {record.getMessage()}"
        )


class _LogFile(logging.FileHandler):
    """The run itself says so if its folder's disk is full."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exc_info()[1], OSError):
            super().handleError(record)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Format())
    _log.addHandler(handler)
    _log.setLevel(logging.DEBUG)


def is_debugging() -> bool:
    """A program that debugs all of its libraries through the root logger has not asked for more than the lines."""
    return _log.level == logging.DEBUG


@contextlib.contextmanager
def debug_log_in(folder: RunFolder) -> Iterator[None]:
    if not is_debugging():
        yield
        return
    import platform
    from importlib.metadata import version

    with contextlib.closing(_LogFile(folder.debug_log, encoding="utf-8")) as handler:
        handler.setFormatter(_Format())
        _log.addHandler(handler)
        _log.debug("distlab %s, Python %s, %s", version("distlab"), sys.version.split()[0], platform.platform())
        try:
            yield
        finally:
            _log.removeHandler(handler)
