"""Why values that agree may prove nothing: they are the same values, or rows were left out."""

from __future__ import annotations

from distlab.checks.metrics.judge import Judge
from distlab.checks.metrics.values import Series
from distlab.history.history import History
from distlab.history.result import Note, Reason
from distlab.scenario.model.sources import Source


def origin(history: History, source: Source, series: Series) -> object:
    """Is equal for two series that were read from one place."""
    if not source.is_file or series.path is None or series.node is None:
        return source.kind, source.target, series.job, series.name
    return source.kind, history.disk(series.node, series.path), series.path, source.key, source.where, source.context


def doubt_blanks(judge: Judge) -> None:
    for source in (each for each in judge.check.sources() if each.is_file and not each.skip_nan):
        reads_last = source.at or (judge.check.at and source is judge.check.published)
        for series in judge.load(source):
            for blanks in series.blanks:
                text = f"{blanks['detail']}, and pandas writes NaN so. If such a row has no value, say `skip_nan: true`"
                if blanks["blanks"] == "at-end" or (blanks["blanks"] == "between" and not reads_last):
                    judge.outcome.unknown.append(Reason("unreadable", f"{text}; or else write NaN as `nan`"))
                else:
                    judge.outcome.notes.append(Note(kind="metric-blanks", message=text, job=series.job))


def near_misses(judge: Judge) -> list[str]:
    """For each source, the rows that `where` skipped though they differ from it only in case or spaces."""
    found = [
        f"{source.describe(series.rank)} skips rows with {', '.join(map(repr, series.near_misses))}, which "
        f"differ only in case or spaces; if they count, list them in `{'where' if source.where else 'context'}`"
        for source in judge.check.sources()
        if source.where or source.context
        for series in judge.load(source)
        if series.near_misses
    ]
    return list(dict.fromkeys(found))
