"""A rank of a marked test: it asks the lab what to call, calls it, and tells how that went."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import json
import os
import pickle
import socket
import sys
import unittest
from typing import Any

import pytest

from distlab.probe import channel
from distlab.pytest_plugin.marked.like_pytest import LikePytest
from distlab.pytest_plugin.marked.messages import PURPOSE, Call, Outcome


def main() -> None:
    tunnel = socket.socket(fileno=channel.open_tunnel(PURPOSE, rank=int(os.environ["RANK"])).detach())
    tunnel.settimeout(None)
    with tunnel.makefile("rb") as incoming:
        call: Call = pickle.load(incoming)
    like_pytest, function, pid = LikePytest(call), None, os.getpid()
    outcome, failure = Outcome("passed"), None
    try:
        _prepare(call, like_pytest)
        function, arguments = _find_function(call)
        _join_group(call.backend)
        if inspect.iscoroutine(returned := function(**arguments)):
            importlib.import_module("asyncio").run(returned)
    except pytest.xfail.Exception as error:
        outcome = Outcome("xfailed", error.msg or "")
    except (pytest.skip.Exception, unittest.SkipTest) as error:
        outcome = Outcome("skipped", str(error))
    except BaseException as error:
        if os.getpid() != pid:
            raise
        outcome, failure = like_pytest.describe(error, function), error
    if os.getpid() == pid:
        tunnel.sendall(json.dumps(dataclasses.asdict(outcome)).encode() + b"\n")
        # To leave now would break the connections of ranks that are a moment behind, so the lab says when.
        tunnel.recv(1)
    if failure:
        # The lab must see the exception, and pytest shows it.
        sys.excepthook = lambda *_: None
        raise SystemError(outcome.message) if isinstance(failure, SystemExit) else failure
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized() and outcome.kind == "passed":
        dist.destroy_process_group()


def _prepare(call: Call, like_pytest: LikePytest) -> None:
    # Replacing a stale cache file would count as a change to the project, and cost Docker its cluster.
    sys.dont_write_bytecode = True
    sys.path[:] = dict.fromkeys([*call.import_path, *filter(None, sys.path)])
    for folder in call.folders_to_make:
        os.makedirs(folder, exist_ok=True)
    if os.path.isdir(call.cwd):
        os.chdir(call.cwd)
    like_pytest.install()


def _find_function(call: Call) -> tuple[Any, dict[str, Any]]:
    owner: Any = importlib.import_module(call.module)
    arguments, attributes = pickle.loads(call.values)
    for name in call.classes:
        owner = getattr(owner, name)
    if call.classes:
        owner = owner()
        vars(owner).update(attributes)
    return getattr(owner, call.function), arguments


def _join_group(backend: str | None) -> None:
    import torch
    import torch.distributed as dist

    has_gpus = torch.cuda.is_available()
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if not dist.is_initialized():
        dist.init_process_group(backend or ("cpu:gloo,cuda:nccl" if has_gpus else "gloo"))
