"""Names that a run prints and that are no kind of finding: the kinds of notes, and the reasons for an unknown."""

from __future__ import annotations

import typing

from distlab.protocol.codes import ReasonCode

REASON_CODES: tuple[str, ...] = typing.get_args(ReasonCode)
NOTE_KINDS = (
    "breakpoint",
    "broken-check",
    "cold-start",
    "dead-thread",
    "failed-trials",
    "fixture",
    "full-disk",
    "gpus",
    "ipv4-only",
    "launcher",
    "library-habit",
    "map-location",
    "metric-blanks",
    "metric-cause",
    "metric-near-miss",
    "metric-unweighted",
    "network-policy",
    "no-internet",
    "no-volume",
    "not-imitated",
    "one-random-stream",
    "own-buffer",
    "own-norm",
    "own-training-loss",
    "preemption",
    "private-disks",
    "random-state",
    "recovered",
    "reshaped",
    "restart",
    "result-not-compared",
    "resume-position",
    "sampler-padding",
    "shortened",
    "split-run-folder",
    "summed-loss",
    "torn-save",
    "unknown-version",
    "unordered-read",
    "unseen-samples",
    "unseen-writes",
    "unused-accept",
)
# The finding that the same code gets when it does harm.
RELATED_FINDINGS = {
    "dead-thread": "rank-failed",
    "ipv4-only": "unreachable",
    "library-habit": "write-conflict",
    "metric-cause": "metric-mismatch",
    "own-buffer": "replica-drift",
    "own-norm": "gradient-mismatch",
    "preemption": "grace-outlasted",
    "private-disks": "write-conflict",
    "random-state": "resume-mismatch",
    "recovered": "non-finite",
    "resume-position": "resume-mismatch",
    "sampler-padding": "metric-mismatch",
    "summed-loss": "gradient-mismatch",
    "torn-save": "torn-checkpoint",
    "unordered-read": "read-race",
    "unseen-writes": "write-conflict",
}


def text_about_other_name(name: str) -> str:
    """Markdown. Some names are both a note's kind and a reason."""
    parts = []
    if name in NOTE_KINDS:
        parts.append(
            f"`{name}` is a kind of note, not of finding. A note tells you of something that the lab noticed or chose. "
            "It never changes the verdict, so there is nothing to accept. Its message says what happened in your run."
        )
    if name in RELATED_FINDINGS:
        parts.append(f"For the problem that it is closest to, see `distlab explain {RELATED_FINDINGS[name]}`.")
    if name in REASON_CODES:
        parts.append(
            f"`{name}` is a reason for the verdict unknown, not a kind of finding. The lab could not make a check, so "
            "it does not say that your job is right or wrong, and the exit status is 3. A reason cannot be accepted. "
            "The sentence that the run printed for it says what was missing and what to do."
        )
    return "\n\n".join([*parts, "`distlab check` prints the newest run's result again, with its notes and reasons."])
