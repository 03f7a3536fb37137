"""The trigger `writing`: holds a thread in a save, with the file as a kill at that moment would leave it.

How long a file will be is known only when it is closed or renamed into place. So the thread is held there, and the
file is cut back. If the process lives to go on, the rest is put back first.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import stat
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable
from typing import Any

from distlab.agent.linux import kernel
from distlab.agent.loop import Loop
from distlab.agent.process.table import NodeProcess
from distlab.agent.process.tracer import HOLD, RESULT, STACK, Routine, Syscall, Thread, Tracer
from distlab.protocol.events import SaveHeld
from distlab.protocol.requests import HoldSaves

_LOOK_AGAIN_S = 0.02


class _Watch:
    def __init__(self, request: HoldSaves) -> None:
        self.request = request
        self.matches = re.compile(request.paths, re.DOTALL).match
        self.counts = Counter[int | None]()
        self.reserved: set[str] = set()
        """Files that were made empty, as `mkstemp` does. Opening one goes on with the same save."""
        self.open: dict[tuple[NodeProcess, str], bool] = {}
        """The saves to hold at their close, and whether each made a new file."""

    def hears(self, process: NodeProcess) -> bool:
        is_meant = process.job == self.request.job and self.request.rank in (None, process.owning_rank)
        return is_meant and not process.is_launchers

    def is_next(self, process: NodeProcess) -> bool:
        return self.counts[process.owning_rank] + 1 == self.request.count


class _Cut:
    """A file without its end, which is kept aside."""

    def __init__(self, path: str, part: float) -> None:
        self._fd, self._end = os.open(path, os.O_RDWR | os.O_NOFOLLOW), kernel.memory_file("end of a save")
        self.size = os.fstat(self._fd).st_size
        self.written = min(int(self.size * part), max(self.size - 1, 0))
        _copy(self._fd, self.written, self._end)
        os.ftruncate(self._fd, self.written)

    def undo(self) -> None:
        os.lseek(self._fd, self.written, os.SEEK_SET)
        _copy(self._end, 0, self._fd)

    def close(self) -> None:
        os.close(self._fd)
        os.close(self._end)


def _copy(source: int, offset: int, target: int) -> None:
    while data := os.pread(source, 1 << 22, offset):
        offset += os.write(target, data)


class SaveWatch:
    def __init__(self, loop: Loop, tracer: Tracer, names_of: Callable[[str], list[str]]) -> None:
        self._loop, self._tracer, self._names_of = loop, tracer, names_of
        self._watches: dict[int, _Watch] = {}
        self._held: dict[Thread, _Watch] = {}
        self._last_changed: dict[NodeProcess, str] = {}

    def add(self, request: HoldSaves) -> None:
        self._watches[request.watch] = _Watch(request)

    def release(self, number: int) -> None:
        watch = self._watches.pop(number, None)
        for thread in [thread for thread, each in self._held.items() if each is watch]:
            self._let_go(thread)

    def _let_go(self, thread: Thread) -> None:
        """The file of a paused process stays as it is."""
        if thread in self._held and thread.process.is_paused:
            self._loop.later(_LOOK_AGAIN_S, lambda: self._let_go(thread))
        elif thread in self._held:
            self._tracer.release(thread)

    def _matching(self, process: NodeProcess, paths: Iterable[str]) -> list[_Watch]:
        watches = [each for each in self._watches.values() if each.hears(process)]
        names = [name for path in paths for name in self._names_of(path)] if watches else []
        return [each for each in watches if any(map(each.matches, names))]

    def changed(self, process: NodeProcess, path: str) -> None:
        if self._watches:
            self._last_changed[process] = path

    def _saving(self, call: Syscall, path: str, flags: int) -> list[_Watch]:
        """The watches for which an open begins a save."""
        is_new = flags & os.O_CREAT and not flags & os.O_APPEND and not os.path.lexists(path)
        return self._matching(call.process, [path]) if flags & os.O_TRUNC or is_new else []

    def around_open(self, call: Syscall, path: str, flags: int) -> Generator[Any, Any, int]:
        """Lets an open run, and returns its result."""
        watches = self._saving(call, path, flags) if self._watches else []
        for watch in watches:
            if watch.request.part == 0 and watch.is_next(call.process) and path not in watch.reserved:
                yield from self._hold(call, watch, SaveHeld(path=path))
        fd: int = yield RESULT
        for watch in watches if fd >= 0 else ():
            watch.counts[call.process.owning_rank] += path not in watch.reserved
            watch.reserved.discard(path)
            if flags & os.O_EXCL or watch.counts[call.process.owning_rank] == watch.request.count:
                watch.open[call.process, path] = bool(flags & os.O_EXCL)
        return fd

    def on_close(self, call: Syscall) -> Routine | None:
        if not any(process is call.process for watch in self._watches.values() for process, _ in watch.open):
            return None
        path = kernel.link_target(f"/proc/{call.thread.tid}/fd/{call.integer(call.name != 'close')}") or ""
        watches = [each for each in self._watches.values() if (call.process, path) in each.open]
        return self._close(call, path, watches) if watches and _descriptors(call.thread.tid, path) == 1 else None

    def _close(self, call: Syscall, path: str, watches: list[_Watch]) -> Routine:
        for watch in watches:
            if watch.open.pop((call.process, path)) and not _size(path):
                watch.reserved.add(path)
        rank = call.process.owning_rank
        due = [x for x in watches if x.request.part and x.counts[rank] == x.request.count and path not in x.reserved]
        if due:
            yield RESULT
            stack = yield STACK
            for watch in due:
                event = SaveHeld(path=path, size=_size(path), stack=stack)
                yield from self._hold(call, watch, event, cut=path if watch.request.part < 1 else None)

    def around_rename(
        self, call: Syscall, origin: str, path: str, inside: Iterable[str]
    ) -> Generator[Any, Any, list[_Watch] | None]:
        """Lets a rename run. Returns the watches for `after_rename`, or None if it failed, and so saved nothing.

        `inside` are the files of a folder that is renamed.
        """
        process, below = call.process, ["", *inside]
        # A temporary file that matches too was counted when it was opened.
        counted = self._matching(process, (origin + each for each in below))
        watches = [x for x in self._matching(process, (path + each for each in below)) if x not in counted]
        if watches and _mount_of(origin) != _mount_of(path):
            # It will fail. `shutil.move` then copies the file, and that is the save.
            watches = []
        due = [each for each in watches if each.is_next(process)]
        for watch in watches:
            watch.counts[process.owning_rank] += 1
        for watch in (each for each in due if each.request.part < 1):
            # If the process has changed other files since, no kill could leave those with this one unfinished.
            can_cut = watch.request.part > 0 and self._last_changed.get(process) == origin
            event = SaveHeld(path=path, origin=origin, size=_size(origin))
            yield from self._hold(call, watch, event, cut=origin if can_cut else None)
        if (yield RESULT) != 0:
            for watch in watches:
                watch.counts[process.owning_rank] -= 1
            return None
        return [each for each in due if each.request.part == 1]

    def after_rename(self, call: Syscall, origin: str, path: str, watches: list[_Watch], stack: Any) -> Routine:
        for watch in watches:
            event = SaveHeld(path=path, origin=origin, size=_size(path), stack=stack)
            yield from self._hold(call, watch, event)

    def _hold(self, call: Syscall, watch: _Watch, event: SaveHeld, cut: str | None = None) -> Routine:
        request, thread = watch.request, call.thread
        if request.watch not in self._watches:
            return
        shortened = None
        with contextlib.suppress(OSError):
            shortened = _Cut(cut, request.part) if cut else None
        event.process, event.watch, event.count, event.part = (
            call.process.id,
            request.watch,
            request.count,
            request.part,
        )
        event.written = shortened.written if shortened else event.size
        event.is_main_thread = thread.tid == call.process.pid
        self._loop.emit(event)
        self._held[thread] = watch
        try:
            yield HOLD
            call.time = time.monotonic()
            if shortened and not call.process.is_dying:
                with contextlib.suppress(OSError):
                    shortened.undo()
            if call.process.is_dying:
                # Were it let go, it would still make the call at which it stands.
                os.kill(call.process.pid, signal.SIGKILL)
                yield HOLD
        finally:
            del self._held[thread]
            if shortened:
                shortened.close()


def _size(path: str) -> int:
    try:
        status = os.lstat(path)
    except OSError:
        return 0
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


def _mount_of(path: str) -> str | None:
    """That of its folder. Two mounts may have one device."""
    try:
        fd = os.open(os.path.dirname(path), os.O_PATH)
    except OSError:
        return None
    try:
        with contextlib.suppress(OSError), open(f"/proc/self/fdinfo/{fd}") as info:
            return next((line for line in info if line.startswith("mnt_id")), None)
        return None
    finally:
        os.close(fd)


def _descriptors(task: int, path: str) -> int:
    folder = f"/proc/{task}/fd"
    try:
        return sum(kernel.link_target(f"{folder}/{fd}") == path for fd in os.listdir(folder))
    except OSError:
        return 0
