"""Runs scenarios for the tests of one pytest process, and keeps what their reports should say."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
import threading
from datetime import datetime
from pathlib import Path
from typing import Any

import pytest

from distlab.admission import admit
from distlab.history.result import Result
from distlab.pytest_plugin import RECORDS, RUNS
from distlab.report.text import printable
from distlab.runner import Lab, RunOptions
from distlab.scenario.loading import load_scenario
from distlab.scenario.model import Scenario
from distlab.scenario.overrides import Overrides


class Runs:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self._lab = Lab()
        self._lock = threading.Lock()
        config.add_cleanup(self._lab.close)

    @classmethod
    def of(cls, config: pytest.Config) -> Runs:
        if RUNS not in config.stash:
            config.stash[RUNS] = cls(config)
        return config.stash[RUNS]

    def load(self, source: Any, base: Path | None = None, **options: Any) -> Scenario:
        scenario = load_scenario(source, Overrides.from_options(**options), base=base)
        # A scenario that is warm already keeps its list of modules.
        if self.config.getoption("distlab_warm") and not scenario.warm and options.get("warm") is None:
            return load_scenario(source, Overrides.from_options(**{**options, "warm": True}), base=base)
        return scenario

    def run(self, scenario: Scenario, options: RunOptions, nodeid: str) -> Result:
        """Waits for room on the machine first. What `options` leaves open comes from pytest's command line."""
        runtime = options.runtime or self.config.getoption("distlab_runtime")
        seed = self.config.getoption("distlab_seed") if options.seed is None else options.seed
        with admit(scenario, self._say):
            out = options.out or self.new_folder(nodeid)
            try:
                return self._lab.run(scenario, dataclasses.replace(options, runtime=runtime, seed=seed, out=out))
            finally:
                if not options.out and not any(out.iterdir()):
                    out.rmdir()

    def _say(self, text: str) -> None:
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        capture = self.config.pluginmanager.get_plugin("capturemanager")
        if terminal and capture and threading.current_thread() is threading.main_thread():
            with capture.global_and_fixture_disabled():
                terminal.write(f"\ndistlab: {text}\n", flush=True, yellow=True)

    def new_folder(self, nodeid: str) -> Path:
        """An empty run folder that is named for a test."""
        start = self.config.invocation_params.dir
        name = re.sub(r"[^A-Za-z0-9_.]+", "-", nodeid)[-120:].strip("-.") or "run"
        # A remote worker's folders are sent home, and the option names a place there.
        chosen = None if is_remote(self.config) else self.config.getoption("distlab_out")
        if chosen:
            parent = start / os.path.expanduser(chosen)
        else:
            parent, name = start / ".distlab/runs", f"{datetime.now():%Y%m%d-%H%M%S}-{name}"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            if not chosen and not (ignore := parent.parent / ".gitignore").exists():
                ignore.write_text("*\n")
            for suffix in itertools.chain([""], (f"-{number}" for number in itertools.count(2))):
                with contextlib.suppress(FileExistsError):
                    (folder := parent / f"{name}{suffix}").mkdir()
                    break
        except OSError as error:
            message = f"cannot make a run folder in {parent}: {error.strerror}; choose a place with --distlab-out"
            raise pytest.fail.Exception(message, pytrace=False) from None
        return folder.resolve()

    def record(self, item: pytest.Item, scenario: Scenario, result: Result, *, is_the_test: bool = False) -> None:
        """Puts a run in the item's next report, as plain values, and in its JUnit properties."""
        facts = {"verdict": result.verdict, "runtime": result.runtime, "seed": result.seed, "folder": result.folder}
        properties = [(key, str(value)) for key, value in facts.items() if value is not None]
        properties += [("finding", f"{finding.kind}: {finding.message}") for finding in result.findings]
        properties += [("reason", reason) for reason in result.reasons]
        record = {"result": result.model_dump(mode="json"), "project": scenario.project, "is_the_test": is_the_test}
        with self._lock:
            item.user_properties += [(f"distlab.{key}", printable(value)) for key, value in properties]
            item.stash.setdefault(RECORDS, []).append(record)


def is_remote(config: pytest.Config) -> bool:
    return bool(getattr(config, "workerinput", {}).get("distlab_is_remote"))


def shown(path: Path, config: pytest.Config) -> str:
    """A path as one would type it where pytest was started."""
    start = config.invocation_params.dir
    return str(path.relative_to(start) if path.is_relative_to(start) else path)
