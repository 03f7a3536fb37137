"""How far a job had got when its `until` stopped it."""

from __future__ import annotations

from distlab.base.words import name_ranks
from distlab.checks.naming_ranks import at
from distlab.history.coverage import losses
from distlab.history.history import History
from distlab.history.result import Reason
from distlab.protocol.colours import without_colours
from distlab.protocol.events import Preempted, Snapshot, UntilReached
from distlab.protocol.training import PROBE_NAME, STEP_TRIGGER_PROBE
from distlab.scenario.model.faults import Trigger
from distlab.scenario.model.scenario import Scenario

_PLACES_NAMED = 4


def how_it_ended(scenario: Scenario, history: History, job: str) -> str:
    """What a job that did not fail did, as in "finished"."""
    ending, until, reached = history.ending(job), scenario.until_of(job), _reached(history, job)
    if any(each.job == job and not each.ranks for each in history.of(Preempted)):
        return "was preempted and, as its script asks, not requeued"
    if reached and until:
        return f"ran until {_moment(history, until, reached)}"
    if ending and ending.how == "finished" and until and until.step:
        return f"finished before optimizer step {until.step}, at which `until` would have stopped it"
    if ending and ending.how == "finished":
        return "finished before `until` stopped it" if until else "finished"
    return "ran until it was stopped" if ending and ending.how == "until" else "served"


def uncounted_steps(scenario: Scenario, history: History, job: str) -> Reason | None:
    until = scenario.until_of(job)
    if until and until.step and (lost := losses(history, (), [PROBE_NAME, STEP_TRIGGER_PROBE])):
        return Reason("probe-failed", f"{job} could not be stopped at a step: {lost[0].detail}")
    return None


def stopped_too_soon(scenario: Scenario, history: History, job: str) -> list[Reason]:
    until, reached = scenario.until_of(job), _reached(history, job)
    if until and until.writing and not history.run.watched:
        return [Reason("not-watched", f"{job} could not be stopped in a save: the trigger `writing` needs the watcher")]
    if reason := uncounted_steps(scenario, history, job):
        return [reason]
    if until is None or reached is None or not reached.behind:
        return []
    places: dict[str, list[int]] = {}
    for rank in reached.behind:
        places.setdefault(_whereabouts(history, (until.step and until.job) or job, rank, reached.time), []).append(rank)
    where = "; ".join(f"{name_ranks(ranks)} {place}" for place, ranks in list(places.items())[:_PLACES_NAMED])
    cure = "give the trigger a `rank` that takes steps" if until.step else "stop at a line that every rank prints"
    text = (
        f"{job} was to stop when {_moment(history, until, reached)}, but {reached.waited_s:.0f} s later "
        f"{name_ranks(reached.behind)} had not got as far: {where}. If that is only slowness, raise --hang-after or "
        f"--timeout; or else {cure}"
    )
    return [Reason("not-reached", text)]


def _reached(history: History, job: str) -> UntilReached | None:
    return next((each for each in history.of(UntilReached) if each.job == job), None)


def _moment(history: History, until: Trigger, reached: UntilReached) -> str:
    if until.step:
        who = "a rank" if reached.behind else "every rank" if until.rank is None else f"rank {until.rank}"
        who += f" of {until.job}" if until.job not in (None, reached.job) else ""
        done = f", except {name_ranks(reached.finished)}, which had finished" if reached.finished else ""
        return f"{who} had taken optimizer step {until.step}" + ("" if reached.behind else f" and no more{done}")
    if reached.set_off_by is None:
        return f"{until.after or 0:g} s had passed"
    actor = history.roster.actor(reached.set_off_by)
    who = str(actor) if actor.rank is None else f"rank {actor.rank}"
    who += "" if actor.job == reached.job else f" of {actor.job}"
    if until.writing:
        return f"{who} was saving {reached.text}"
    return f"{who} wrote {reached.text}" if until.file else f"{who} printed {without_colours(reached.text).strip()!r}"


def _whereabouts(history: History, job: str, rank: int, time: float) -> str:
    def is_its(process: str) -> bool:
        actor = history.roster.actor(process)
        return (actor.job, actor.rank) == (job, rank) and not history.roster.processes[process].preemption

    own = [each for each in history.roster.since_restart(job) if is_its(each.id)]
    if not own:
        return "had not started"
    if own[-1].exit and own[-1].ended <= time:
        return f"had exited with {own[-1].exit.status}"
    snapshots = [each for each in history.of(Snapshot) if is_its(each.process)]
    last = max(snapshots, key=lambda each: (each.process == own[-1].id, each.call is not None), default=None)
    if last is None:
        return "still ran"
    return (f"waited in {last.call}" if last.call else "still ran") + at(history.source(last.stack))
