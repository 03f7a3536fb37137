"""The `files` check: no two ranks fight over a file, and none reads one that is stale or unfinished."""

from __future__ import annotations

from distlab.base.paths import shape_of
from distlab.checks.base import Check, Outcome
from distlab.checks.files.habits import run_folder_notes
from distlab.checks.files.locks import Locks
from distlab.checks.files.nfs_conflicts import nfs_conflicts
from distlab.checks.files.private_disks import MISSING_ON_NODE, stale_reads
from distlab.checks.files.races import READ_RACE, judge_races
from distlab.checks.files.stale_views import STALE_VIEW, judge_stale_views
from distlab.checks.files.write_conflicts import WRITE_CONFLICT, judge_writes
from distlab.history.coverage import was_recorded
from distlab.history.runs import Runs
from distlab.protocol.events import Exchanged, FileChanged, FileKept, FileLocked, FileRead
from distlab.protocol.message import Message
from distlab.scenario.model.declarations import NoSettings

_MAX_NOTES = 20


class FilesCheck(Check):
    name = "files"
    description = "No two ranks write one file, and none reads a stale copy or one that is still being written."
    kinds = (WRITE_CONFLICT, MISSING_ON_NODE, READ_RACE, STALE_VIEW)
    is_default = True
    findings_outlast_losses = True

    def needs(self, settings: NoSettings) -> list[type[Message]]:
        return [FileChanged, FileLocked, FileRead, FileKept]

    def judge(self, settings: NoSettings, runs: Runs) -> Outcome:
        history, lives = runs.main.history, runs.main.file_lives
        locks, outcome = Locks(lives), Outcome(summary="no two ranks wrote one file, and none read a stale copy")
        judge_writes(runs.main.scenario, lives, locks, outcome)
        outcome.findings += [*stale_reads(lives), *nfs_conflicts(lives)]
        judge_stale_views(runs.main, outcome)
        if was_recorded(history, Exchanged):
            judge_races(lives, locks, outcome)
            outcome.summary = "no two ranks wrote one file, and none read a stale or an unfinished one"
            if lives.has_unseen_order:
                outcome.summary += "; not all that orders the ranks was recorded, so an early read may have gone unseen"
        notes = {(note.kind, shape_of(note.path or "")): note for note in [*run_folder_notes(history), *outcome.notes]}
        outcome.notes = list(notes.values())[:_MAX_NOTES]
        return outcome
