"""Follows a scenario's files from a thread of its own, and says when any has changed."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator

import watchfiles

from distlab.rerun.inputs import Inputs

# Changes count as one save until there is none for this long, or they have gone on for the longer time.
_QUIET_MS, _LONGEST_SAVE_MS = 10, 300
_POLL_MS = 300
_WAKE_S = 0.2


class Changes:
    def __init__(self, inputs: Inputs, tell: Callable[[str], None]) -> None:
        """Returns once no change can be missed."""
        self.inputs = inputs
        self._tell = tell
        self._is_closed = threading.Event()
        self._news = threading.Condition()
        self._paths: set[str] = set()
        self._looks = 0
        self._error: BaseException | None = None
        self._on_change: Callable[[], None] = lambda: None
        self._thread = threading.Thread(target=self._follow, name="distlab changes", daemon=True)
        self._thread.start()
        self._wait_for(lambda: self._looks > 0)

    def close(self) -> None:
        self._is_closed.set()
        self._thread.join()

    def take(self, on_change: Callable[[], None] = lambda: None) -> list[str]:
        """The paths that have changed since the last call. `on_change` is called for later ones."""
        with self._news:
            paths, self._paths, self._on_change = sorted(self._paths), set(), on_change
        return paths

    def wait(self) -> None:
        self._wait_for(lambda: bool(self._paths))

    def are_pending(self) -> bool:
        """Whether anything changed before this call. The look that is under way may have begun too early to say."""
        enough = self._looks + 2
        self._wait_for(lambda: bool(self._paths) or self._looks >= enough)
        return bool(self._paths)

    def _wait_for(self, is_so: Callable[[], bool]) -> None:
        with self._news:
            while not is_so():
                if self._error:
                    raise self._error
                # A signal may reach another thread, and then wakes no one.
                self._news.wait(_WAKE_S)

    def _follow(self) -> None:
        # An editor replaces a file, which a watch on the file itself would not survive.
        states = {path: _state_of(path) for path in (*self.inputs.files, *self.inputs.folders)}
        try:
            for paths in self._looks_at_folders():
                before, states = states, {path: _state_of(path) for path in states}
                paths |= {path for path in states if states[path] != before[path]}
                with self._news:
                    self._looks += 1
                    if paths:
                        self._paths |= paths
                        self._on_change()
                    self._news.notify_all()
        except BaseException as error:
            self._error = error

    def _looks_at_folders(self) -> Iterator[set[str]]:
        must_poll, missed = None, set[str]()
        while not self._is_closed.is_set():
            states = {path: _state_of(path) for path in self.inputs.folders}
            try:
                for changes in self._watch([path for path in states if states[path]], must_poll):
                    yield missed | {path for _, path in changes if self.inputs.holds(path)}
                    missed = set()
                    if any(_state_of(path) != state for path, state in states.items()):
                        break
            except (FileNotFoundError, RuntimeError):
                # A folder went as it was being entered, or a file's name is not UTF-8.
                self._is_closed.wait(_WAKE_S)
            except OSError as error:
                if must_poll:
                    raise
                must_poll = True
                self._tell(f"looking for changes every {_POLL_MS} ms, since the kernel cannot report them: {error}")
            missed = set(self.inputs.folders[:1]) if self._looks else set()

    def _watch(self, folders: list[str], must_poll: bool | None) -> Iterator[set[tuple[watchfiles.Change, str]]]:
        return watchfiles.watch(
            *folders,
            watch_filter=None,
            step=_QUIET_MS,
            debounce=_LONGEST_SAVE_MS,
            rust_timeout=_POLL_MS if must_poll else _QUIET_MS,
            yield_on_timeout=True,
            stop_event=self._is_closed,
            force_polling=must_poll,
            poll_delay_ms=_POLL_MS,
            ignore_permission_denied=True,
        )


def _state_of(path: str) -> tuple[int, ...]:
    """For a folder, only which one it is."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return (status.st_ino,) if os.path.isdir(path) else (status.st_ino, status.st_size, status.st_ctime_ns)
