"""report.html: one file that works offline."""

from __future__ import annotations

from html import escape

from distlab.history.folder import RunFolder
from distlab.history.history import History
from distlab.history.result import Result
from distlab.report.verdict import verdict_text
from distlab.scenario.model import Scenario


def write_report(folder: RunFolder, scenario: Scenario, history: History, result: Result) -> None:
    write_matrix_report(folder, result)


def write_matrix_report(folder: RunFolder, result: Result) -> None:
    page = f'<!doctype html><meta charset="utf-8"><pre>{escape(verdict_text(result))}</pre>'
    folder.report_file.write_text(page, encoding="utf-8")
