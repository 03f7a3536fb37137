"""Follows every process of the node's jobs, and hands their trapped system calls to watchers.

A watcher is a generator. It starts while the thread is stopped before the call, and yields what it
needs next: RESULT to let the call run, STACK for the Python stack, a number of seconds to wait,
or HOLD to wait for `release`.
"""

from __future__ import annotations

import os
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

from distlab.agent.linux import kernel, ptrace, socket_table, syscalls
from distlab.agent.loop import Loop
from distlab.agent.process.stacks import StackFile
from distlab.agent.process.table import NodeProcess, ProcessTable, read_argv
from distlab.protocol.events import Executed
from distlab.protocol.stacks import STACK_SIGNAL

RESULT, STACK, HOLD = "result", "stack", "hold"
Routine = Generator[Any, Any, None]
_ALL_THREADS = 0x40000000
_CALL_STOP = signal.SIGTRAP | 0x80
_GROUP_STOPS = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_IGNORED_BY_DEFAULT = (signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH)
_STACK_PATIENCE_S = 5
_STOPS_PER_TURN = 200


class Follower:
    """Sees every call of a thread, and not only those that the filter traps."""

    def before(self, call: Syscall) -> None:
        """The call is about to run."""

    def follow(self, call: Syscall, result: int) -> bool:
        """The call has returned. False ends the following."""
        raise NotImplementedError

    def for_a_child(self) -> Follower | None:
        """A follower for a thread or a process that this thread has made."""
        return None


class Thread:
    def __init__(self, tid: int, process: NodeProcess) -> None:
        self.tid = tid
        self.process = process
        self.is_stopped = False
        """As far as the tracer has been told."""
        self.routine: Routine | None = None
        self.awaits: Any = None
        self.stack_signals_due = 0
        self.followers: list[Follower] = []
        self.followed_call: Syscall | None = None


class Syscall:
    __slots__ = ("arguments", "name", "process", "stack_pointer", "thread", "time")

    def __init__(self, thread: Thread, info: tuple[int, ...]) -> None:
        self.thread = thread
        self.process = thread.process
        self.stack_pointer = info[1]
        self.name = syscalls.NAMES.get(info[2], "")
        self.arguments = info[3:]
        self.time = time.monotonic()

    def integer(self, index: int) -> int:
        """An argument of C's type int, whose register may hold anything in its upper half."""
        value = self.arguments[index] & 0xFFFFFFFF
        return value - (value >> 31 << 32)


