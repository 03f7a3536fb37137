"""Progress on a terminal: a table of ranks that is redrawn in place."""

from __future__ import annotations

import time

from rich.console import Console
from rich.live import Live
from rich.segment import Segment, Segments
from rich.text import Text

from distlab.history.events import Event, FaultFired, FaultHealed
from distlab.history.history import History
from distlab.history.roster import Actor
from distlab.report.board import Board, Row, Tone
from distlab.report.progress_base import Progress
from distlab.report.progress_plain import prefixed
from distlab.report.text import clip, counted, for_log, output_line, spans

FOLD_AT_RANKS = 64
_STYLES: dict[Tone, str] = {
    "waiting": "dim",
    "busy": "cyan",
    "good": "green",
    "bad": "bold red",
    "fault": "magenta",
}


class LiveProgress(Progress):
    def __init__(self, console: Console, *, verbose: bool = False) -> None:
        self._console = console
        self._verbose = verbose
        self._board = Board()
        self._stage = "starting"
        self._began = time.monotonic()
        self._live: Live | None = None
        self._held: list[Text] | None = None

    def __enter__(self) -> LiveProgress:
        self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()
        self._release_held()

    def stage(self, text: str) -> None:
        self._stage = text

    def event(self, event: Event, history: History) -> None:
        news = self._board.add(event, history)
        if news and isinstance(event, FaultFired | FaultHealed):
            self._print(Text(self._safe(f"[{event.time:5.1f}s] {news.text}"), _STYLES["fault"]))

    def output(self, actor: Actor, lines: list[str]) -> None:
        self._board.printed(actor, lines)
        if self._verbose and lines and self._held is None:
            shown = prefixed(self._board.name(actor), lines, whole=True)
            # One segment spares rich from laying out each line.
            text = "".join(self._safe(line) + "\n" for line in shown)
            self._console.print(Segments([Segment(text)]), crop=False)

    def suspend(self) -> None:
        self._stop()
        self._held = self._held or []

    def resume(self) -> None:
        if self._held is not None:
            self._release_held()
            self._start()

    def render(self) -> Text:
        """One frame. The refresh thread calls this, so it works on a copy of the rows."""
        rows = sorted(self._board.rows.copy().values(), key=lambda row: (row.job, row.rank))
        room = max(self._console.height - 3, 2)
        folds = len(rows) >= FOLD_AT_RANKS or len(rows) > room
        table = self._folded(rows)[:room] if folds else [self._cells(row) for row in rows]
        widths = [max(len(cells[column][0]) for cells in table) for column in range(3)] if table else []
        elapsed = f"  {time.monotonic() - self._began:.0f} s"
        lines = [Text.assemble((self._safe(self._stage), "bold"), (elapsed, "dim"))]
        for cells in table:
            padded = zip(cells, [*widths, 0], strict=True)
            lines.append(Text.assemble(*((f"  {text:{width}}", style) for (text, style), width in padded)))
        for line in lines:
            line.truncate(self._console.width - 1, overflow="crop")
        return Text("\n", no_wrap=True, overflow="crop").join(lines)

    def _cells(self, row: Row) -> list[tuple[str, str]]:
        state, tone = row.shown
        state += f" (attempt {row.attempt + 1})" if row.attempt else ""
        return [
            (self._safe(self._board.name(row)), "bold"),
            (self._safe(row.node), "dim"),
            (self._safe(clip(state, 40)), _STYLES[tone]),
            (self._safe(output_line(row.last_line, self._console.width + 3)), ""),
        ]

    def _folded(self, rows: list[Row]) -> list[list[tuple[str, str]]]:
        """A line per job and state, with failures first."""
        groups: dict[tuple[str, str], list[Row]] = {}
        for row in sorted(rows, key=lambda row: row.tone != "bad"):
            groups.setdefault((row.job, row.shown[0]), []).append(row)
        table = []
        for (job, _), group in groups.items():
            speaker = next((row for row in group if row.last_line), group[0])
            name = f"{job} " * (len(self._board.jobs) > 1) + counted(len(group), "rank")
            which = clip(spans([row.rank for row in group]), 24)
            table.append([(self._safe(name), "bold"), (which, "dim"), *self._cells(speaker)[2:]])
        return table

    def _safe(self, text: str) -> str:
        return for_log(text, self._console.encoding)

    def _print(self, text: Text) -> None:
        if self._held is None:
            self._console.print(text, soft_wrap=True)
        else:
            self._held.append(text)

    def _release_held(self) -> None:
        held, self._held = self._held or [], None
        for text in held:
            self._print(text)

    def _start(self) -> None:
        # A new Live each time: a restarted one would erase as many lines as it last drew.
        self._live = Live(
            console=self._console,
            get_renderable=self.render,
            refresh_per_second=5,
            transient=True,
            vertical_overflow="crop",
        )
        self._live.start(refresh=True)

    def _stop(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None
