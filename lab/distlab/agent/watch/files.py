"""Turns the system calls that change files into events, whichever language made them."""

from __future__ import annotations

import errno
import marshal
import os
import re
import shutil
import stat
from collections import Counter
from collections.abc import Callable, Generator
from typing import Any

from distlab.agent.linux import kernel, ptrace
from distlab.agent.linux.syscalls import WRITE_FLAGS
from distlab.agent.loop import Loop
from distlab.agent.process.table import NodeProcess
from distlab.agent.process.tracer import RESULT, STACK, Routine, Syscall, Tracer
from distlab.agent.watch.in_place import Appends, Updates
from distlab.agent.watch.locks import LockWatch
from distlab.agent.watch.open_files import OpenFiles
from distlab.agent.watch.own_opens import OwnOpens
from distlab.agent.watch.paths import PathResolver
from distlab.agent.watch.saves import SaveWatch
from distlab.agent.watch.slow_disk import SlowDisk
from distlab.protocol.codes import Change
from distlab.protocol.events import FileChanged
from distlab.protocol.node_paths import is_on_disk, names_of
from distlab.protocol.probe_channel import OwnOpen, WroteToMapping
from distlab.protocol.reports import FilesOpened
from distlab.protocol.requests import WatchSettings

_AT_REMOVEDIR = 0x200
_STACKS_PER_SHAPE, _STACKS_PER_PROCESS, _STACKS_ELSEWHERE = 8, 1000, 50
_DIGITS = re.compile(r"\d+")
# Where each call has its paths, as (folder descriptor, name) by argument number.
_PATHS: dict[str, tuple[tuple[int | None, int], ...]] = {
    **dict.fromkeys(("open", "creat", "truncate", "unlink", "rmdir", "mkdir"), ((None, 0),)),
    **dict.fromkeys(("openat", "openat2", "unlinkat", "mkdirat"), ((0, 1),)),
    **dict.fromkeys(("renameat", "renameat2", "linkat"), ((0, 1), (2, 3))),
    **dict.fromkeys(("rename", "link"), ((None, 0), (None, 1))),
    "symlink": ((None, 1),),
    "symlinkat": ((1, 2),),
}
# The argument that holds the descriptor written to. These stop only in a run that fills a disk.
_WRITES = {
    **dict.fromkeys(("write", "writev", "pwrite64", "pwritev", "pwritev2", "fallocate", "sendfile"), 0),
    "copy_file_range": 2,
}


def _stat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (OSError, ValueError):
        return None


