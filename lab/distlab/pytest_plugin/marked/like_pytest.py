"""Imports a test and shows its failure as pytest would, in a rank, without the cost of a pytest session.

All use of pytest's private parts in a rank is here.
"""

from __future__ import annotations

import importlib
import marshal
import os
import sys
import traceback
import types
from functools import cached_property
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import MAGIC_NUMBER, spec_from_file_location
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
from _pytest import assertion
from _pytest.assertion import rewrite, util
from _pytest.config import _prepareconfig
from _pytest.terminal import TerminalReporter

from distlab.pytest_plugin.marked.messages import PackedCall, RankOutcome

_VERSIONS = f"{MAGIC_NUMBER.hex()} {pytest.__version__}"


def _rewritten(file: str) -> types.CodeType:
    path = Path(file)
    cached = rewrite._read_pyc(path, rewrite.get_cache_dir(path) / (path.stem + rewrite.PYC_TAIL))
    return cached or rewrite._rewrite_test(path, None)[1]  # type: ignore[arg-type]


def compile_for_ranks(file: str) -> tuple[str, bytes]:
    return _VERSIONS, marshal.dumps(_rewritten(file))


class _RewritingLoader(SourceFileLoader):
    compiled: tuple[str, bytes] | None = None

    def get_code(self, fullname: str) -> types.CodeType:
        if self.compiled and self.compiled[0] == _VERSIONS:
            code: types.CodeType = marshal.loads(self.compiled[1])
            return code
        return _rewritten(self.path)


def place_of(skip: BaseException) -> tuple[str, int] | None:
    """The line that pytest would name for a skip."""
    crash = pytest.ExceptionInfo.from_exception(skip)._getreprcrash()
    return (crash.path, crash.lineno) if crash else None


class LikePytest:
    def __init__(self, call: PackedCall) -> None:
        self._call = call

    def install(self) -> None:
        for name, module in self._call.modules.items():
            # A test module may have the name of one that is loaded already, as a package called `test` does.
            if name in sys.modules and getattr(sys.modules[name], "__file__", None) != module.file:
                del sys.modules[name]
        sys.meta_path.insert(0, self)
        util._reprcompare = self._explain_first_comparison

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if (module := self._call.modules.get(name)) is None:
            return None
        if module.file is None:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = module.folders or []
            return spec
        loader = (_RewritingLoader if module.is_rewritten else SourceFileLoader)(name, module.file)
        if isinstance(loader, _RewritingLoader):
            loader.compiled = module.compiled
        return spec_from_file_location(name, module.file, loader=loader, submodule_search_locations=module.folders)

    @cached_property
    def _config(self) -> pytest.Config:
        """Made only when something fails, since it takes longer than most tests."""
        arguments = ["-c", os.devnull, "--noconftest", "--capture=no", "--color=no", *self._call.pytest_arguments]
        with mock.patch.dict(os.environ, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_ADDOPTS="", PYTEST_PLUGINS=""):
            config = _prepareconfig(arguments)
        config.pluginmanager.register(TerminalReporter(config, sys.stdout), "terminalreporter")
        for name in self._call.explainers:
            hooks = types.ModuleType(f"{name}'s comparisons")
            vars(hooks)["pytest_assertrepr_compare"] = importlib.import_module(name).pytest_assertrepr_compare
            config.pluginmanager.register(hooks)
        return config

    def _explain_first_comparison(self, operator: str, left: object, right: object) -> str | None:
        item: Any = types.SimpleNamespace(config=self._config, ihook=self._config.hook)
        # pytest's own explainer is in place for as long as this generator is suspended.
        self._protocol = assertion.pytest_runtest_protocol(item)
        next(self._protocol)
        assert util._reprcompare is not None
        return util._reprcompare(operator, left, right)

    def describe(self, error: BaseException, function: Any) -> RankOutcome:
        classes = [[each.__module__, each.__qualname__] for each in type(error).__mro__]
        try:
            report = pytest.TestReport("", ("", 0, ""), {}, "failed", self._traceback(error, function), "call")
            return RankOutcome("failed", str(error), classes, report._to_json())
        except Exception:
            # Such as an exception that cannot be made text, or a pytest that has changed inside.
            return RankOutcome("failed", "".join(traceback.format_exception(error)), classes)

    def _traceback(self, error: BaseException, function: Any) -> Any:
        item: Any = types.SimpleNamespace(config=self._config, obj=function, **{"_obj": function} if function else {})
        item._traceback_filter = lambda excinfo: pytest.Function._traceback_filter(item, excinfo)
        style = self._config.getoption("tbstyle")
        return pytest.Function._repr_failure_py(item, pytest.ExceptionInfo.from_exception(error), style)
