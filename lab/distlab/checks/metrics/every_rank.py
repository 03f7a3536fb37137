"""`equals: every_rank`."""

from __future__ import annotations

import math

from distlab.base.words import counted
from distlab.checks.metrics.arithmetic import show
from distlab.checks.metrics.doubts import origin
from distlab.checks.metrics.judge import Judge
from distlab.checks.metrics.values import Series


def judge_every_rank(judge: Judge, all_series: list[Series]) -> str:
    camps: list[list[Series]] = []
    for series in all_series:
        camp = next((camp for camp in camps if judge.are_alike(series, camp[0])), None)
        if camp is None:
            camps.append([series])
        else:
            camp.append(series)
    # NaN and infinity are not even like themselves, and a longer series is a better yardstick than one cut short.
    camps.sort(key=lambda camp: (_is_not_finite(judge, camp[0]), -len(camp), -len(camp[0].values)))
    usual = camps[0][0]
    if len(camps) > 1 or _is_not_finite(judge, usual):
        _report(judge, all_series, camps)
    else:
        judge.plot_pairs(all_series[-1], judge.pair(all_series[-1], [usual], usual.name), f"{usual.name}'s")
        for series in all_series:
            judge.heed_doubt(series, judge.pair(series, [usual], usual.name))
    source, ranks = judge.check.published, counted(len(all_series), "rank")
    places = len({repr(origin(judge.history, source, series)) for series in all_series})
    # A run as one process uses this form only to have its values read.
    if places == 1 and not judge.history.run.variant:
        why, cure = f"{judge.job} has one rank", "Run it on several"
        if len(all_series) > 1:
            why, cure = (
                f"all {ranks} see one file",
                "Give each rank its own, with {rank} in the path, or record the value",
            )
        judge.doubt(f"{source.describe()} could only be compared with itself, as {why}. {cure}")
    return f"the same on {ranks}" + f", which see {places} files" * (places < len(all_series))


def _is_not_finite(judge: Judge, series: Series) -> bool:
    return not all(math.isfinite(value.number) for value in (series.last() if judge.check.at else series.values))


def _report(judge: Judge, all_series: list[Series], camps: list[list[Series]]) -> None:
    usual, first_odd = camps[0][0], camps[min(1, len(camps) - 1)][0]
    judge.report(first_odd, judge.pair(first_odd, [usual], usual.name), f"{usual.name}'s")
    is_tie = len(camps) > 1 and len(camps[1]) == len(camps[0]) and not _is_not_finite(judge, first_odd)
    odd = [s for s in all_series if is_tie or s not in camps[0] or _is_not_finite(judge, usual)]
    for finding in judge.outcome.findings + judge.outcome.absences:
        finding.ranks = [series.rank for series in odd if series.rank is not None]
        finding.nodes = sorted({series.node for series in odd if series.node})
    for finding in judge.outcome.findings:
        finding.fix = "Reduce the value with all_reduce, or broadcast it, so that every rank has the same."
        finding.evidence = [
            f"{', '.join(series.name for series in camp)}: ends at {show(camp[0].values[-1].number)}"
            for camp in camps[:16]
        ]
