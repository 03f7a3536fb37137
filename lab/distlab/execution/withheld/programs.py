"""A program on the caller's PATH, or the repository that git looks for."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator
from pathlib import Path

from distlab.execution.withheld.failure import Failure, Lack
from distlab.execution.withheld.sight import Sight
from distlab.execution.withheld.trail import Trail, answers_at
from distlab.execution.withheld.user_code import Code, read_source, text_of
from distlab.history.roster import Process

# What the shells, `env` and the lab's own agent say.
_NO_PROGRAM = re.compile(r"([\w.+-]+)\W?: (?:(?:command )?not found|No such file or directory)$")
_NOT_FOUND_STATUS = 127
# What GitPython, pygit2, dulwich and setuptools-scm raise.
_NO_REPOSITORY = re.compile(
    r"^(InvalidGitRepositoryError|NotGitRepository):|^GitError: Repository not found|setuptools-scm was unable", re.M
)
_GIT_STATUSES = (128, 129)
_NEEDS_NO_REPOSITORY = {"clone", "init", "ls-remote"}


def lacked_program(failure: Failure, sight: Sight) -> Lack | None:
    """An image takes the place of the caller's programs, so what it lacks is the image's own fault."""
    for name in () if sight.has_image else _wanted_programs(failure):
        if "/" not in name and (path := sight.caller.which(name)) and (cure := sight.cure(os.path.normpath(path))):
            return Lack(f"the program {name}", cure)
    return None


def _wanted_programs(failure: Failure) -> Iterator[str]:
    raised = failure.raised
    if raised and raised.filename and any(frame[2] in ("_execute_child", "_execvpe") for frame in raised.stack):
        yield raised.filename
    if f"exit status {_NOT_FOUND_STATUS}" in failure.text or (
        failure.has_exited and failure.status == _NOT_FOUND_STATUS
    ):
        yield from (found[1] for line in failure.lines if (found := _NO_PROGRAM.search(line)))
        yield from re.findall(r"Command '\W*([\w.+-]+)", failure.text)
    misses = failure.misses("program")
    code = Code(failure, [each.stack for each in misses])
    for miss in misses:
        trail = Trail(code, answers_at(code, miss.stack, miss.name))
        if trail.decided_the_stop() or trail.was_used_as_none():
            yield miss.name
    for child in failure.family:
        command = child.argv[2].split()[:1] if child.argv[1:2] == ["-c"] and child.argv[2:] else []
        if command and child.exit and child.exit.status == _NOT_FOUND_STATUS and _follows(code, command[0]):
            yield command[0]


def lacked_repository(failure: Failure, sight: Sight) -> Lack | None:
    if not (_NO_REPOSITORY.search(failure.text) or _failed_with_git(failure)):
        return None
    project = Path(sight.project)
    entry = next((each / ".git" for each in (project, *project.parents) if (each / ".git").exists()), None)
    if entry is None:
        return None
    thing = f"the git repository {entry}"
    if entry.parent == project and (cure := sight.cure(str(entry))):
        return Lack(thing, cure)
    lacking = [each for each in (str(entry.parent), _real_repository(entry)) if each and not sight.is_given(each)]
    return Lack(thing, sight.mounting(*lacking)) if lacking else None


def _real_repository(entry: Path) -> str | None:
    """In a worktree or a submodule, `.git` is a file that names a folder in another checkout's."""
    named = re.match(r"gitdir: (.*)", read_source(str(entry)))
    folder = os.path.normpath(entry.parent / named[1]) if named else None
    return folder and re.sub(r"/worktrees/[^/]+$", "", folder)


def _is_failed_git(process: Process) -> bool:
    is_git = (
        process.argv and os.path.basename(process.argv[0]) == "git" and _NEEDS_NO_REPOSITORY.isdisjoint(process.argv)
    )
    return bool(is_git and process.exit and process.exit.status in _GIT_STATUSES)


def _failed_with_git(failure: Failure) -> bool:
    gits = [each for each in failure.family if _is_failed_git(each) and each.started <= failure.time]
    if not gits:
        return False
    if failure.has_exited and failure.status in _GIT_STATUSES:
        return True
    if re.search(r"^(GitCommandError|CalledProcessError): .*\bgit\b|fatal: not a git repository", failure.text, re.M):
        # git's complaint may be the last thing printed before an exit that has another cause.
        return failure.raised is not None or _follows(Code(failure, []), "git")
    return _follows(Code(failure, []), "git")


def _follows(code: Code, program: str) -> bool:
    """Whether the job failed on the status or the output of a program that did fail."""
    commands: list[ast.AST] = [each for each in code.nodes if (text_of(each) or "").split()[:1] == [program]]
    trail = Trail(code, commands)
    return trail.decided_the_stop() or trail.was_used_as_empty() or trail.was_used_as_none()
