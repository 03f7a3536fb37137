"""Puts a test's runs in its report, as plain values that pytest-xdist can carry."""

from __future__ import annotations

from typing import Any

import pytest

from distlab.history.result import Result
from distlab.pytest_plugin.folders import is_remote
from distlab.pytest_plugin.remote import pack_folder
from distlab.report.verdict import verdict_text


def attach_runs(item: pytest.Item, report: pytest.TestReport, records: list[dict[str, Any]]) -> None:
    vars(report)["distlab_runs"] = records
    for record in records:
        if report.failed and record["source"] == "fixture":
            report.sections.append(("lab.run", verdict_text(Result.model_validate(record["result"]))))
        if is_remote(item.config) and record["result"]["folder"]:
            record["archive"] = pack_folder(record["result"]["folder"])


def plain_traceback(text: str, summary: str) -> Any:
    """Text that pytest shows as it is, with one line for its short summary."""
    try:
        raise pytest.fail.Exception(text)
    except pytest.fail.Exception as error:
        shown = pytest.ExceptionInfo.from_exception(error).getrepr(style="value", chain=False)
    assert shown.reprcrash is not None
    shown.reprcrash.message = summary
    return shown
