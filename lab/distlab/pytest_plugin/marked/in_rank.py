"""A rank of a marked test: it asks the lab what to call, calls it, and tells how that went."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import inspect
import json
import os
import pickle
import pkgutil
import socket
import sys
import unittest
import warnings
from collections.abc import Callable
from typing import Any

import pytest

from distlab.probe import channel, exchanges
from distlab.protocol.reports import MarkedTestTunnel
from distlab.pytest_plugin.marked.fixtures.again import Fixtures
from distlab.pytest_plugin.marked.like_pytest import LikePytest, place_of
from distlab.pytest_plugin.marked.messages import GO, Group, PackedCall, RankOutcome
from distlab.pytest_plugin.marked.threads import Threads


def main() -> None:
    rank = int(os.environ["RANK"])
    awaited = int(os.environ["MASTER_PORT"]) if rank else None
    tunnel = socket.socket(fileno=channel.open_tunnel(MarkedTestTunnel(rank=rank, port=awaited)).detach())
    tunnel.settimeout(None)
    incoming = tunnel.makefile("rb")
    call, group = pickle.load(incoming)
    like_pytest, pid = LikePytest(call), os.getpid()
    fixtures: Fixtures | None = None
    threads = Threads(call)

    def tell(outcome: RankOutcome) -> bytes:
        """To leave at once would break the connections of ranks that are a moment behind, so the lab says when."""
        fields = dataclasses.asdict(outcome) | {"failed_fixtures": fixtures.failed if fixtures else {}}
        exchanges.report("marked test", "sent")
        tunnel.sendall(json.dumps(fields).encode() + b"\n")
        answer = incoming.read(1)
        exchanges.report("marked test", "received")
        return answer

    try:
        _prepare(call, like_pytest)
        fixtures = Fixtures(call, _holders(call), rank)
        if group:
            _join(group, (lambda: incoming.read(1)) if awaited else lambda: None)
        _call(fixtures.function, fixtures.set_up(), call)
        if os.getpid() != pid:
            return
        threads.raise_first()
        threads.disown_daemons()
        if tell(RankOutcome("passed")) == GO:
            fixtures.tear_down()
        threads.join()
    except pytest.xfail.Exception as error:
        tell(RankOutcome("xfailed", error.msg or ""))
    except (pytest.skip.Exception, unittest.SkipTest) as error:
        tell(RankOutcome("skipped", str(error), place=place_of(error)))
    except BaseException as error:
        if os.getpid() != pid:
            raise
        tell(outcome := like_pytest.describe(error, fixtures and fixtures.function))
        # The lab must see the exception, and pytest shows it.
        sys.excepthook = lambda *_: None
        if isinstance(error, SystemExit):
            raise SystemError(outcome.message) from None
        raise
    else:
        dist = sys.modules.get("torch.distributed")
        if dist and dist.is_initialized():
            dist.destroy_process_group()


def _prepare(call: PackedCall, like_pytest: LikePytest) -> None:
    # Replacing a stale cache file would count as a change to the project, and cost Docker its cluster.
    sys.dont_write_bytecode = True
    sys.path[:] = dict.fromkeys([*call.import_path, *filter(None, sys.path)])
    for name, value in call.variables.items():
        os.environ.setdefault(name, value)
    for folder in call.folders_to_make:
        os.makedirs(folder, exist_ok=True)
    if os.path.isdir(call.cwd):
        os.chdir(call.cwd)
    like_pytest.install()


def _holders(call: PackedCall) -> list[Any]:
    holders: list[Any] = [importlib.import_module(call.module)]
    for name in [*call.classes, call.function]:
        holders.append(getattr(holders[-1], name))
    return holders


def _join(group: Group, wait_for_rank_zero: Callable[[], object]) -> None:
    import torch
    import torch.distributed as dist

    if group.has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if not dist.is_initialized():
        wait_for_rank_zero()
        dist.init_process_group(group.backend)


def _call(function: Any, arguments: dict[str, Any], call: PackedCall) -> None:
    can_fail = any(action == "error" for action, *_ in call.warning_filters)
    with warnings.catch_warnings():
        for action, message, category, module, line in call.warning_filters:
            # To import a library only for its warning's class could take seconds.
            if can_fail or category.partition(":")[0] in sys.modules:
                with contextlib.suppress(ImportError, AttributeError, ValueError):
                    warnings.filterwarnings(action, message, pkgutil.resolve_name(category), module, line)  # type: ignore[arg-type]
        if inspect.iscoroutine(returned := function(**arguments)):
            importlib.import_module("asyncio").run(returned)