class Tracer:
    def __init__(self, loop: Loop, processes: ProcessTable) -> None:
        self._loop = loop
        self._processes = processes
        self._threads: dict[int, Thread] = {}
        self._stacks = StackFile()
        self._stack_queue: deque[Thread] = deque()
        self.watchers: dict[str, Callable[[Syscall], Routine | None]] = {}
        self.hold_signal: Callable[[NodeProcess, int, Callable[[], None]], bool] = lambda *_: False
        self.own_signals: dict[int, Callable[[Thread], Routine]] = {}
        """Signals by which the lab's own processes stop a thread. They are never delivered."""
        self.on_broken_pipe: Callable[[NodeProcess, int | None], None] = lambda *_: None
        """Gets the descriptor whose write raised SIGPIPE, where the kernel still shows it."""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        self._child_signals = kernel.signal_fd(signal.SIGCHLD)
        loop.watch(self._child_signals, self._on_child_signal)

    def seize(self, process: NodeProcess) -> None:
        ptrace.seize(process.pid)
        self._threads[process.pid] = Thread(process.pid, process)

    def follows(self, process: NodeProcess) -> bool:
        return process.pid in self._threads

    def take_stack(self, process: NodeProcess, deliver: Callable[[list[list[Any]]], None]) -> None:
        """The stack of a running main thread. This can interrupt its call, so it is for a job that is over."""

        def routine() -> Routine:
            deliver((yield STACK))

        thread = self._threads.get(process.pid)
        if thread is None or thread.awaits == HOLD:
            deliver([])
            return
        self._abandon_routine(thread)
        thread.routine = routine()
        self._advance(thread, None)

    def release(self, thread: Thread) -> None:
        if thread.awaits == HOLD:
            self._advance(thread, None)

    def _on_child_signal(self) -> None:
        try:
            os.read(self._child_signals, 128)
        except BlockingIOError:
            return
        self._reap()

    def _reap(self) -> None:
        for _ in range(_STOPS_PER_TURN):
            try:
                tid, status = os.waitpid(-1, os.WNOHANG | _ALL_THREADS)
            except ChildProcessError:
                return
            if tid == 0:
                return
            if os.WIFSTOPPED(status):
                self._on_stop(tid, status >> 16, os.WSTOPSIG(status))
            else:
                self._on_end(tid, os.waitstatus_to_exitcode(status))
        self._loop.later(0, self._reap)

    def _on_end(self, tid: int, status: int) -> None:
        self._forget_thread(tid)
        if process := self._processes.by_pid.get(tid):
            self._processes.exited(process, status)

    def _forget_thread(self, tid: int) -> None:
        if thread := self._threads.pop(tid, None):
            self._abandon_routine(thread)

    def _abandon_routine(self, thread: Thread) -> None:
        if thread.awaits == STACK:
            self._finish_stack(thread, [])
        if thread.routine is not None:
            thread.routine.close()
        thread.routine = thread.awaits = None

    def _meet(self, tid: int, parent: NodeProcess | None = None) -> Thread | None:
        """A new thread or process, whose own first stop can come before its parent's report of it."""
        status = kernel.read_status(tid)
        if not status or status["TracerPid"] == "0":
            return None
        process = self._processes.by_pid.get(int(status["Tgid"]))
        if process is None:
            parent = parent or self._processes.by_pid.get(int(status["PPid"]))
            if parent is None:
                # Its parent was killed in the middle of the fork, so it has run no code of its own.
                os.kill(tid, signal.SIGKILL)
                return None
            process = self._processes.add(tid, parent.job, parent)
            if parent.signalled_by == "lab" and not parent.alive:
                self._processes.signal([process], signal.SIGKILL)
        thread = self._threads[tid] = Thread(tid, process)
        return thread

    def _on_stop(self, tid: int, event: int, number: int) -> None:
        thread = self._threads.get(tid) or self._meet(tid)
        if thread is None:
            ptrace.resume(tid)
            return
        thread.is_stopped = True
        if event == ptrace.EVENT_SECCOMP:
            self._on_trap(thread)
        elif number == _CALL_STOP:
            self._on_call_stop(thread)
        elif event == ptrace.EVENT_STOP and number in _GROUP_STOPS:
            thread.is_stopped = False
            ptrace.resume(tid, ptrace.LISTEN)
        elif event == ptrace.EVENT_EXEC:
            self._on_exec(thread)
        elif event:
            if event != ptrace.EVENT_STOP:
                self._on_birth(thread, ptrace.event_message(tid))
            self._resume(thread)
        else:
            self._on_signal(thread, number)

    def _on_birth(self, parent: Thread, tid: int) -> None:
        if child := self._threads.get(tid) or self._meet(tid, parent.process):
            child.followers += filter(None, (follower.for_a_child() for follower in parent.followers))

    def _resume(self, thread: Thread, number: int = 0) -> None:
        # A running thread may stop at any moment, and resuming it then would swallow that stop and its signal.
        if not thread.is_stopped:
            return
        thread.is_stopped = False
        is_stepping = thread.awaits == RESULT or (thread.followers and thread.awaits != STACK)
        ptrace.resume(thread.tid, ptrace.TO_NEXT_CALL if is_stepping else ptrace.CONTINUE, number)

    def _on_trap(self, thread: Thread) -> None:
        self._loop.stay_alert()
        # A call made while a stack is being dumped is the dump's own.
        if thread.routine is None and (info := ptrace.syscall_info(thread.tid)):
            call = Syscall(thread, info)
            watcher = self.watchers.get(call.name)
            thread.routine = watcher(call) if watcher else None
            if thread.routine is not None:
                self._advance(thread, None)
                return
        self._resume(thread)

    def _on_call_stop(self, thread: Thread) -> None:
        self._loop.stay_alert()
        info = ptrace.syscall_info(thread.tid)
        if info is None:
            return
        if info[0] != ptrace.AT_EXIT:
            thread.followed_call = Syscall(thread, info)
            for follower in thread.followers:
                follower.before(thread.followed_call)
        else:
            if call := thread.followed_call:
                thread.followed_call = None
                thread.followers = [follower for follower in thread.followers if follower.follow(call, info[2])]
            if thread.awaits == RESULT:
                self._advance(thread, info[2])
                return
        self._resume(thread)

    def _advance(self, thread: Thread, value: Any) -> None:
        routine = thread.routine
        assert routine is not None
        try:
            thread.awaits = routine.send(value)
        except StopIteration:
            thread.routine = thread.awaits = None
        if thread.awaits == STACK:
            self._stack_queue.append(thread)
            if len(self._stack_queue) == 1:
                self._start_stack()
        elif isinstance(thread.awaits, (int, float)):
            self._loop.later(thread.awaits, lambda: self._advance(thread, None) if thread.routine is routine else None)
        elif thread.awaits != HOLD:
            self._resume(thread)

    def _start_stack(self) -> None:
        thread = self._stack_queue[0]
        routine = thread.routine
        can_dump = not thread.stack_signals_due and self._stacks.is_safe(thread.process, thread.tid)
        if not (can_dump and self._stacks.request(thread.process, thread.tid)):
            self._finish_stack(thread, [])
            return
        thread.stack_signals_due = 2
        self._resume(thread)
        # A thread that is paused just now must not keep the others waiting for the file.
        self._loop.later(
            _STACK_PATIENCE_S, lambda: self._finish_stack(thread, []) if thread.routine is routine else None
        )

    def _finish_stack(self, thread: Thread, stack: list[list[Any]]) -> None:
        was_dumping = self._stack_queue[0] is thread
        self._stack_queue.remove(thread)
        has_next = was_dumping and bool(self._stack_queue)
        self._advance(thread, stack)
        if has_next:
            self._start_stack()

    def _on_exec(self, thread: Thread) -> None:
        process = thread.process
        self._forget_thread(ptrace.event_message(thread.tid))
        self._forget_thread(thread.tid)
        self._threads[process.pid] = Thread(process.pid, process)
        process.is_probed = False
        process.forget_memory()
        self._loop.emit(Executed(process=process.id, argv=read_argv(process.pid)))
        ptrace.resume(process.pid)

    def _on_signal(self, thread: Thread, number: int) -> None:
        if number == STACK_SIGNAL and thread.stack_signals_due:
            thread.stack_signals_due -= 1
            is_awaited = thread.awaits == STACK and self._stack_queue[0] is thread
            if is_awaited and not thread.stack_signals_due:
                self._finish_stack(thread, self._stacks.read())
            else:
                is_wanted = is_awaited and self._stacks.is_safe(thread.process, thread.tid)
                self._resume(thread, number if is_wanted else 0)
            return
        if number in self.own_signals:
            self._on_own_signal(thread, self.own_signals[number](thread))
            return
        if number == signal.SIGPIPE:
            self.on_broken_pipe(thread.process, _first_argument(thread.tid))
        if number in _IGNORED_BY_DEFAULT or number == signal.SIGPIPE:
            ptrace.undo_interruption(thread.tid)
        if not self.hold_signal(thread.process, number, lambda: self._resume(thread, number)):
            self._resume(thread, number)

    def _on_own_signal(self, thread: Thread, routine: Routine) -> None:
        if thread.routine is None:
            thread.routine = routine
            self._advance(thread, None)
        else:
            # The thread is in the midst of another, so this one does without what it asks for.
            next(routine, None)
            routine.close()
            self._resume(thread)


def _first_argument(tid: int) -> int | None:
    """Of the call from which a stopped thread is returning. arm64 forgets the call before it delivers a signal."""
    try:
        with open(f"/proc/{tid}/syscall") as file:
            words = file.read().split()
    except OSError:
        return None
    return int(words[1], 16) & 0x7FFFFFFF if len(words) > 3 else None


def require_tracing() -> None:
    """Raises OSError unless this kernel lets the agent do all that watching takes."""
    pid = os.fork()
    if pid == 0:
        signal.pause()
        os._exit(0)
    try:
        ptrace.seize(pid)
        if kernel.can_copy_fds():
            os.close(kernel.copy_fd(pid, 0))
        else:
            for protocol in (socket.IPPROTO_TCP, socket.IPPROTO_UDP):
                socket_table.by_inode(protocol)
    except OSError as error:
        raise OSError(f"processes cannot be traced here ({error}); watching needs ptrace and Linux 5.8") from None
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
