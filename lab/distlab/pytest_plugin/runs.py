"""Runs scenarios for the tests of one pytest process, and keeps what their reports should say."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import pytest

from distlab.base.errors import LabError
from distlab.history.result import Result
from distlab.lab.admission import admit
from distlab.lab.options import RunOptions
from distlab.lab.runner import Runner
from distlab.pytest_plugin import RECORDS, RUNS, keep_warm_seconds
from distlab.pytest_plugin.folders import new_folder
from distlab.report.text import printable
from distlab.runtimes.registry import SPREAD, is_spread
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides
from distlab.scenario.model.scenario import Scenario

Source = Literal["scenario", "fixture", "mark"]


class Runs:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self._lab = Runner(keep_warm_seconds(config))
        self._lock = threading.Lock()
        config.add_cleanup(self._lab.close)

    @classmethod
    def of(cls, config: pytest.Config) -> Runs:
        if RUNS not in config.stash:
            config.stash[RUNS] = cls(config)
        return config.stash[RUNS]

    def load(self, source: Any, base: Path | None = None, **options: Any) -> Scenario:
        scenario = load_scenario(source, Overrides.from_keywords(options), base=base)
        # A scenario that is warm already keeps its list of modules.
        if self.config.getoption("distlab_warm") and not scenario.warm and options.get("warm") is None:
            return load_scenario(source, Overrides.from_keywords({**options, "warm": True}), base=base)
        return scenario

    def run(self, scenario: Scenario, options: RunOptions, nodeid: str) -> Result:
        """Waits for room on the machine first. What `options` leaves open comes from pytest's command line."""
        runtime = options.runtime or self.config.getoption("distlab_runtime")
        seed = self.config.getoption("distlab_seed") if options.seed is None else options.seed
        if self.config.getoption("capture", None) == "no" and not hasattr(self.config, "workerinput"):
            from distlab.interactive.sessions import Sessions

            # Only now is the terminal free for a rank's `breakpoint()`.
            options = dataclasses.replace(options, attend=Sessions(options.progress).attend)
        if is_spread(runtime, options.caller):
            # The run itself says why a runtime cannot be used.
            with contextlib.suppress(LabError):
                self._lab.pool.runtime(SPREAD, options.caller, self._say)
        with admit(scenario, options.caller, runtime, self._say):
            out = options.out or new_folder(self.config, nodeid)
            try:
                return self._lab.run(scenario, dataclasses.replace(options, runtime=runtime, seed=seed, out=out))
            finally:
                if not options.out and not any(out.iterdir()):
                    out.rmdir()

    @contextlib.contextmanager
    def terminal(self) -> Iterator[Any]:
        """pytest's terminal, with nothing captured meanwhile. None where there is none to write to."""
        terminal = self.config.pluginmanager.get_plugin("terminalreporter")
        capture = self.config.pluginmanager.get_plugin("capturemanager")
        is_ours = threading.current_thread() is threading.main_thread() and not hasattr(self.config, "workerinput")
        with capture.global_and_fixture_disabled() if capture and is_ours else contextlib.nullcontext():
            yield terminal if is_ours else None

    def _say(self, text: str) -> None:
        with self.terminal() as terminal:
            if terminal:
                terminal.write(f"\ndistlab: {text}\n", flush=True, yellow=True)

    def record(self, item: pytest.Item, scenario: Scenario, result: Result, source: Source) -> None:
        """Puts a run in the item's next report, as plain values, and in its JUnit properties."""
        facts = {"verdict": result.verdict, "runtime": result.runtime, "seed": result.seed, "folder": result.folder}
        properties = [(key, str(value)) for key, value in facts.items() if value is not None]
        properties += [("finding", f"{finding.kind}: {finding.message}") for finding in result.findings]
        properties += [("reason", reason) for reason in result.reasons]
        # Relative, since a remote worker has the checkout at another path.
        project = os.path.relpath(scenario.project, self.config.rootpath.resolve())
        record = {"result": result.model_dump(mode="json"), "project": project, "source": source}
        with self._lock:
            item.user_properties += [(f"distlab.{key}", printable(value)) for key, value in properties]
            item.stash.setdefault(RECORDS, []).append(record)
