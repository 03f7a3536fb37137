"""What an agent and a warm interpreter tell each other."""

from __future__ import annotations

import marshal
from typing import TypedDict, TypeVar

from distlab.protocol.message import Message, build, kinds_in
from distlab.protocol.probe_channel import MARSHAL_VERSION
from distlab.protocol.requests import Lesson, User

SomeMessage = TypeVar("SomeMessage", bound=Message)


class Enter(Message):
    """Asks a template for a fork that serves an agent. Comes with that fork's socket."""

    user: User | None
    """For a template that is outside the node, which then also gets a pidfd of the agent."""
    lesson: Lesson | None = None


class Ready(Message):
    """That fork's first words. The fields are those of a `LessonTaken`."""

    safe: dict[str, list[str]] = {}
    read: list[str] = []
    left_cold: dict[str, str] = {}


class Legacy(TypedDict):
    """A process that a fork takes over from. The other fields are those of a `TakeOver`."""

    pid: int
    fds: list[int]
    ignored: list[int]
    umask: int


class Fork(Message):
    """Asks for a fork that runs a command. Comes with a pipe that says when it may start, and its output pipe."""

    job: str
    argv: list[str]
    env: dict[str, str]
    cwd: str
    seccomp: bytes = b""
    legacy: Legacy | None = None
    """With this, its descriptors come in place of the output pipe."""


class Forked(Message):
    pid: int | None = None
    why_not: str | None = None
    """Why a fork would not be the same as a new interpreter."""
    outdated: list[str] = []
    """Learned modules that do not fit the command. An interpreter with no lesson may do."""
    remarks: list[str] = []


def pack(message: Message) -> bytes:
    return marshal.dumps((message.TAG, message.fields()), MARSHAL_VERSION)


def unpack(data: bytes, expected: type[SomeMessage]) -> SomeMessage:
    tag, fields = marshal.loads(data)
    return build(kinds_in((Enter, Ready, Fork, Forked), expected), tag, fields)
