"""`distlab watch run` and `distlab watch audit`: the same run again after each change to its files."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from distlab.base.errors import LabError, ScenarioError
from distlab.base.words import counted
from distlab.cli import interrupts
from distlab.cli.live_view import Viewer
from distlab.cli.publishing import say, show_verdict, warn
from distlab.cli.stored import shown
from distlab.history.folder import RunFolder
from distlab.history.result import Result
from distlab.lab.batch import new_seed
from distlab.lab.options import RunOptions
from distlab.lab.runner import Runner, new_run_path
from distlab.protocol.ledger import loaded_files
from distlab.rerun.changes import Changes
from distlab.rerun.inputs import files_of_our_output, inputs_of
from distlab.rerun.news import News
from distlab.runtimes.scratch import remove_tree
from distlab.scenario.model.registry import installed_checks
from distlab.scenario.model.scenario import Scenario

_RUNS_KEPT = 20
_NEWS_SHOWN = 12
_DROPS_BEFORE_ADVICE = 5


@dataclasses.dataclass(kw_only=True)
class Watch:
    load: Callable[[], Scenario]
    file: Path | None
    """The scenario's own."""
    options: RunOptions
    keep_warm_s: float | None
    verbose: bool
    publish: Callable[[Scenario, Result], None]
    junit: Path | None

    def __post_init__(self) -> None:
        # With one seed, what changes between two verdicts is the edit.
        seed = new_seed() if self.options.seed is None and self.options.repeat == 1 else self.options.seed
        self.options = dataclasses.replace(self.options, seed=seed)
        self._out = self.options.out and self.options.caller.path(self.options.out)
        self._outputs = [*filter(None, (self._out, self.junit)), *files_of_our_output()]
        self._changes: Changes | None = None
        self._warm_lab: Runner | None = None
        self._news = News()
        self._folders: deque[Path] = deque()

    def run_until_interrupted(self, first: Scenario) -> NoReturn:
        if self._out:
            RunFolder.create(self._out)
        try:
            self._follow(first)
            self._run_on_each_change()
        finally:
            if self._warm_lab:
                self._warm_lab.close()
            if self._changes:
                self._changes.close()

    def _run_on_each_change(self) -> NoReturn:
        numbers, drops = itertools.count(1), 0
        while True:
            outdated = threading.Event()
            assert self._changes
            changed = self._changes.take(outdated.set)
            if changed:
                say("")
                # An editor's draft has come and gone.
                say(f"{'changed':11}{_named([*filter(os.path.lexists, changed)] or changed)}")
                _start_anew_if_we_run_on(changed)
            try:
                is_judged = self._run(next(numbers), outdated)
            except (ScenarioError, LabError) as error:
                warn(str(error))
                is_judged = True
            drops = 0 if is_judged else drops + 1
            if drops == _DROPS_BEFORE_ADVICE:
                warn("the files change faster than the job runs; leave out those that it does not need with --hide")
            if is_judged:
                say(f"{'watching':11}{_named(self._changes.inputs.folders)}; Ctrl-C ends it")
                self._changes.wait()

    def _follow(self, scenario: Scenario) -> bool:
        """False if other files were being followed until now."""
        inputs, before = inputs_of(scenario, self.file, self.options.caller, self._outputs), self._changes
        if before and before.inputs == inputs:
            return True
        self._changes = Changes(inputs, warn)
        if before:
            before.close()
        return False

    def _run(self, number: int, outdated: threading.Event) -> bool:
        """False if an edit came before the verdict."""
        while not self._follow(scenario := self.load()):
            assert self._changes
            self._changes.take(outdated.set)
        assert self._changes
        folder = self._out / str(number) if self._out else new_run_path(self.options.caller)
        options = dataclasses.replace(self.options, out=folder, stop=outdated)
        viewer, lab = Viewer(verbose=self.verbose), Runner(self.keep_warm_s or 0)
        with contextlib.ExitStack() as afterwards:
            afterwards.callback(self._hand_over, lab)
            result = viewer.run(lambda each: lab.run(scenario, each), options)
            if interrupts.has_come:
                raise KeyboardInterrupt
            if self._changes.are_pending():
                remove_tree(folder)
                say(f"{'dropped':11}this run, which an edit has outdated")
                return False
            show_verdict(result, viewer.console)
            _say_news(self._news.after(result))
            self.publish(scenario, result)
        self._folders.append(folder)
        if len(self._folders) > _RUNS_KEPT:
            remove_tree(self._folders.popleft())
        return True

    def _hand_over(self, lab: Runner) -> None:
        """Each run has a new lab, which remembers nothing. The interpreters last for as long as some lab holds them."""
        spent: Runner | None = lab
        if lab.kept_by:
            spent, self._warm_lab = self._warm_lab, lab
        if spent:
            spent.close()


def _named(paths: Sequence[str]) -> str:
    more = f" and {counted(len(paths) - 3, 'other')}" if len(paths) > 3 else ""
    return ", ".join(map(shown, paths[:3])) + more


def _say_news(news: list[tuple[str, str]]) -> None:
    say("")
    for label, text in news[:_NEWS_SHOWN]:
        say(f"{label:11}{text}")
    if len(news) > _NEWS_SHOWN:
        say(f"{'':11}... and {len(news) - _NEWS_SHOWN} more")


def _start_anew_if_we_run_on(changed: list[str]) -> None:
    """A check of the user's own is loaded in this process, or has failed to load."""
    if installed_checks().broken:
        installed_checks.cache_clear()
    loaded = {
        os.path.realpath(file) for file in loaded_files() if os.path.basename(file) in map(os.path.basename, changed)
    }
    if loaded.intersection(changed):
        say(f"{'':11}the lab has loaded this, so it starts anew")
        os.execv(sys.executable, sys.orig_argv)
