"""Holds a process just after the optimizer steps that triggers name, until the lab lets it go."""

from __future__ import annotations

import math
import time

from distlab.probe import channel
from distlab.probe.patching import guarded, when_imported
from distlab.protocol.reports import Stepped, StepTunnel

_PROGRESS_EVERY_S = 0.25


def install(steps: list[int]) -> None:
    when_imported("torch", lambda _: _hold_after(set(steps)))


def _hold_after(wanted: set[int]) -> None:
    from distlab.probe.training import journal, steps

    said_at = -math.inf

    @guarded
    def hold(_: object) -> None:
        nonlocal said_at
        if (count := steps.count()) in wanted:
            journal.flush()
            tunnel = channel.open_tunnel(StepTunnel(step=count))
            try:
                tunnel.recv(1)
            finally:
                tunnel.close()
        elif count < max(wanted) and time.monotonic() - said_at > _PROGRESS_EVERY_S:
            said_at = time.monotonic()
            channel.send(Stepped(step=count))

    def go_last(_: object) -> None:
        """The checks' listeners must have seen the step, in case the process never goes on."""
        if steps.after_step[-1] is not hold:
            steps.after_step.remove(hold)
            steps.after_step.append(hold)

    steps.install()
    steps.before_step.append(go_last)
    steps.after_step.append(hold)
