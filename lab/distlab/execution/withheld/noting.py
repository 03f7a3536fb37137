"""Puts what failed processes lacked into the history."""

from __future__ import annotations

import contextlib

from distlab.cluster.environment import withheld_variables
from distlab.execution.context import RunContext
from distlab.execution.withheld.failure import Failure, Lack
from distlab.execution.withheld.paths import lacked_path, neighbours, unwritable_path
from distlab.execution.withheld.programs import lacked_program, lacked_repository
from distlab.execution.withheld.sight import Sight
from distlab.execution.withheld.variables import lacked_variable, wanted_variable
from distlab.history.failed_processes import FailedProcess
from distlab.history.logins import left_behind
from distlab.protocol.events import Unforwarded, Withheld
from distlab.protocol.requests import SendReads

# Only a job's first failures can be its cause.
_FAILURES_EXAMINED = 8


def note_withheld(context: RunContext, failed: list[list[FailedProcess]]) -> None:
    """`failed` has a list for each job."""
    cluster, history = context.cluster, context.recorder.history
    sight = Sight(cluster.blueprint, history, context.caller)
    if paths := neighbours(sight):
        cluster.connection.ask_all(cluster.plan.nodes, SendReads(paths=paths))
    for failures in failed:
        for each in sorted(failures, key=lambda each: each.cause != "own")[:_FAILURES_EXAMINED]:
            # The job's words may be no path at all, and its code too deep to follow.
            with contextlib.suppress(OSError, ValueError, RecursionError):
                failure, command = Failure(history, each), context.scenario.jobs[each.process.job].argv
                if (names := left_behind(history, each.process)) and (
                    name := wanted_variable(failure, sight, names, command)
                ):
                    context.recorder.add(Unforwarded(process=each.process.id, name=name))
                elif lack := _lack_of(failure, sight, context):
                    is_unmounted = "--mount" in lack.cure
                    event = Withheld(process=each.process.id, thing=lack.thing, cure=lack.cure)
                    event.code = "not-mounted" if is_unmounted else "withheld"
                    context.recorder.add(event)


def _lack_of(failure: Failure, sight: Sight, context: RunContext) -> Lack | None:
    if lack := unwritable_path(failure, sight) or lacked_program(failure, sight) or lacked_repository(failure, sight):
        return lack
    if failure.raised and failure.raised.filename and sight.is_runs_own(failure.named_paths[0]):
        return None
    job = context.scenario.jobs[failure.process.job]
    withheld = withheld_variables(context.caller, context.cluster.plan.system) - {*job.env, *job.pass_env}
    return lacked_path(failure, sight) or lacked_variable(failure, sight, withheld, job.argv)
