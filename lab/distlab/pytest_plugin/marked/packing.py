"""Packs a test's function, arguments and modules for the journey to its ranks."""

from __future__ import annotations

import functools
import inspect
import io
import os
import pickle
import re
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

import pytest

from distlab.pytest_plugin import changed_variables
from distlab.pytest_plugin.marked.fixtures.plan import Candidate
from distlab.pytest_plugin.marked.fixtures.values import can_take_state
from distlab.pytest_plugin.marked.like_pytest import compile_for_ranks
from distlab.pytest_plugin.marked.messages import Fixture, Module, PackedCall
from distlab.pytest_plugin.marked.parameters import listed_values

_PROTOCOL = 5
_DISPLAY_SETTINGS = ("verbosity_assertions", "truncation_limit_lines", "truncation_limit_chars")
# Suites that run their ranks on one host often set the interface to `lo`.
_THE_NODES_OWN = re.compile(r"^DISTLAB_|_SOCKET_IFNAME$")
# Some of these can be pickled, and the copy would see nothing.
_BOUND_TO_PYTEST = (
    pytest.CaptureFixture,
    pytest.LogCaptureFixture,
    pytest.WarningsRecorder,
    pytest.FixtureRequest,
    pytest.Config,
    pytest.TempPathFactory,
)


class _Pickler(pickle.Pickler):
    """Notes which of pytest's temporary folders the values name, and sends a listed lambda as its place in the list."""

    def __init__(self, file: io.BytesIO, temporary: Path | None, listed: Iterable[Any]) -> None:
        super().__init__(file, _PROTOCOL)
        self._listed = {id(value): index for index, value in enumerate(listed)}
        self._prefix = f"{temporary}{os.sep}" if temporary else None
        self.folders: set[Path] = set()
        self.of_fixtures: dict[int, int] = {}
        """By their ids, the values that a rank gets by running a fixture."""

    def can_send(self, value: Any) -> bool:
        trial = _Pickler(io.BytesIO(), None, ())
        trial._listed, trial.of_fixtures = self._listed, self.of_fixtures
        try:
            trial.dump(value)
        except Exception:
            return False
        return True

    def persistent_id(self, value: Any) -> tuple[str, int] | None:
        if id(value) in self.of_fixtures:
            return "fixture", self.of_fixtures[id(value)]
        if self._prefix and isinstance(value, str | PurePath) and str(value).startswith(self._prefix):
            if os.path.isdir(folder := self._prefix + str(value).removeprefix(self._prefix).partition(os.sep)[0]):
                self.folders.add(Path(folder))
        return ("listed", self._listed[id(value)]) if id(value) in self._listed and not _can_be_pickled(value) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _BOUND_TO_PYTEST):
            raise TypeError("it works only in pytest's own process")
        # What it has patched here is not patched there, so each rank gets a new one.
        return (pytest.MonkeyPatch, ()) if isinstance(value, pytest.MonkeyPatch) else NotImplemented


def _can_be_pickled(value: Any) -> bool:
    try:
        pickle.dumps(value, _PROTOCOL)
    except Exception:
        return False
    return True


def temporary_root(config: pytest.Config) -> Path | None:
    """The folder that holds `tmp_path` and its like."""
    factory = getattr(config, "_tmp_path_factory", None)
    return factory.getbasetemp() if isinstance(factory, pytest.TempPathFactory) else None


def pack(item: pytest.Function, project: Path, candidates: list[Candidate]) -> PackedCall:
    """Fails the test if one of its values cannot travel. A fixture whose arguments cannot gets a `why_not`."""
    arguments = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
    attributes = getattr(item.instance, "__dict__", {})
    classes = [node for node in item.listchain() if isinstance(node, pytest.Class)]
    listed = list(listed_values([item.module, *(node.obj for node in classes), item.obj]))
    variables = variables_set(item.config)
    pickler = _Pickler(values := io.BytesIO(), temporary_root(item.config), listed)
    for value in variables.values():
        pickler.persistent_id(value)
    fixtures = _pack_fixtures(pickler, candidates)
    try:
        pickler.dump((arguments, attributes))
    except Exception as error:
        named = arguments | {f"self.{name}": value for name, value in attributes.items()}
        stuck = {name: value for name, value in named.items() if not pickler.can_send(value)}
        raise pytest.fail.Exception(_why_it_cannot_travel(stuck, listed, error), pytrace=False) from None
    conftests = _conftests(item)
    return PackedCall(
        nodeid=item.nodeid,
        module=item.module.__name__,
        classes=[node.name for node in classes],
        function=item.originalname,
        fixtures=fixtures,
        values=values.getvalue(),
        modules=_modules([*conftests, item.module]),
        import_path=[path for path in map(os.path.realpath, sys.path) if _is_source(path, project)],
        cwd=os.getcwd(),
        folders_to_make=sorted(map(str, pickler.folders)),
        variables=variables,
        warning_filters=_warning_filters(),
        pytest_arguments=_display_options(item.config),
        explainers=[each.__name__ for each in conftests if hasattr(each, "pytest_assertrepr_compare")],
    )


