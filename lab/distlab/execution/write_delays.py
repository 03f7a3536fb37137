"""Ends a slow disk's delay once all other ranks wait in collectives and nothing moves, so that it can show no more."""

from __future__ import annotations

from collections.abc import Callable

from distlab.execution.context import RunContext
from distlab.execution.present_ranks import present_ranks
from distlab.protocol.message import Message
from distlab.protocol.reports import Waiting, WriteDelayed
from distlab.protocol.requests import EndWriteDelay, Poll, StandStill

_POLL_EVERY_S = 0.01


class WriteDelays:
    def __init__(self, context: RunContext, ranks_to_come: Callable[[str], set[int]]) -> None:
        self._context, self._recorder, self._ranks_to_come = context, context.recorder, ranks_to_come
        self._delay: WriteDelayed | None = None
        self._ends_at = self._polls_at = 0.0
        self._tokens: dict[str, str | None] | None = None
        """The answers to the poll that is under way."""
        self._still_at: dict[str, str | None] | None = None
        """The answers to the poll before, if all threads then stood still."""
        context.connection.handlers.append(self._on_message)
        context.recorder.on_waiting.append(self._on_waiting)

    @property
    def is_looking(self) -> bool:
        return self._delay is not None and self._recorder.now() < self._ends_at

    def _on_message(self, _: str, message: Message) -> bool:
        if not isinstance(message, WriteDelayed):
            return False
        self._delay, self._ends_at = message, self._recorder.now() + message.seconds
        self._tokens = self._still_at = None
        return True

    def _on_waiting(self, report: Waiting) -> None:
        if self._tokens is not None:
            self._tokens[report.process] = report.token

    def advance(self) -> None:
        if (delay := self._delay) is None or not self.is_looking or self._recorder.now() < self._polls_at:
            return
        connection, nodes, history = self._context.connection, self._context.cluster.plan.nodes, self._recorder.history
        writer = history.roster.processes[delay.process]
        if self._tokens is None:
            self._tokens = {}
            for node in nodes:
                connection.tell(node, Poll(job=writer.job))
            return
        ranks = list(present_ranks(history, writer.job, self._ranks_to_come(writer.job)).values())
        others = [each.id for each in ranks if each and each is not writer and not each.exit]
        if not all(each in self._tokens for each in others):
            return
        tokens, self._tokens = {each: self._tokens[each] for each in others}, None
        before, self._still_at = self._still_at, None
        if writer not in ranks or not all(ranks) or not all(tokens.values()):
            self._polls_at = self._recorder.now() + _POLL_EVERY_S
        elif tokens == before:
            self._delay = None
            connection.tell(writer.node, EndWriteDelay(number=delay.number))
        elif all(each.is_so for each in connection.ask_all(nodes, StandStill()).values()) and self._delay is delay:
            self._still_at = tokens
        else:
            self._polls_at = self._recorder.now() + _POLL_EVERY_S
