"""Patches a library right after the job imports it, and keeps a patch that fails from reaching the job.

Every patch and hook belongs to the probe that made it. If one raises, the history says that this probe's evidence
is lost, and the job goes on as if the lab were not there.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import itertools
import sys

from distlab.probe import channel
from distlab.protocol.events import EvidenceLost

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from contextlib import AbstractContextManager
    from types import CodeType, FrameType
    from typing import Any, ParamSpec, TypeVar

    from distlab.protocol.message import Message

    Arguments = ParamSpec("Arguments")
    Value = TypeVar("Value")
    Function = TypeVar("Function", bound=Callable[..., Any])

_waiting: dict[str, list[Callable[[Any], object]]] = {}
_contexts: dict[str, AbstractContextManager[None]] = {}
_unnoticed_codes: dict[CodeType, CodeType] = {}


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
        outer, _running.owner = _running.owner, self
        try:
            return action(*args, **kwargs)
        except Exception as error:
            raise_if_the_jobs(error)
            self._report(error)
            return None
        finally:
            _running.owner = outer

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


class _Running(_thread._local):
    owner = Owner("distlab")


_running = _Running()


def raise_if_the_jobs(error: Exception) -> None:
    """The job's signal handlers run wherever the main thread happens to be, and what they raise is the job's."""
    handlers = [_signal.getsignal(number) for number in range(1, _signal.NSIG)]
    codes = [getattr(getattr(each, "func", each), "__code__", None) for each in handlers]
    traceback = error.__traceback__
    while traceback is not None:
        if traceback.tb_frame.f_code in codes or _has_a_handlers_arguments(traceback.tb_frame):
            raise error
        traceback = traceback.tb_next


def _has_a_handlers_arguments(frame: FrameType) -> bool:
    """A number and the frame that it interrupted. This tells a handler that has put another in its place."""
    values = [each for value in frame.f_locals.values() for each in (value if type(value) is tuple else [value])]
    pairs = itertools.pairwise(values)
    return frame.f_back is not None and any(type(number) is int and each is frame.f_back for number, each in pairs)


def guarded(hook: Callable[Arguments, Value]) -> Callable[Arguments, Value | None]:
    """A hook that never raises, for a library to call."""
    owner = _running.owner
    return lambda *args, **kwargs: owner.run(hook, *args, **kwargs)


def when_imported(name: str, patch: Callable[[Any], object]) -> None:
    """Calls `patch(module)` once the job has imported that module, or now if it has already."""
    if name in sys.modules:
        guarded(patch)(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(guarded(patch))
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def patch_imported(modules: Mapping[str, Any]) -> list[str]:
    """For modules that reach the job without being loaded. Returns those that a probe was waiting for."""
    awaited = [name for name in _waiting if name in modules]
    for name in sorted(awaited, key=list(modules).index) if awaited[1:] else awaited:
        for patch in _waiting.pop(name, []):
            patch(modules[name])
    return awaited


def while_imported(name: str, context: AbstractContextManager[None]) -> None:
    """Has a module's code run in a context, if the job comes to import it."""
    if name not in sys.modules:
        _contexts[name] = context
        when_imported(name, lambda _: _contexts.pop(name))


def before_call(holder: Any, name: str, hook: Callable[..., object]) -> None:
    """Has a function of a module or a class call `hook` first, with the same arguments."""
    hook = guarded(hook)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return original(*args, **kwargs)

    original = _function_of(holder, name)
    _replace(holder, name, wrapper)


def after_call(holder: Any, name: str, hook: Callable[..., object]) -> None:
    """Has a function of a module or a class call `hook` once it has returned, with its result and its arguments."""
    hook = guarded(hook)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        hook(result, *args, **kwargs)
        return result

    original = _function_of(holder, name)
    _replace(holder, name, wrapper)


def hide_frame(error: BaseException) -> None:
    """For a wrapper that has caught it and raises it again, so that the job's traceback is as without the lab."""
    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next


def unnoticed(function: Function) -> Function:
    """Neither warnings nor `torch.compile` take its frames for the job's. The functions that it calls are compiled."""
    code = function.__code__
    if code not in _unnoticed_codes:
        # A warning that names its caller's line passes over the frames of a file with these words in its name.
        _unnoticed_codes[code] = code.replace(co_filename=f"{code.co_filename} (like importlib._bootstrap)")
        _hide_from_compiler(_unnoticed_codes[code], and_callees=False)
    function.__code__ = _unnoticed_codes[code]
    return function


def uncompiled(function: Function) -> Function:
    """`torch.compile` traces neither it nor what it calls."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    _hide_from_compiler(function.__code__, and_callees=True)
    return function


def _hide_from_compiler(code: CodeType, and_callees: bool) -> None:
    """The public way to say so would import the compiler, which takes seconds."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy") and hasattr(frames, "_FrameAction"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip if and_callees else default))
    else:
        when_imported("torch._dynamo", lambda dynamo: dynamo.eval_frame.skip_code(code))


def _as_defined(holder: Any, name: str) -> Any:
    """A class's attribute before Python binds it. None for a module's or an object's."""
    classes = holder.__mro__ if isinstance(holder, type) else ()
    return next((vars(each)[name] for each in classes if name in vars(each)), None)


def _function_of(holder: Any, name: str) -> Any:
    defined = _as_defined(holder, name)
    function = defined.__func__ if isinstance(defined, classmethod) else getattr(holder, name)
    if isinstance(function, type) or not callable(function):
        raise TypeError(f"{name} is no function; for a class, name its `__init__`")
    return function


def _replace(holder: Any, name: str, wrapper: Any) -> None:
    import functools

    functools.update_wrapper(wrapper, _function_of(holder, name))
    defined = _as_defined(holder, name)
    if isinstance(defined, classmethod):
        wrapper = classmethod(wrapper)
    elif isinstance(defined, staticmethod) or (defined is not None and not hasattr(defined, "__get__")):
        wrapper = staticmethod(wrapper)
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
        if context := _contexts.get(module.__spec__.name):
            with context:
                self._loader.exec_module(module)
        else:
            self._loader.exec_module(module)
        for patch in _waiting.pop(module.__spec__.name, []):
            patch(module)
