"""The page's data on the other runs behind a verdict."""

from __future__ import annotations

from typing import Any

from distlab.history.folder import RunFolder
from distlab.history.result import Result
from distlab.report.scorecard import describe_cluster
from distlab.report.text import link_to

_MOST_ROWS = 200


def link_to_run(folder: RunFolder, name: str | None) -> str | None:
    """The report of a variant, or of a trial's variant if the name is TRIAL/VARIANT."""
    inner = folder
    for part in name.split("/") if name else ():
        inner = RunFolder(inner.variants / part)
    has_page = inner is not folder and inner.report_file.is_file()
    return link_to(inner.report_file.relative_to(folder.path).as_posix()) if has_page else None


def clusters(folder: RunFolder, result: Result) -> list[dict[str, Any]]:
    tried = result.audit.clusters if result.audit else []
    return [
        {"cluster": describe_cluster(each), "verdict": each.verdict, "link": link_to_run(folder, each.run)}
        for each in tried
    ]


def compared(folder: RunFolder, result: Result) -> list[dict[str, Any]]:
    return [
        {
            "check": check.name,
            "title": table.title,
            "columns": [
                {"title": title, "link": link_to_run(folder, run)}
                for title, run in zip(table.columns, [*table.runs, *[""] * len(table.columns)], strict=False)
            ],
            "rows": [vars(row) for row in table.rows[:_MOST_ROWS]],
        }
        for check in result.checks
        for table in check.side_by_side
    ]
