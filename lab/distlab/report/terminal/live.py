"""Progress on a terminal: a table of ranks that is redrawn in place."""

from __future__ import annotations

import time
from collections import Counter

from rich.console import Console
from rich.live import Live
from rich.segment import Segment, Segments
from rich.text import Text

from distlab.base.words import counted, spans
from distlab.history.history import History
from distlab.history.progress import Progress
from distlab.history.result import Result
from distlab.history.roster import Actor
from distlab.protocol import events
from distlab.report.board import Board, Row, Tone
from distlab.report.terminal.plain import prefixed
from distlab.report.text import clip, for_log, output_line
from distlab.report.wording import brief_gist

FOLD_AT_RANKS = 64
_STYLES: dict[Tone, str] = {
    "waiting": "dim",
    "busy": "cyan",
    "good": "green",
    "bad": "bold red",
    "fault": "magenta",
}
_VERDICT_STYLES = {"pass": "green", "fail": "bold red", "unknown": "bold yellow"}
_SPINNERS = {True: "\u280b\u2819\u2839\u2838\u283c\u2834\u2826\u2827\u2807\u280f", False: "|/-\\"}
_FRAMES_PER_SECOND = 8
_QUIET_AFTER_S = 5
Cells = list[tuple[str, str]]


class _Panel(Progress):
    """One run's part of the screen."""

    def __init__(self, screen: LiveProgress, name: str = "") -> None:
        self._screen = screen
        self._name = name
        self._board = Board()
        self._stage = "starting"
        self._running: list[str] = []
        self._runtime = ""
        self._began = time.monotonic()
        self._heard_at: dict[tuple[str, int | None], float] = {}

    def stage(self, text: str) -> None:
        self._stage = text

    def announce(self, text: str) -> None:
        self._screen.say(Text(self._safe(text)))

    def event(self, event: events.Event, history: History) -> None:
        news = self._board.add(event, history)
        if isinstance(event, events.RunStarted):
            self._runtime = f"{counted(len(event.addresses), 'node')} on {event.runtime}"
        elif isinstance(event, events.JobStarted | events.JobEnded):
            others = [job for job in self._running if job != event.job]
            self._running = [*others, event.job] if isinstance(event, events.JobStarted) else others
            is_importing = history.run.warm and not history.of(events.Identified)
            self._stage = "checking" if not self._running else "importing, for a warm start" if is_importing else ""
        elif isinstance(event, events.Identified) and event.role != "launcher" and self._running:
            # Whatever the job was waiting for has come.
            self._stage = ""
        elif news and isinstance(event, events.FaultFired | events.FaultHealed):
            self._screen.say(Text(self._safe(f"[{event.time:5.1f}s] {self._named(news.text)}"), _STYLES["fault"]))

    def output(self, actor: Actor, lines: list[str]) -> None:
        self._board.printed(actor, lines)
        self._heard_at[actor.job, actor.rank] = time.monotonic()
        self._screen.show_output(self._named(self._board.name(actor)), lines)

    def lines(self, room: int, spinner: str) -> list[Text]:
        """The refresh thread calls this, so it works on a copy of the rows."""
        rows = sorted(self._board.rows.copy().values(), key=lambda row: (row.job, row.rank))
        folds = len(rows) >= FOLD_AT_RANKS or len(rows) > room
        table = self._folded(rows)[:room] if folds else [self._cells(row) for row in rows]
        widths = [max(len(cells[column][0]) for cells in table) for column in range(3)] if table else []
        doing = self._named(self._stage or f"running {', '.join(self._running)}")
        facts = ", ".join(filter(None, (self._runtime, _clock(time.monotonic() - self._began))))
        lines = [Text.assemble((f"{spinner} ", "cyan"), (self._safe(doing), "bold"), (f"  {facts}", "dim"))]
        for cells in table:
            # States differ in length, and the output beside them should not jump about.
            padded = zip(cells, [*widths[:2], max(widths[2], len("starting")), 0], strict=True)
            lines.append(Text.assemble(*((f"  {text:{width}}", style) for (text, style), width in padded)))
        return lines

    def _cells(self, row: Row) -> Cells:
        state, tone = row.shown
        state += f" (attempt {row.attempt + 1})" if row.attempt else ""
        quiet_s = time.monotonic() - self._heard_at.get((row.job, row.rank), time.monotonic())
        age = f"({_clock(quiet_s)} ago) " if tone == "busy" and quiet_s > _QUIET_AFTER_S else ""
        return [
            (self._safe(self._board.name(row)), "bold"),
            (self._safe(row.node), "dim"),
            (self._safe(clip(state, 40)), _STYLES[tone]),
            (age + self._safe(output_line(row.last_line, self._screen.console.width + 3)), "dim" if age else ""),
        ]

    def _folded(self, rows: list[Row]) -> list[Cells]:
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

    def _named(self, text: str) -> str:
        return f"{self._name}: {text}" if self._name else text

    def _safe(self, text: str) -> str:
        return for_log(text, self._screen.console.encoding)