def _pack_fixtures(pickler: _Pickler, candidates: list[Candidate]) -> list[Fixture]:
    fixtures: list[Fixture] = []
    for candidate in (each for each in candidates if each.why_not is None):
        setup = candidate.setup
        given = setup.arguments | {"request.param": setup.parameter}
        if stuck := next((name for name, value in given.items() if not pickler.can_send(value)), None):
            candidate.why_not = f"`{stuck}` cannot be sent to the ranks"
            continue
        can_travel = pickler.can_send(setup.value)
        pickler.dump((setup.arguments, setup.parameter))
        pickler.dump([setup.value] if can_travel else [])
        if not can_travel or can_take_state(setup.value):
            pickler.of_fixtures[id(setup.value)] = len(fixtures)
        fixtures.append(candidate.fixture)
    return fixtures


def _why_it_cannot_travel(values: dict[str, Any], listed: list[Any], error: Exception) -> str:
    subject = "the test's arguments"
    for name, value in values.items():
        try:
            _Pickler(io.BytesIO(), None, listed).dump(value)
        except Exception as own_error:
            subject, error = f"`{name}`, a {type(value).__name__},", own_error
            break
    return (
        f"{subject} cannot be sent to the ranks: {error}\n"
        "Fixtures run in pytest's process, and each rank gets a pickled copy of their values. "
        "Pass plain values, and make this one inside the test."
    )


def variables_set(config: pytest.Config) -> dict[str, str]:
    # A worker of pytest-xdist was born with what the controller's conftests had set.
    names = {*changed_variables(), *getattr(config, "workerinput", {}).get("distlab_variables", ())}
    return {name: os.environ[name] for name in names if name in os.environ and not _THE_NODES_OWN.search(name)}


def _warning_filters() -> list[tuple[str, str, str, str, int]]:
    """During a test's call these hold `-W`, the `filterwarnings` setting and the test's own marks."""

    def pattern(part: re.Pattern[str] | str | None) -> str:
        return part.pattern if isinstance(part, re.Pattern) else re.escape(part) + r"\Z" if part else ""

    filters: list[Any] = list(reversed(warnings.filters))
    return [
        (action, pattern(message), f"{kind.__module__}:{kind.__qualname__}", pattern(module), line)
        for action, message, kind, module, line in filters
    ]


def _is_source(path: str, project: Path) -> bool:
    """Installed libraries are left to the node's own Python, which may be an image's."""
    return Path(path).is_relative_to(project) and not path.startswith((sys.prefix + "/lib", sys.base_prefix + "/lib"))


def _conftests(item: pytest.Function) -> list[ModuleType]:
    """Those that apply to the test. Several may have one name, so the nearest comes last, and wins."""
    found = {
        Path(plugin.__file__): plugin
        for plugin in item.config.pluginmanager.get_plugins()
        if inspect.ismodule(plugin) and plugin.__file__ and os.path.basename(plugin.__file__) == "conftest.py"
    }
    return [found[file] for folder in reversed(item.path.parents) if (file := folder / "conftest.py") in found]


def _modules(own: list[ModuleType]) -> dict[str, Module]:
    """The modules that pytest imported in its own way, and the packages above them."""
    hook = next((each for each in sys.meta_path if type(each).__name__ == "AssertionRewritingHook"), None)
    rewritten = [sys.modules[name] for name in getattr(hook, "_rewritten_names", ()) if name in sys.modules]
    helpers = [module for module in rewritten if module.__name__.partition(".")[0] != "distlab"]
    modules = {}
    for module in [*(each for each in helpers if "-packages" not in (each.__file__ or "")), *own]:
        parts = module.__name__.split(".")
        for name in (".".join(parts[:length]) for length in range(1, len(parts))):
            modules[name] = _place_of(sys.modules.get(name), hook)
        modules[module.__name__] = _place_of(module, hook, is_needed=module is own[-1])
    return modules


def _place_of(module: ModuleType | None, hook: object, is_needed: bool = False) -> Module:
    """A node has the project at its real path, and not the links that may lead there."""
    file, folders = getattr(module, "__file__", None), getattr(module, "__path__", None)
    file = file and os.path.join(os.path.realpath(os.path.dirname(file)), os.path.basename(file))
    is_rewritten = hook is not None and getattr(module, "__loader__", None) is hook
    compiled = _compiled(module, file) if file and is_rewritten and is_needed else None
    return Module(file, None if folders is None else list(map(os.path.realpath, folders)), is_rewritten, compiled)


@functools.lru_cache(maxsize=16)
def _compiled(module: ModuleType, file: str) -> tuple[str, bytes]:
    """Once for each import. Where pytest may write no cache, each rank of each test would rewrite the file again."""
    return compile_for_ranks(file)


def _display_options(config: pytest.Config) -> list[str]:
    options = [f"--tb={config.getoption('tbstyle', 'auto')}", f"--verbosity={config.getoption('verbose', 0)}"]
    options += ["--showlocals"] if config.getoption("showlocals", False) else []
    options += ["--full-trace"] if config.getoption("fulltrace", False) else []
    for name in _DISPLAY_SETTINGS:
        try:
            options += [] if (value := config.getini(name)) is None else ["-o", f"{name}={value}"]
        except ValueError:
            continue  # An older pytest does not have this setting.
    return options
