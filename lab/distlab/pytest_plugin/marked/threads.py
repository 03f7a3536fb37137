"""An exception that ends a thread of a rank fails the test."""

from __future__ import annotations

import threading
import unittest

import pytest

from distlab.pytest_plugin.marked.messages import PackedCall

_NO_FAILURES = (SystemExit, pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)


class Threads:
    def __init__(self, call: PackedCall) -> None:
        self._errors: list[BaseException] = []
        self._has_returned = False
        actions = [each[0] for each in call.warning_filters if each[2].endswith("UnhandledThreadExceptionWarning")]
        if actions[-1:] == ["ignore"]:
            # The lab's probe must not hear of it either.
            threading.excepthook = threading.__excepthook__
        else:
            self._previous, threading.excepthook = threading.excepthook, self._on_failure

    def _on_failure(self, failure: threading.ExceptHookArgs) -> None:
        # A daemon that outlives the test may well fail as the ranks leave.
        is_leftover = self._has_returned and (failure.thread is None or failure.thread.daemon)
        if failure.exc_value and not isinstance(failure.exc_value, _NO_FAILURES) and not is_leftover:
            self._errors.append(failure.exc_value)
        self._previous(failure)

    def raise_first(self) -> None:
        if self._errors:
            raise self._errors[0]

    def disown_daemons(self) -> None:
        self._has_returned = True

    def join(self) -> None:
        """Waits as Python would at its exit, which also ends the idle workers of thread pools."""
        threading._shutdown()  # type: ignore[attr-defined]
        self.raise_first()
