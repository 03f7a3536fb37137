"""Puts a test's runs in its report, as plain values that pytest-xdist can carry."""

from __future__ import annotations

from typing import Any

import pytest

from distlab.history.result import Result
from distlab.report.verdict import verdict_text


def attach_runs(item: pytest.Item, report: pytest.TestReport, records: list[dict[str, Any]]) -> None:
    vars(report)["distlab_runs"] = records
    for record in records if report.failed else ():
        if not record["is_the_test"]:
            report.sections.append(("lab.run", verdict_text(Result.model_validate(record["result"]))))