class FileWatch:
    def __init__(
        self, loop: Loop, checked_paths: str, settings: WatchSettings, locks: LockWatch, tracer: Tracer
    ) -> None:
        self._loop = loop
        self._locks = locks
        self._tracer = tracer
        self._own_opens = OwnOpens(loop, self._on_own_opens)
        locks.on_locking = self._own_opens.forbid
        self._paths = PathResolver(loop)
        self._open_files = OpenFiles(loop, self._emit)
        self._appends: list[Appends] = []
        self._checked = re.compile(checked_paths, re.DOTALL)
        self.slow_disk = SlowDisk(loop, settings)
        self._can_fill = settings.get("can_fill_disk", False)
        self._can_hold_saves = settings.get("can_hold_saves", False)
        self.saves = SaveWatch(loop, tracer, lambda path: names_of(path, self._paths.links))
        self._stacks_taken: Counter[object] = Counter()
        self.is_full = self.is_on_nfs = False
        self.written: dict[str, None] = {}
        self.folders_made: dict[str, None] = {}
        self.has_changed_old_files = False

    def watchers(self) -> dict[str, Callable[[Syscall], Routine | None]]:
        watchers: dict[str, Callable[[Syscall], Routine | None]] = dict.fromkeys(_PATHS, self._on_path_call)
        if self._can_fill:
            watchers.update(dict.fromkeys(_WRITES, self._on_write))
        if self._can_hold_saves:
            # A shell ends a redirection by putting another descriptor in its place.
            watchers.update(dict.fromkeys(("close", "dup2", "dup3"), self.saves.on_close))
        return watchers

    def _is_checked(self, path: str) -> bool:
        return any(map(self._checked.match, names_of(path, self._paths.links)))

    def _on_path_call(self, call: Syscall) -> Routine | None:
        paths = [self._paths.resolve(call, folder, name) for folder, name in _PATHS[call.name]]
        if not is_on_disk(paths[-1]):
            return None
        self._own_opens.hear_all()
        if call.name in ("unlink", "unlinkat", "rmdir"):
            return self._remove(call, paths[0])
        if call.name.startswith("rename"):
            return self._rename(call, *paths)
        if call.name.startswith("open") or call.name == "creat":
            return self._open(call, paths[0])
        if call.name == "truncate":
            return self._make(call, self._paths.follow(paths[0]), "overwrite")
        return self._make(call, paths[-1], "mkdir" if call.name.startswith("mkdir") else "create", *paths[:-1])

    def _open(self, call: Syscall, path: str) -> Routine:
        if call.name == "openat2":
            flags = int.from_bytes(call.process.read(call.arguments[2], 4), "little")
        else:
            flags = os.O_CREAT | os.O_TRUNC if call.name == "creat" else call.integer(1 + (call.name == "openat"))
        if not flags & WRITE_FLAGS:
            return
        before = _stat(path)
        if before and stat.S_ISLNK(before.st_mode):
            if not is_on_disk(path := self._paths.follow(path)):
                return
            before = _stat(path)
        if self.slow_disk.ranks:
            yield from self._delay(call, path)
            before = _stat(path)
        if before and not stat.S_ISREG(before.st_mode):
            return
        if before is None and flags & os.O_CREAT and self._refuse_if_full(call):
            return
        if (fd := (yield from self.saves.around_open(call, path, flags))) < 0:
            return
        if flags & os.O_EXCL or flags & os.O_TRUNC:
            how: Change = "create" if flags & os.O_EXCL else "overwrite"
        else:
            how = "append" if flags & os.O_APPEND else "update"
        event = yield from self._describe(call, path, how, before)
        if self._own_opens.is_waiting(call.process) and self._locks.is_clear(call.process):
            self._own_opens.permit(call.process)
        if how in ("create", "overwrite") or not self._is_checked(path):
            self._emit(event)
            return
        # Opening a file for update is not yet writing to it.
        if before is None:
            self._emit(event.copy())
            event.existed = True
        if how == "append":
            appends = Appends(fd, call.process.pid, event, self._loop, self._locks, self._emit)
            self._appends = [*(each for each in self._appends if not each.is_settled), appends]
            call.thread.followers.append(appends)
            return
        try:
            file = self._open_files.add(call.process, event, f"/proc/{call.thread.tid}/fd/{fd}")
        except OSError:
            event.is_partly_seen = True
            self._emit(event)
        else:
            call.thread.followers.append(Updates(fd, file, self._open_files, self._locks))

    def take_own_opens(self, process: NodeProcess, fds: list[int]) -> None:
        """Closing the line tells a process that it need not, or that this run disturbs writes and so must stop them."""
        disturbs_writes = self.slow_disk.ranks or self._can_fill or self._can_hold_saves or self.is_on_nfs
        if len(fds) == 2 and self._tracer.follows(process) and not disturbs_writes:
            self._own_opens.add(process, fds)
        else:
            for fd in fds:
                os.close(fd)

    def _on_own_opens(self, process: NodeProcess, opens: list[OwnOpen]) -> None:
        batch = FilesOpened(process=process.id, files=[])
        for time, path, flags, size, thread, stack in opens:
            if is_on_disk(path):
                how: Change = "create" if flags & os.O_EXCL else "overwrite"
                frames = marshal.loads(stack) if self._spend_a_stack(process, path, how) else []
                batch.files.append((time, path, how, size, 0 if thread == process.pid else thread, frames))
                self._note_written(path, size is not None)
        self._loop.send(batch)

    def on_mapped_write(self, process: NodeProcess, report: WroteToMapping) -> None:
        if self._is_checked(report.path):
            write = FileChanged(time=report.time, process=process.id, path=report.path, how="update", existed=True)
            write.ranges, write.has_read, write.stack = report.ranges, report.has_read, report.stack
            write.size, write.locks = report.ranges[-1][1], self._locks.last_known(process)
            self._open_files.wrote(write, process)

    def settle(self, process: NodeProcess | None = None) -> None:
        """Reports the writes that are still pending, of a process that has ended or of all."""
        self._own_opens.hear_all()
        if process:
            self._own_opens.remove(process)
        self._open_files.settle(process)
        for appends in self._appends:
            appends.look()

    def _make(self, call: Syscall, path: str, how: Change, origin: str | None = None) -> Routine:
        before = _stat(path)
        if how != "overwrite" and (before or self._refuse_if_full(call)):
            return
        if (yield RESULT) == 0:
            event = yield from self._describe(call, path, how, before)
            event.origin = origin or None
            self._emit(event)

    def _remove(self, call: Syscall, path: str) -> Routine:
        is_folder = call.name == "rmdir" or (call.name == "unlinkat" and call.integer(2) & _AT_REMOVEDIR)
        before = _stat(path)
        result = yield RESULT
        if result == 0 or (result == -errno.ENOENT and self._is_checked(path)):
            event = yield from self._describe(call, path, "rmdir" if is_folder else "remove", before)
            event.failed = result != 0
            self._emit(event)

    def _rename(self, call: Syscall, origin: str, path: str) -> Routine:
        yield from self._delay(call, path)
        before, moved = _stat(path), _stat(origin)
        inside = _files_below(origin) if moved and stat.S_ISDIR(moved.st_mode) else None
        if inside is not None:
            _make_movable(origin)
        held_after = (yield from self.saves.around_rename(call, origin, path, inside or ())) if moved else None
        if held_after is None or moved is None:
            return
        event = yield from self._describe(call, path, "rename", before)

        def emit(path: str, how: Change, size: int, existed: bool, origin: str | None = None) -> None:
            part = event.copy()
            part.path, part.how, part.size, part.existed, part.origin = path, how, size, existed, origin
            self._emit(part)

        if inside is not None:
            emit(origin, "rmdir", event.size, True)
            emit(path, "mkdir", event.size, event.existed)
        for below, size in {"": moved.st_size}.items() if inside is None else inside.items():
            if is_on_disk(origin):
                emit(origin + below, "move", size, True)
            emit(path + below, "rename", size, event.existed and inside is None, origin + below)
        yield from self.saves.after_rename(call, origin, path, held_after, event.stack)

    def _on_write(self, call: Syscall) -> None:
        link = f"/proc/{call.thread.tid}/fd/{call.integer(_WRITES[call.name])}"
        if self.is_full and is_on_disk(kernel.link_target(link) or ""):
            self._refuse_if_full(call)

    def _refuse_if_full(self, call: Syscall) -> bool:
        if self.is_full:
            ptrace.fail_call(call.thread.tid, errno.ENOSPC)
        return self.is_full

    def _delay(self, call: Syscall, path: str) -> Routine:
        if self.slow_disk.ranks and self._is_checked(path):
            yield from self.slow_disk.delay(call)

    def _describe(
        self, call: Syscall, path: str, how: Change, before: os.stat_result | None
    ) -> Generator[Any, Any, FileChanged]:
        """A generator that returns the event. It takes a stack while the budget for such paths lasts."""
        process = call.process
        event = FileChanged(time=call.time, process=process.id, path=path, how=how)
        self.saves.changed(process, path)
        event.existed, event.size = before is not None, before.st_size if before else 0
        event.locks = self._locks.held_at(call)
        event.thread = 0 if call.thread.tid == process.pid else call.thread.tid
        if process.is_probed and self._spend_a_stack(process, path, how):
            event.stack = yield STACK
        return event

    def _spend_a_stack(self, process: NodeProcess, path: str, how: Change) -> bool:
        taken, shape = self._stacks_taken, (process.id, how, _DIGITS.sub("0", path))
        if taken[shape] >= _STACKS_PER_SHAPE:
            return False
        is_checked = self._is_checked(path)
        budget, most = (process.id, is_checked), _STACKS_PER_PROCESS if is_checked else _STACKS_ELSEWHERE
        # Elsewhere, only a file that is overwritten can be in a finding, and libraries make many others.
        if not (is_checked or how == "overwrite") or taken[budget] >= most:
            return False
        taken.update((budget, shape))
        return True

    def _emit(self, event: FileChanged) -> None:
        path, how = event.path, event.how
        if how == "mkdir":
            self.folders_made[path] = None
        elif how == "rmdir":
            self.has_changed_old_files |= event.existed and path not in self.folders_made
        else:
            self._note_written(path, event.existed)
        self._loop.emit_one_of_many(event)

    def _note_written(self, path: str, existed: bool) -> None:
        self.has_changed_old_files |= existed and path not in self.written
        self.written[path] = None


def _files_below(folder: str) -> dict[str, int]:
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {path[len(folder) :]: status.st_size for path in paths if (status := _stat(path))}


def _make_movable(folder: str) -> None:
    """A rootless overlay cannot rename a folder of the caller's, but it can rename a copy."""
    aside = f"{folder}.distlab-moving"
    try:
        os.rename(folder, aside)
    except OSError as error:
        if error.errno != errno.EXDEV or os.path.ismount(folder):
            return
        try:
            shutil.move(folder, aside)
        except OSError:
            return
    os.rename(aside, folder)
