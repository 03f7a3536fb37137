"""What is not imitated says so, so that the job is not blamed for the simulation's gaps."""

from __future__ import annotations

import linecache
import re
import sys
from types import FrameType, TracebackType
from typing import Any, NoReturn

import torch

from distlab.probe import exceptions
from distlab.probe.channel import emit, stack_of, traceback_stack
from distlab.probe.gpus.devices import node
from distlab.probe.gpus.patching import Function, returning, wrap
from distlab.probe.patching import when_imported
from distlab.protocol.events import NotSimulated

# Settings and facts about the build, which need no GPU.
_HARMLESS = re.compile("isInBadFork|Version|ArchFlags|cudnn|conv_benchmark|getAllocatorBackend|Settings")
_ANSWERS = {
    "_cuda_clearCublasWorkspaces": None,
    "_cuda_emptyCache": None,
    "_cuda_getDeviceCount": 0,
    "_cuda_hasPrimaryContext": False,
    "_cuda_isCurrentStreamCapturing": False,
    "_cuda_isHistoryEnabled": False,
}
_CHECKS_DEVICE = r"^\s*(assert|if|elif)\b.*(\.device\b.*(==|!=| in )|(==|!=).*\.device\b|\.is_pinned\()"
_MIXED_DTYPES = r"same dtype|expected scalar type|should be the same|mixed dtype"


class NotSimulatedError(RuntimeError):
    pass


def refuse(feature: str) -> NoReturn:
    emit(event := NotSimulated(feature=feature, stack=stack_of()))
    raise NotSimulatedError(event.refusal)


def _refusing(feature: str) -> Function:
    return lambda *args, **kwargs: refuse(feature)


def _refusing_entry_point(fallback: str) -> Function:
    """Refuses in the name of the function by which the job entered torch."""

    def refusal(*args: Any, **kwargs: Any) -> NoReturn:
        feature = fallback
        frame: FrameType | None = sys._getframe(1)
        while frame and (module := frame.f_globals.get("__name__") or "").startswith("torch."):
            feature, frame = f"{module}.{frame.f_code.co_name}", frame.f_back
        refuse(feature)

    return refusal


def _report_device_check(traceback: TracebackType | None) -> None:
    """A job that checks `tensor.device` finds the CPU, and fails through no fault of its own."""
    if node.used and (stack := traceback_stack(traceback)):
        file, line, _ = stack[-1]
        statement = linecache.getline(file, line).strip()
        test = linecache.getline(file, line - 1) if statement.startswith("raise") else statement
        if statement.startswith(("assert", "raise")) and re.search(_CHECKS_DEVICE, test):
            emit(NotSimulated(feature="a check of where a tensor is stored", stack=stack))


def _watch_device_checks() -> None:
    previous = sys.excepthook

    def excepthook(kind: Any, error: BaseException, traceback: TracebackType | None) -> None:
        _report_device_check(traceback)
        previous(kind, error, traceback)

    sys.excepthook = excepthook
    # The exception of a rank that multiprocessing started never reaches the hook.
    exceptions.after_report.append(lambda: _report_device_check(sys.exc_info()[2]))


def _report_missing_casts(original: Function) -> Function:
    """CUDA's autocast leaves CPU tensors alone, so it does not reconcile their types either."""

    def leave(self: Any, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> Any:
        if error and self.device == "cuda" and self._enabled and re.search(_MIXED_DTYPES, str(error)):
            emit(NotSimulated(feature="autocast between mixed dtypes", stack=traceback_stack(traceback)))
        return original(self, kind, error, traceback)

    return leave


def _refuse_once_imported(module: str, path: str, feature: str) -> None:
    owner, _, name = path.rpartition(".")
    when_imported(module, lambda loaded: setattr(getattr(loaded, owner) if owner else loaded, name, _refusing(feature)))


def install() -> None:
    for name, value in list(vars(torch._C).items()):
        if name.startswith(("_cuda_", "_accelerator_")) and not isinstance(value, type):
            if name in _ANSWERS:
                setattr(torch._C, name, returning(_ANSWERS[name]))
            elif not _HARMLESS.search(name) and not name.endswith("getAccelerator"):
                setattr(torch._C, name, _refusing_entry_point(f"torch._C.{name}"))
    # Every way to CUDA that the simulation has missed passes through here, C++ included.
    torch.cuda._lazy_init = _refusing_entry_point("this way of creating a CUDA tensor")
    torch.cuda.CUDAGraph.__new__ = staticmethod(_refusing("CUDA graphs"))
    torch.cuda.graph_pool_handle = torch.cuda.make_graphed_callables = _refusing("CUDA graphs")
    torch.cuda.ExternalStream.__new__ = staticmethod(_refusing("external CUDA streams"))
    torch.cuda.cudart = _refusing("the CUDA runtime API")
    _refuse_once_imported("triton.runtime.jit", "JITFunction.run", "Triton kernels")
    _refuse_once_imported("triton.runtime.autotuner", "Autotuner.run", "Triton kernels")
    _refuse_once_imported("torch.utils.cpp_extension", "_join_cuda_home", "custom CUDA kernels")
    wrap(torch.autocast, "__exit__")(_report_missing_casts)
    _watch_device_checks()
