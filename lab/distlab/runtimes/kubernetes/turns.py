"""Lets one user's runs take turns where the namespace has no room for them all."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import time
from collections.abc import Callable
from typing import TypeVar

from distlab.base.caller import Caller
from distlab.base.words import counted
from distlab.runtimes.kubernetes.api import Api
from distlab.runtimes.kubernetes.lease import own_runs
from distlab.runtimes.kubernetes.pods import NoRoom, OverQuota
from distlab.runtimes.scratch import own_root

Value = TypeVar("Value")
_LONGEST_WAIT_S, _LOOK_EVERY_S = 1800, 1.0
# Pods that were just deleted count against a quota for a moment more.
_QUOTA_LAG_S = 10.0


def in_turn(attempt: Callable[[], Value], api: Api, caller: Caller, tell: Callable[[str], None]) -> Value:
    """Raises NoRoom once no other run could make any. Who waits holds no pod, so two never wait for each other."""
    began = time.monotonic()
    try:
        return attempt()
    except NoRoom as error:
        lack = error
    if not (isinstance(lack, OverQuota) or _live_runs(api)) or not (root := own_root(caller, True)):
        raise lack
    name = hashlib.sha256(f"{api.settings.host} {api.namespace}".encode()).hexdigest()[:16]

    def pause(behind: str) -> None:
        if time.monotonic() - began > _LONGEST_WAIT_S:
            raise lack
        tell(f"waiting for room in the namespace, behind {behind}")
        time.sleep(_LOOK_EVERY_S)

    with (root / f"turn-{name}").open("a") as lock:
        while not _has_locked(lock.fileno()):
            pause("another run that waits")
        alone_since = None
        while True:
            others = _live_runs(api)
            try:
                return attempt()
            except NoRoom as error:
                lack = error
            alone_since = None if others else alone_since or time.monotonic()
            if alone_since and (not isinstance(lack, OverQuota) or time.monotonic() - alone_since > _QUOTA_LAG_S):
                raise lack
            pause(counted(len(others), "run") if others else "pods that are ending")
            while others and others <= _live_runs(api):
                pause(counted(len(others), "run"))


def _live_runs(api: Api) -> set[str]:
    return {name for name, is_alive in own_runs(api).items() if is_alive}


def _has_locked(fd: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
