"""What `distlab shell` and the lab that holds a cluster tell each other."""

from __future__ import annotations

from distlab.protocol.message import Message, kinds_in


class OpenShell(Message):
    node: str
    argv: list[str]
    size: list[int] | None
    term: str


class Resize(Message):
    size: list[int]


class ShellData(Message):
    """Keys one way, and output the other. Keys without a payload are the end of the input."""

    payload: bytes = b""


class ShellEnded(Message):
    status: int


KINDS = kinds_in((OpenShell, Resize, ShellData, ShellEnded), Message)