class LiveProgress(_Panel):
    def __init__(self, console: Console, *, verbose: bool = False) -> None:
        super().__init__(self)
        self.console = console
        self._verbose = verbose
        self._live: Live | None = None
        self._held: list[Text] | None = None
        self._parts: dict[str, _Panel] = {}
        self._total = 0
        self._verdicts: list[str] = []

    def __enter__(self) -> LiveProgress:
        self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()
        self._release_held()

    def part(self, name: str, total: int) -> Progress:
        self._total = total
        panel = self._parts[name] = _Panel(self, name)
        return panel

    def part_ended(self, name: str, result: Result) -> None:
        self._parts.pop(name, None)
        self._verdicts.append(result.verdict)
        line = Text.assemble(
            (f"{result.verdict:8}", _VERDICT_STYLES[result.verdict]),
            self._safe(name),
            (self._safe(f"  {brief_gist(result)}"), "dim"),
        )
        line.truncate(self.console.width - 1, overflow="crop")
        self.say(line)

    def suspend(self) -> None:
        self._stop()
        self._held = self._held or []

    def resume(self) -> None:
        if self._held is not None:
            self._release_held()
            self._start()

    def render(self) -> Text:
        frames = _SPINNERS[self.console.encoding.startswith("utf")]
        spinner = frames[int(time.monotonic() * _FRAMES_PER_SECOND) % len(frames)]
        panels = list(self._parts.copy().values()) if self._total else [self]
        room = max((self.console.height - 2 - bool(self._total)) // max(len(panels), 1) - 1, 2 // max(len(panels), 1))
        lines = [line for panel in panels for line in panel.lines(room, spinner)]
        if self._total:
            tally = Counter(self._verdicts[:])
            counts = [(f"  {tally[each]} {each}", style) for each, style in _VERDICT_STYLES.items() if tally[each]]
            lines.append(Text.assemble((f"{tally.total()} of {self._total} done", "bold"), *counts))
        for line in lines:
            line.truncate(self.console.width - 1, overflow="crop")
        return Text("\n", no_wrap=True, overflow="crop").join(lines)

    def say(self, text: Text) -> None:
        """Prints a line that stays, above the table."""
        if self._held is None:
            self.console.print(text, soft_wrap=True)
        else:
            self._held.append(text)

    def show_output(self, name: str, lines: list[str]) -> None:
        if self._verbose and lines and self._held is None:
            # One segment spares rich from laying out each line.
            text = "".join(self._safe(line) + "\n" for line in prefixed(name, lines, whole=True))
            self.console.print(Segments([Segment(text)]), crop=False)

    def _release_held(self) -> None:
        held, self._held = self._held or [], None
        for text in held:
            self.say(text)

    def _start(self) -> None:
        # A new Live each time: a restarted one would erase as many lines as it last drew.
        self._live = Live(
            console=self.console,
            get_renderable=self.render,
            refresh_per_second=_FRAMES_PER_SECOND,
            transient=True,
            vertical_overflow="crop",
        )
        self._live.start(refresh=True)

    def _stop(self) -> None:
        if self._live:
            self._live.stop()
            self._live = None


def _clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"
