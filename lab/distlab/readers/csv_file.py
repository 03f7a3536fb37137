"""The `csv` source: a table with a header, as a logger or a spreadsheet saves it."""

from __future__ import annotations

import csv
import io
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from distlab.readers.base import File, Query, Sample, Unreadable, missing_key, sample
from distlab.readers.blanks import Row, blanks_among
from distlab.readers.records import is_wanted
from distlab.readers.text import decimal_mark, plain_number, read_text

_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 50
_LIGHTNINGS_LOG = re.compile(r"(^|/)version_\d+/metrics\.csv$")


class _Row(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def outline(self, column: int, step: float | None) -> Row:
        filled = frozenset(index for index, cell in enumerate(self.cells) if cell)
        return Row(f"line {self.line}", column in filled, filled, step)


def read(files: list[File], query: Query) -> Iterator[Sample]:
    csv.field_size_limit(2**31 - 1)
    lacking = []
    for file in files:
        try:
            yield from _read_table(file, query)
        except Unreadable as problem:
            if problem.status != "missing":
                raise
            lacking.append(problem)
    if len(lacking) == len(files):
        raise lacking[0]


def _read_table(file: File, query: Query) -> Iterator[Sample]:
    old, new = read_text(file)
    key, old_lines = query.key or "", old.count("\n")
    # A run that appends may write a header of its own, or rely on the one above.
    heading = _find_header(new, key)
    text, first_line = (new, old_lines + 1) if heading else (old + new, 1)
    heading = heading or _find_header(text, key)
    if heading is None:
        raise missing_key(file.name, key, _likely_columns(text), "column")
    delimiter, header = heading
    rows = [
        _Row(row.line + first_line - 1, row.cells)
        for row in _rows(text, delimiter, len(header.cells))
        if row.line > header.line and row.line + first_line - 1 > old_lines and row.cells != header.cells
        if not row.cells[0].startswith("#")
    ]
    last = rows[-1] if rows else None
    is_cut = last is not None and not text.endswith("\n") and len(last.cells) < len(header.cells)
    table = _Table(file.name, header.cells, rows[:-1] if is_cut else rows, delimiter)
    yield from table.samples(query)
    if last and is_cut:
        cells = f"{len(last.cells)} of {len(header.cells)} cells"
        raise Unreadable("cut-short", f"{file.name} is cut short: line {last.line} ends after {cells}")
    if not any(any(row.cells) for row in rows):
        raise Unreadable("empty", f"{file.name} is empty below its header")


def _rows(text: str, delimiter: str, width: int | None = None) -> Iterator[_Row]:
    """A row with nothing in it counts only if it has the table's width."""
    reader = csv.reader(io.StringIO(text.replace("\0", "")), delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if len(cells) == width or any(cell.strip() for cell in cells):
            yield _Row(reader.line_num, [cell.strip() for cell in cells])


def _top_rows(text: str) -> Iterator[tuple[str, _Row]]:
    for delimiter in _DELIMITERS:
        for _, row in zip(range(_HEADER_WITHIN_ROWS), _rows(text, delimiter), strict=False):
            yield delimiter, row


def _find_header(text: str, key: str) -> tuple[str, _Row] | None:
    """The widest row near the top that names the key, since a title may name it too."""
    found = [(delimiter, row) for delimiter, row in _top_rows(text) if _column(row.cells, key) is not None]
    return max(found, key=lambda each: sum(map(bool, each[1].cells)), default=None)


def _likely_columns(text: str) -> list[str]:
    rows = ([cell for cell in row.cells if cell[:1].isalpha()] for _, row in _top_rows(text))
    return max(rows, key=len, default=[])


def _column(header: list[str], name: str) -> int | None:
    if name in header:
        return header.index(name)
    loose = [" ".join(cell.lstrip("#").replace("_", " ").lower().split()) for cell in (name, *header)]
    return loose[1:].index(loose[0]) if loose[0] in loose[1:] else None


class _Table(NamedTuple):
    name: str
    header: list[str]
    rows: list[_Row]
    delimiter: str

    def samples(self, query: Query) -> Iterator[Sample]:
        for row in self.rows:
            if any(row.cells[len(self.header) :]):
                counts = f"{len(row.cells)} cells under a header of {len(self.header)}"
                raise Unreadable("unreadable", f"line {row.line} of {self.name} has {counts}")
        values = self._require(query.key or "")
        steps = self._require(query.step) if query.step else _column(self.header, "step")
        terms = [(self._require(name), wanted) for name, wanted in (query.where or {}).items()]
        mark = self._decimal_mark()
        rows = [row for row in self.rows if all(is_wanted(row.cell(column), wanted) for column, wanted in terms)]
        if not all(row.cell(values) for row in rows) and not self._spells_nan():
            outlines = [row.outline(values, self._step_if_any(row, steps, mark)) for row in rows]
            yield from blanks_among(outlines, f"{self.header[values]} in {self.name}")
        for row in rows:
            if row.cell(values):
                yield sample(self._number(row, values, mark), self._step(row, steps, mark), self.name)

    def _step(self, row: _Row, column: int | None, mark: str | None) -> float | None:
        step = self._number(row, column, mark) if column is not None and row.cell(column) else math.nan
        return step if math.isfinite(step) else None

    def _step_if_any(self, row: _Row, column: int | None, mark: str | None) -> float | None:
        """A row with no value may have anything there, such as "total"."""
        try:
            return self._step(row, column, mark)
        except Unreadable:
            return None

    def _spells_nan(self) -> bool:
        """Whether the table's writer has a word for NaN, so that an empty cell is none."""
        return bool(_LIGHTNINGS_LOG.search(self.name)) or any(
            cell.lower() == "nan" for row in self.rows for cell in row.cells
        )

    def _require(self, name: str) -> int:
        column = _column(self.header, name)
        if column is None:
            raise missing_key(self.name, name, self.header, "column")
        if self.header.count(self.header[column]) > 1:
            raise Unreadable("unreadable", f"{self.name} has more than one column named {name!r}")
        return column

    def _decimal_mark(self) -> str | None:
        """The mark that the table's numbers show beyond doubt, if they agree."""
        marks = {decimal_mark(cell) for row in self.rows[:1000] for cell in row.cells} - {None, "?"}
        return marks.pop() if len(marks) == 1 else None

    def _number(self, row: _Row, column: int, table_mark: str | None) -> float:
        text = row.cell(column)
        place = f"{self.header[column]} on line {row.line} of {self.name} is {text[:60]!r}"
        mark = decimal_mark(text)
        if mark == "?":
            mark = table_mark or ("." if "." in text else "," if self.delimiter == ";" else None)
            if mark is None:
                raise Unreadable("unreadable", f"{place}, whose comma may be a decimal mark or not")
        try:
            return float(plain_number(text, mark or "."))
        except ValueError:
            raise Unreadable("unreadable", f"{place}, which is not a number") from None
