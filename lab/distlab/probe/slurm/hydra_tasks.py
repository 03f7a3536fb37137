"""Reports the exception of a Hydra task, which returns it to the submitter as a value and then exits with 0."""

from __future__ import annotations

import sys

from distlab.probe import exceptions
from distlab.probe.patching import guarded, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def install() -> None:
    when_imported("hydra.core.utils", _watch_returns)


def _watch_returns(module: Any) -> None:
    original, report = module.JobReturn.return_value, guarded(_report)

    def keep(job_return: object, value: object) -> None:
        report(value)
        original.fset(job_return, value)

    module.JobReturn.return_value = original.setter(keep)


def _report(value: object) -> None:
    if isinstance(value, Exception) and "submitit.core.submission" in sys.modules:
        exceptions.report(value, fatal=False)
