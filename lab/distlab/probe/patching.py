"""Patches a library right after the job imports it, and keeps a patch that fails from reaching the job.

Every patch and hook belongs to the probe that made it. If one raises, the history says that this probe's evidence
is lost, and the job goes on as if the lab were not there.
"""

from __future__ import annotations

import sys

from distlab.probe import channel
from distlab.protocol.events import EvidenceLost

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, ParamSpec, TypeVar

    from distlab.protocol.message import Message

    Arguments = ParamSpec("Arguments")
    Value = TypeVar("Value")

_waiting: dict[str, list[Callable[[Any], object]]] = {}


class Owner:
    """A probe, and the kinds of event that are incomplete if it fails."""

    def __init__(self, probe: str, *evidence: type[Message]) -> None:
        self.probe = probe
        self.evidence = evidence
        self._has_failed = False

    def run(
        self, action: Callable[Arguments, Value], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Value | None:
        """Calls `action`, whose patches are then this probe's. Returns None if it raises."""
        global _owner
        outer, _owner = _owner, self
        try:
            return action(*args, **kwargs)
        except Exception as error:
            self._report(error)
            return None
        finally:
            _owner = outer

    def _report(self, error: Exception) -> None:
        if not self._has_failed:
            self._has_failed = True
            _, line, function = channel.traceback_stack(error.__traceback__)[-1]
            try:
                text = f"{type(error).__name__}: {error}"[:300]
            except Exception:
                text = type(error).__name__
            detail = f"the probe {self.probe} failed in {function}, line {line} ({text})"
            tags = [kind.TAG for kind in self.evidence]
            channel.emit(EvidenceLost(evidence=tags, cause="probe-failed", detail=detail, probe=self.probe))


_owner = Owner("distlab")


def guarded(hook: Callable[Arguments, Value]) -> Callable[Arguments, Value | None]:
    """A hook that never raises, for a library to call."""
    owner = _owner
    return lambda *args, **kwargs: owner.run(hook, *args, **kwargs)


def when_imported(name: str, patch: Callable[[Any], object]) -> None:
    """Calls `patch(module)` once the job has imported that module, or now if it has already."""
    if name in sys.modules:
        guarded(patch)(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(guarded(patch))
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def before_call(holder: Any, name: str, hook: Callable[..., object]) -> None:
    """Has a function of a module or a class call `hook` first, with the same arguments."""
    import functools

    original, hook = getattr(holder, name), guarded(hook)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(holder, name, wrapper)


def after_call(holder: Any, name: str, hook: Callable[..., object]) -> None:
    """Has a function of a module or a class call `hook` once it has returned, with its result and its arguments."""
    import functools

    original, hook = getattr(holder, name), guarded(hook)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        hook(result, *args, **kwargs)
        return result

    setattr(holder, name, wrapper)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _waiting:
            return None
        for finder in sys.meta_path:
            find = None if finder is _Finder else getattr(finder, "find_spec", None)
            spec = find(name, path, target) if find else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _PatchingLoader(spec.loader)
                return spec
        return None


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for patch in _waiting.pop(module.__spec__.name, []):
            patch(module)
