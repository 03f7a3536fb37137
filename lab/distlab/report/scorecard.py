"""An audit in a few lines: what holds, what fails, and what was not checked."""

from __future__ import annotations

from collections import Counter
from typing import Literal, NamedTuple

from distlab.history.result import CheckResult, ClusterTried, Result

Standing = Literal["holds", "fails", "unknown", "not checked"]
_STANDINGS: dict[str, Standing] = {"pass": "holds", "fail": "fails", "unknown": "unknown"}
_ORDER = ("holds", "fails", "unknown", "not checked")


class Score(NamedTuple):
    standing: Standing
    name: str
    text: str


def scorecard(result: Result) -> list[Score]:
    scores = [Score(_STANDINGS[check.verdict], check.name, _about(check)) for check in result.checks]
    idle: dict[str, list[str]] = {}
    for each in result.not_checked:
        idle.setdefault(each.reason, []).append(each.name)
    scores += [Score("not checked", ", ".join(names), reason) for reason, names in idle.items()]
    return sorted(scores, key=lambda score: _ORDER.index(score.standing))


def describe_cluster(tried: ClusterTried) -> str:
    """Without its checks, a pass on a harsher cluster would seem to contradict a failure on a plainer one."""
    parts = [(tried.failed, "failed"), (tried.left_out, "not run")]
    return "; ".join([tried.cluster, *(f"{label}: {', '.join(names)}" for names, label in parts if names)])


def _about(check: CheckResult) -> str:
    if check.verdict == "fail":
        kinds = Counter(each.kind + f" of {', '.join(each.what)}" * bool(each.what) for each in check.findings)
        return "; ".join(kind + f" ({count})" * (count > 1) for kind, count in kinds.items())
    return check.summary or "see above" * (check.verdict == "unknown")
