"""What an agent and a warm interpreter tell each other."""

from __future__ import annotations

import marshal
from typing import TypeVar

from distlab.protocol.message import Message, build, kinds_in
from distlab.protocol.probe_channel import MARSHAL_VERSION
from distlab.protocol.requests import User

SomeMessage = TypeVar("SomeMessage", bound=Message)


class EnterNode(Message):
    """Asks a shared template for a fork that lives in the agent's node. Comes with that fork's socket and a pidfd."""

    user: User


class Fork(Message):
    """Asks for a fork that runs a command. Comes with its output pipe, and a pipe that says when it may start."""

    argv: list[str]
    env: dict[str, str]
    cwd: str
    seccomp: bytes


class Forked(Message):
    pid: int | None = None
    why_not: str | None = None
    """Why a fork would not be the same as a new interpreter."""
    remarks: list[str] = []


def pack(message: Message) -> bytes:
    return marshal.dumps((message.TAG, message.fields()), MARSHAL_VERSION)


def unpack(data: bytes, expected: type[SomeMessage]) -> SomeMessage:
    tag, fields = marshal.loads(data)
    return build(kinds_in((EnterNode, Fork, Forked), expected), tag, fields)
