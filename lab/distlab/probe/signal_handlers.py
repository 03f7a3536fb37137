"""Says which function handles each signal, so that a handler can be found on a stack."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]

from distlab.probe import channel
from distlab.probe.patching import after_call
from distlab.protocol.events import HandlerSet

EVIDENCE = (HandlerSet,)


def install() -> None:
    # The module `signal` and asyncio both end up here.
    after_call(_signal, "signal", _report)


def _report(_: object, number: int, handler: object) -> None:
    event = HandlerSet(signal=int(number), stack=channel.current_stack())
    function = getattr(handler, "func", handler)
    code = getattr(function, "__code__", None) or getattr(getattr(function, "__call__", None), "__code__", None)  # noqa: B004
    if code is not None:
        event.file, event.function = code.co_filename, code.co_name
    channel.emit(event)
