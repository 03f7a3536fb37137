"""What the histories of the first release leave unsaid. They are stored for good, so nothing here may change."""

from __future__ import annotations

from distlab.protocol.events import Event, LabTrouble, Remark

_RECORDED = """
    run-started run-ended job-started job-ready job-ended lab-trouble remark fault-fired fault-healed spawned
    executed identified labelled raised finishing exited snapshot gpu-wanted not-simulated rendezvous joining
    joined collective replica-digest file-changed file-locked file-read file-kept not-mounted bound listened
    dialled lookup-failed blocked still-listening recorded reading output
"""
RECORDED = frozenset(_RECORDED.split())
"""The kinds of evidence that it knew."""

_SLURM_REFUSAL = "the lab's Slurm does not support "


def add_codes(event: Event) -> None:
    """It gave its reasons only in words. A refusal is cut to the words that the refused program printed."""
    if isinstance(event, Remark) and event.message.startswith(_SLURM_REFUSAL):
        event.code, event.message = "slurm-unsupported", event.message.removesuffix(", which the job ran")
    elif isinstance(event, LabTrouble) and event.reason.startswith(_SLURM_REFUSAL):
        event.code, event.reason = "slurm-unsupported", event.reason.removesuffix("; take it out for this run")
    elif isinstance(event, LabTrouble) and event.reason.startswith("the run passed the limit of"):
        event.code = "evidence-lost"
