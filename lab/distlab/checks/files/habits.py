"""What libraries do on every rank, which does no harm or which the user cannot change. These are notes."""

from __future__ import annotations

import re
from collections import defaultdict

from distlab.base.words import name_ranks
from distlab.checks.naming_ranks import at, ranks_of
from distlab.history.history import History
from distlab.history.result import Note
from distlab.protocol.events import FileChanged

# The files that a library writes on each rank, with the folder of the library's own code.
_HABITS = {
    "Hydra": (r"/(config|hydra|overrides|multirun)\.yaml\Z", ("hydra", "omegaconf")),
    "Weights & Biases": (r"/wandb/(latest-run|debug[\w-]*\.log|settings)[\w.-]*\Z", ("wandb",)),
    "matplotlib": (r"/fontlist-[\w.]+\Z", ("matplotlib",)),
    "torch's compiler": (r"", ("torch/_inductor", "triton")),
    "numba": (r"\.nb[ci]\Z", ("numba",)),
}
_TIME_STAMP = re.compile(
    r"(?<!\d)(?:20\d\d[-_.]?[01]\d[-_.]?[0-3]\d|[A-Z][a-z]{2}[0-3]\d)"
    r"[-_T /]{0,2}[0-2]\d[-_:.h]?[0-5]\d(?:[-_:.m]?[0-5]\d)?"
    r"(?:[._]?\d{3,6})?(?!\d)|(?<!\d)[12]\d{9}(?:\.?\d+)?"
)


def habit_note(history: History, changes: list[FileChanged]) -> Note | None:
    path = changes[0].path
    frames = [frame[0] for change in changes for frame in change.stack[-3:] if not history.is_user_code(frame[0])]
    for library, (pattern, packages) in _HABITS.items():
        is_its_code = any(f"/{package}/" in file for file in frames for package in packages)
        if (is_its_code and re.search(pattern, path)) or (library == "Hydra" and _is_in_hydras_folder(history, path)):
            actors, folder = list(map(history.actor, changes)), history.shorten(path).rpartition("/")[0] or "."
            message = (
                f"{library} writes its own files in {folder} from {name_ranks(ranks_of(actors))}, as it always does"
            )
            return Note(kind="library-habit", message=message, job=actors[0].job, ranks=ranks_of(actors), path=folder)
    return None


def _is_in_hydras_folder(history: History, path: str) -> bool:
    """For a Hydra that the project carries with it, whose frames look like the user's."""
    folder = path.rpartition("/")[0]
    return folder.endswith("/.hydra") and any(each.path == f"{folder}/hydra.yaml" for each in history.of(FileChanged))


def run_folder_notes(history: History) -> list[Note]:
    """Ranks that name a folder by the time each get their own, unless their clocks happen to agree."""
    firsts: dict[tuple[object, ...], dict[int, FileChanged]] = defaultdict(dict)
    for change in history.of(FileChanged):
        if change.how == "mkdir" and history.is_in_jobs_folders(change.path):
            actor, short = history.actor(change), history.shorten(change.path)
            stamp = _TIME_STAMP.search(short)
            if stamp and "/" not in short[stamp.end() :] and actor.rank is not None:
                name = short[: stamp.start()], short[stamp.end() :]
                firsts[actor.cohort, name].setdefault(actor.rank, change)
    notes = []
    for made in firsts.values():
        folders = {history.shorten(change.path): rank for rank, change in sorted(made.items(), reverse=True)}
        if len(folders) > 1:
            first = made[min(made)]
            examples = [f"rank {rank} made {folder}" for folder, rank in sorted(folders.items(), key=lambda f: f[1])]
            message = (
                f"the ranks named their run folders by their own clocks{at(history.source(first.stack))}: "
                f"{' and '.join(examples[:2])}. What one saves there, the others will not find; choose the name once, "
                "before the ranks start (for Hydra, set hydra.run.dir), or broadcast it"
            )
            job, path = history.actor(first).job, history.shorten(first.path)
            notes.append(Note(kind="split-run-folder", message=message, job=job, ranks=sorted(made), path=path))
    return notes
