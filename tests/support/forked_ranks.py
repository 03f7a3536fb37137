"""Runs many small distributed cases for the price of one `import torch`, by forking their ranks.

A program defines `case_*` functions and calls `main`. Each rank's events and error are kept.
"""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

import distlab
from distlab.probe import channel
from support.sharing import once

TESTS = Path(__file__).parents[1]
PROGRAMS = TESTS / "probe" / "programs"
CASE_LIMIT_S = 240


@dataclass
class Rank:
    events: list[dict]
    error: str | None
    traceback: str
    stack: list


def case_names(program):
    lines = (PROGRAMS / program).read_text().splitlines()
    return [line.removeprefix("def case_").partition("(")[0] for line in lines if line.startswith("def case_")]


def run_cases(program, tmp_path_factory):
    """Each case's ranks, by the case's name."""
    folder = Path(once(tmp_path_factory, Path(program).stem, lambda folder: _run_program(program, folder)))
    return {name: _read_case(folder / name) for name in case_names(program)}


def run_case(program, name, folder):
    _run_program(program, folder, name)
    return _read_case(folder / name)


def _read_case(folder):
    return [_read_rank(each) for each in sorted(folder.glob("*.events"))]


def _run_program(program, folder, *names):
    folder.mkdir(exist_ok=True)
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    path = os.pathsep.join([str(TESTS), str(Path(distlab.__file__).parents[1])])
    env.update(PYTHONPATH=path, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
    argv = [sys.executable, PROGRAMS / program, *names]
    done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return str(folder)


def _read_rank(path):
    result = path.with_suffix(".result")
    error, trace, stack = json.loads(result.read_text()) if result.exists() else ("the rank died or hung", "", [])
    return Rank([json.loads(line) for line in path.read_text().splitlines()], error, trace, stack)


def ranks(count):
    def mark(case):
        case.ranks = count
        return case

    return mark


_events = None


def _keep(*messages):
    for message in messages:
        print(json.dumps({"event": message.TAG, **message.fields()}), file=_events, flush=True)


def capture_events():
    channel.send = _keep


def leave_group():
    """As a rank does in the lab. Without the rest, gloo now and then freezes here."""
    from distlab.probe.torch.observer import let_workers_rest

    let_workers_rest()
    sys.modules["torch.distributed"].destroy_process_group()


def main(namespace, prepare=lambda: None):
    for name, case in namespace.items():
        if name.startswith("case_") and (len(sys.argv) == 1 or name[5:] in sys.argv):
            folder = Path(name.removeprefix("case_")).absolute()
            folder.mkdir(exist_ok=True)
            world = getattr(case, "ranks", 1)
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            fork = multiprocessing.get_context("fork")
            children = [
                fork.Process(target=_run_rank, args=(case, prepare, folder, rank, world, port)) for rank in range(world)
            ]
            for child in children:
                child.start()
            for child in children:
                child.join(CASE_LIMIT_S)
                child.kill()


def _run_rank(case, prepare, folder, rank, world, port):
    global _events
    os.chdir(folder)
    _events = open(f"{rank}.events", "w")  # noqa: SIM115 - events are sent until the process ends
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    result = [None, "", []]
    try:
        prepare()
        case(rank)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        stack = channel.traceback_stack(error.__traceback__)
        result = [f"{type(error).__name__}: {error}", traceback.format_exc(), stack]
    Path(f"{rank}.result").write_text(json.dumps(result))
