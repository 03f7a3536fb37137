"""What a run tells its viewer. This base class shows nothing, and imports nothing heavy."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distlab.history.history import History
    from distlab.history.result import Result
    from distlab.history.roster import Actor
    from distlab.protocol.events import Event


class Progress:
    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: object) -> None:
        """Gives the terminal back."""

    def stage(self, text: str) -> None:
        """The lab has moved on to another part of its work, such as "starting 2 nodes"."""

    def announce(self, text: str) -> None:
        """The same for what must stay in sight."""
        self.stage(text)

    def event(self, event: Event, history: History) -> None:
        """An event has just been added to the history."""

    def output(self, actor: Actor, lines: list[str]) -> None:
        """A rank or a launcher has printed these lines."""

    def part(self, name: str, total: int) -> Progress:
        """The viewer for one of `total` runs that share this one. Any thread may ask."""
        self.stage(f"cell {name}")
        return self

    def part_ended(self, name: str, result: Result) -> None:
        """That run has its verdict."""

    def suspend(self) -> None:
        """Leaves the terminal to a debugger or a shell until `resume`."""

    def resume(self) -> None:
        """Takes the terminal again after `suspend`."""
