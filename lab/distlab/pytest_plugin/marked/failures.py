"""Makes one outcome for a marked test from those of its ranks and the lab's verdict."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from typing import Any

import pytest

from distlab.base.words import name_ranks
from distlab.history.failed_processes import failed_processes
from distlab.history.history import History
from distlab.history.result import FAILURE_KINDS, Result
from distlab.pytest_plugin.marked.messages import RankOutcome
from distlab.pytest_plugin.reports import plain_traceback
from distlab.report.text import clip, for_log

_OTHERS_SHOWN = 8
_DELIBERATE = (["builtins", "AssertionError"], ["builtins", "Failed"], ["_pytest.outcomes", "Failed"])


def own_failures(outcomes: dict[int, RankOutcome], history: History, job: str) -> dict[int, RankOutcome]:
    """The failures, less those of ranks that only lost a peer or were stopped."""
    # The lab knows best, but it may have stopped a rank before that could raise.
    is_victim: dict[int | None, bool] = {rank: outcome.is_late for rank, outcome in outcomes.items()}
    is_victim |= {each.actor.rank: each.cause != "own" for each in failed_processes(history, job)}
    return {
        rank: outcome
        for rank, outcome in outcomes.items()
        if outcome.kind == "failed" and (not is_victim[rank] or any(each in outcome.types for each in _DELIBERATE))
    }


def reason_to_skip(outcomes: dict[int, RankOutcome], history: History, result: Result, job: str) -> RankOutcome | None:
    """One rank's skip is the test's, unless something went wrong that its leaving does not explain."""
    has_crashed = any(each.cause == "own" for each in failed_processes(history, job))
    if has_crashed or any(finding.kind not in FAILURE_KINDS for finding in result.findings):
        return None
    return next((outcomes[rank] for rank in sorted(outcomes) if outcomes[rank].kind in ("skipped", "xfailed")), None)


def merged_traceback(failures: dict[int, RankOutcome]) -> Any:
    """The first failure in full, with the ranks that it happened on, and a line for each other one."""
    tracebacks = {rank: _traceback(outcome) for rank, outcome in failures.items()}
    first = _crash(next(iter(tracebacks.values())))[0]
    # Which of several ranks fails first at one line is chance, so the lowest stands for them.
    alike = sorted(rank for rank, each in tracebacks.items() if _crash(each)[0] == first)
    shown = tracebacks[alike[0]]
    others: dict[tuple[str, str], list[int]] = {}
    for rank in sorted(tracebacks):
        if (crash := _crash(tracebacks[rank])) != _crash(shown):
            others.setdefault(crash, []).append(rank)
    lines = [f"The traceback is rank {alike[0]}'s."] if others else []
    for (place, message), ranks in list(others.items())[:_OTHERS_SHOWN]:
        lines.append(for_log(f"{name_ranks(ranks)}{'' if place == first else f' at {place}'}: {clip(message, 300)}"))
    who = name_ranks(failures)
    shown.addsection(f"failed on {who}", "\n".join(lines))
    shown.reprcrash.message = f"{who}: {shown.reprcrash.message}"
    return shown


def _traceback(outcome: RankOutcome) -> Any:
    # An image may hold a pytest whose reports this one cannot read.
    with contextlib.suppress(TypeError, KeyError, RuntimeError):
        shown = outcome.report and pytest.TestReport._from_json(dict(outcome.report)).longrepr
        if getattr(shown, "reprcrash", None):
            return shown
    return plain_traceback(outcome.message, outcome.message.strip().rpartition("\n")[2])


def _crash(traceback: Any) -> tuple[str, str]:
    crash = traceback.reprcrash
    # Addresses differ between ranks that fail alike.
    return f"{crash.path}:{crash.lineno}", re.sub(r" at 0x[0-9a-f]+", "", " ".join(crash.message.split()))


def stand_in(outcome: RankOutcome) -> BaseException:
    """An exception with a rank's message and class, for `xfail(raises=...)` and for other plugins."""
    for module, name in outcome.types:
        with contextlib.suppress(KeyError, AttributeError, TypeError):
            base = functools.reduce(getattr, name.split("."), sys.modules[module])
            # These would end the session, where they ended only a rank.
            if isinstance(base, type) and issubclass(base, Exception) and not issubclass(base, pytest.exit.Exception):
                members = {
                    "__init__": lambda _: None,
                    "__str__": lambda _: outcome.message,
                    "__repr__": object.__repr__,
                }
                error: Exception = type(name, (base,), members)()
                return error
    return pytest.fail.Exception(outcome.message)
