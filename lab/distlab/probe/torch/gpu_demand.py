"""On a node with no GPU, reports where the job asks for one. Every answer stays as it was."""

from __future__ import annotations

import sys

from distlab.probe.channel import emit, stack_of
from distlab.probe.patching import guarded, when_imported
from distlab.protocol.events import GpuWanted, Stop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

_FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")

EVIDENCE = (GpuWanted,)

_reported: set[tuple[str, str, int]] = set()
_wrappers: list[Any] = []


def install() -> None:
    when_imported("torch", _patch)


def _patch(torch: Any) -> None:
    if _wrappers:
        return
    for name in ("is_available", "device_count"):
        _watch(torch.cuda, name)
    _watch(torch.cuda, "set_device", question=False)
    # Whatever puts a tensor on a GPU comes through here, C++ included.
    _watch(torch.cuda, "_lazy_init", "a CUDA tensor", question=False)
    if hasattr(torch, "accelerator"):
        for name in ("is_available", "device_count", "current_accelerator"):
            _watch(torch.accelerator, name)
        _watch(torch.accelerator, "set_device_index", question=False)
    if torch.distributed.is_available():
        _watch(
            torch.distributed.distributed_c10d,
            "_new_process_group_helper",
            "the NCCL backend",
            question=False,
            applies=lambda args: any(isinstance(each, str) and "nccl" in each for each in args[3:4]),
        )
    when_imported("torch._dynamo.variables.torch", _keep_constant_folding)


def _watch(
    module: Any,
    name: str,
    call: str | None = None,
    *,
    question: bool = True,
    applies: Callable[[tuple[Any, ...]], bool] = lambda args: True,
) -> None:
    """Reports a question that is answered with no, or a request that raises."""
    import functools

    original = getattr(module, name, None)
    if original is None:
        return
    is_being_compiled = sys.modules["torch"].compiler.is_dynamo_compiling
    report = guarded(_report)
    label = call or f"{module.__name__}.{name}()"

    @functools.wraps(original)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if is_being_compiled():
            return original(*args, **kwargs)
        try:
            answer = original(*args, **kwargs)
        except Exception:
            if applies(args):
                report(label, None, sys._getframe(1))
            raise
        if question and not answer and _asks_for_the_job(sys._getframe(1)):
            report(label, name, sys._getframe(1))
        return answer

    _wrappers.append(watched)
    setattr(module, name, watched)


def _keep_constant_folding(variables: Any) -> None:
    """`torch.compile` knows these functions by identity, and may have met the originals already."""
    constant = getattr(variables, "constant_fold_functions", None)
    if isinstance(constant, dict):
        constant.update({each: None for each in _wrappers if each.__wrapped__ in constant})


def _asks_for_the_job(caller: FrameType) -> bool:
    """Libraries look for GPUs all the time, above all while they are imported."""
    package = (caller.f_globals.get("__name__") or "").partition(".")[0]
    if package in _FRAMEWORKS:
        frame: FrameType | None = caller
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return frame is None or _is_the_jobs(frame)
    return _is_the_jobs(caller)


def _is_the_jobs(frame: FrameType) -> bool:
    package = (frame.f_globals.get("__name__") or "").partition(".")[0]
    if package == "torch":
        return False
    run_with_dash_m = (getattr(sys.modules.get("__main__"), "__package__", None) or "").partition(".")[0]
    return "-packages/" not in frame.f_code.co_filename or package in ("__main__", run_with_dash_m)


def _report(call: str, question: str | None, caller: FrameType) -> None:
    site = (call, caller.f_code.co_filename, caller.f_lineno)
    if site in _reported:
        return
    stack = stack_of(caller)
    # Where one watched function calls another, the outer one is what the job asked for.
    if all(file != __file__ for file, _, _ in stack):
        _reported.add(site)
        stops, may_be_more = _stops(question, caller)
        emit(GpuWanted(call=call, stack=stack, stops=stops, may_stop_elsewhere=may_be_more))


def _stops(question: str | None, caller: FrameType) -> tuple[list[Stop], bool]:
    if question is None or not _is_the_jobs(caller):
        return [], False  # torch and its frameworks have fixed words for their want of a GPU.
    from distlab.probe.torch.gpu_stops import find_stops

    own, frame = 0, caller.f_back
    while frame is not None and _is_the_jobs(frame) and "/distlab/probe/" not in frame.f_code.co_filename:
        own, frame = own + 1, frame.f_back
    return find_stops(question, stack_of(caller)[-own - 1 :])
