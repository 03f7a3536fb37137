"""Two checks for distlab, from a package of their own."""

from collections import defaultdict

from distlab import Check, Finding, FindingKind, Outcome, Probe, ProcessEvent, after_call, emit, events, when_imported
from pydantic import BaseModel


class ArgumentsParsed(ProcessEvent):
    values: dict[str, str]


def watch_argparse():
    """Runs in each of the job's Python processes."""

    def report(result, *args, **kwargs):
        namespace, _ = result
        plain = {name: value for name, value in vars(namespace).items() if isinstance(value, str | int | float)}
        emit(ArgumentsParsed(values={name: repr(value) for name, value in plain.items()}))

    when_imported("argparse", lambda argparse: after_call(argparse.ArgumentParser, "parse_known_args", report))


class SameArguments(Check):
    name = "arguments"
    description = "All ranks of a job parse the same command-line arguments."
    kinds = (FindingKind("arguments-differ"),)
    events = (ArgumentsParsed,)

    class Settings(BaseModel):
        ignore: list[str] = ["rank", "local_rank", "node_rank"]

    def observe(self, settings):
        return [Probe(watch_argparse)]

    def judge(self, settings, runs):
        history, seen = runs.main.history, defaultdict(dict)
        for event in history.of(ArgumentsParsed):
            actor = history.actor(event)
            for name, value in event.values.items():
                if actor.rank is not None and name not in settings.ignore:
                    seen[actor.job, name][actor.rank] = value
        compared = {key: by_rank for key, by_rank in seen.items() if len(by_rank) > 1}
        if not compared:
            return Outcome(nothing_to_check="no two ranks used argparse")
        outcome = Outcome(summary=f"the ranks agree on {len(compared)} arguments")
        for (job, name), by_rank in compared.items():
            first, *others = sorted(by_rank)
            if ranks := [rank for rank in others if by_rank[rank] != by_rank[first]]:
                message = f"{name} is {by_rank[first]} on rank {first}, and {by_rank[ranks[0]]} on rank {ranks[0]}"
                finding = Finding(kind="arguments-differ", message=message, job=job, ranks=ranks)
                finding.fix = "choose it once, and pass it to every rank"
                outcome.findings.append(finding)
        return outcome


class Repeatable(Check):
    name = "repeatable"
    description = "A second run records the same values as the first."
    kinds = (FindingKind("not-repeatable"),)

    def needs(self, settings):
        return [events.Recorded]

    def variants(self, settings, runs):
        return {"again": runs.main.scenario} if runs.main.has_succeeded and recorded(runs.main) else {}

    def judge(self, settings, runs):
        if not runs.main.has_succeeded or not (first := recorded(runs.main)):
            return Outcome(nothing_to_check="the job did not finish, or never called distlab.record")
        if not runs["again"].has_succeeded:
            return Outcome(unknown=["the second run did not finish"])
        second = recorded(runs["again"])
        outcome = Outcome(summary="a second run recorded the same values")
        for name in sorted({name for name, rank in first if first[name, rank] != second[name, rank]}):
            outcome.findings.append(Finding(kind="not-repeatable", message=f"{name} differs in a second run"))
        return outcome


def recorded(run):
    values = defaultdict(list)
    for event in run.history.of(events.Recorded):
        values[event.name, run.history.actor(event).rank].append(event.value)
    return values
