"""Tells a job that lacked a GPU, or met a limit of the simulated ones, from a job that has a bug."""

from __future__ import annotations

import re
from typing import TypeVar

from distlab.base.paths import is_within
from distlab.history.history import History
from distlab.history.result import Reason
from distlab.protocol.events import (
    Collective,
    Dialled,
    FileChanged,
    GpuWanted,
    Joined,
    Joining,
    NotSimulated,
    ProcessEvent,
    Raised,
    Recorded,
    Rendezvous,
)

SomeEvent = TypeVar("SomeEvent", bound=ProcessEvent)

_CURE = "run it with --gpus simulated"
_NEAR_LINES = 5

# What torch and its frameworks say when they reach for CUDA and find none.
_NO_CUDA = re.compile(
    r"Found no NVIDIA driver|Torch not compiled with CUDA|No CUDA GPUs are available"
    r"|CUDA driver version is insufficient|no CUDA-capable device|NVIDIA driver on your system is too old"
    r"|only supported with GPUs|doesn't have NCCL built in|Cannot access accelerator device"
    r"|requires at least one CUDA device"
    r"|deserialize object on a CUDA device|has no attribute '_cuda_\w+'|not linked with support for cuda"
    r"|Cannot get CUDA generator|No supported gpu backend found|CUDAAccelerator`? can ?not run on your system"
    r"|You requested gpu:|Cuda is not available\.|libcuda\.so|libnvidia-ml|NVMLError|0 active drivers"
    r"|No such file or directory: 'nvidia-smi'|nvidia-smi: (command )?not found"
    r"|SyncBatchNorm (layers only work with|expected input tensor to be on) GPU"
    r"|FSDP needs a non-CPU accelerator|doesn't support bf16/gpu|no accelerator support is found"
    r"|device_id cuda:\d+ (is out of range\. .* available: 0|does not match the current compilation)"
    r"|device string: '?None"
)
_NEEDS_DEVICE_MEMORY = re.compile(
    r"If capturable=True|Cannot use ReduceOp\.\w+ with Gloo|with arguments from the 'CPU' backend"
    r"|(must be|[Ee]xpected|only supports?)( on| an?| the)* (CUDA|cuda|GPU) (tensor|device)"
    r"|FlexAttention does not support backward on CPU|ProcessGroupGloo does not support|Backend gloo does not support"
    r"|RuntimeError: Invalid scalar type"
)
_NUMBERED_CPU = re.compile(r"know how to restore data location of .* \(tagged with cpu:\d+\)")
_GPU = r"\b(?:gpus?|cuda|nccl|accelerators?)\b(?![_'\"=/]|[.:]\w)"
# Words decide only where the probe could not follow the answer to its end, as in runs of the first release.
# The GPU itself must be what is lacking: "needs two GPUs", and not "needs two samples per GPU".
_SOME = (
    r"(?:(?:an?|any|the|at least|more than|one|two|four|eight|\d+|on|with|for|enough|sufficient|multiple"
    r"|available|nvidia|usable|visible) )*"
)
_ASKS_FOR_GPU = re.compile(
    rf"\b(?:needs?|requires?|must (?:have|run|be run)|not enough|insufficient|without|no|0"
    rf"|only (?:runs?|works?|supports?|supported)|(?:can ?not|not|\w+n't|unable to) (?:find|locate|detect))"
    rf" {_SOME}{_GPU}(?! (?:memory|batch|id|index|name|type))"
    rf"|(?<!per )(?<!each ){_GPU}(?: (?:devices?|support))?(?: (?:is|are))?"
    rf" (?:required|needed|unavailable|must be available|(?:not|isn't|aren't) (?:available|found|detected))",
    re.IGNORECASE,
)
_FALLS_BACK = re.compile(r"warning|fall(ing|s)? ?back|(using|use|running on|training on) (the )?cpu", re.IGNORECASE)
_FAREWELL = re.compile(r"\W*((exiting|aborting|quitting)\W*)?$|.*Warning|\[(rank\d+\]:\[)?W\d", re.IGNORECASE)
_EXCEPTION = re.compile(r"(?:\[rank\d+\]: )?(?:\w+\.)*(\w*(?:Error|Exception|Exit))\b")
_SLIPS = ("AttributeError", "KeyError", "NameError", "TypeError", "IndexError", "FileNotFoundError")
_EMPTY_WORLD = re.compile(
    r"modulo by zero|world[_ ]size\W+(must be (positive|greater)|(of |is |cannot be )?0\b)|rank < size", re.IGNORECASE
)


def gpu_gap(history: History, job: str, errors: list[str]) -> Reason | None:
    """Why a job's first failure says nothing about its code, or None if GPUs are not to blame."""
    if history.run.gpus == "simulated" and (feature := _missing_feature(history, job, errors)):
        text = f"job {job} used something that simulated GPUs do not imitate: {feature}"
        return Reason("not-simulated", f"{text}; turn it off for this run, or use real GPUs")
    if history.run.gpus != "none":
        return None
    wants = _of_job(history, job, GpuWanted)
    sign = _first_line(_NO_CUDA, errors)
    if wants:
        sign = sign or _loaded_onto_accelerates_cpu(history, job, errors)
        sign = sign or _gave_up(history, job, wants, errors) or _zero_count(history, job, wants, errors)
        if unexplained := [want for want in wants if want.may_stop_elsewhere]:
            sign = sign or _complaint(errors) or _failed_assertion(history, job, unexplained, errors)
        if any(want.call == "nvidia-smi" for want in wants) and not _of_job(history, job, Rendezvous):
            # A script that counts its GPUs this way gets 0, and its launcher fails before the ranks meet.
            sign = sign or "its script found no nvidia-smi"
    return Reason("no-gpu", f"job {job} failed for want of a GPU ({sign}); {_CURE}") if sign else None


def gpu_hint(history: History, job: str, errors: list[str]) -> str | None:
    """For a failure that the job's own words, and nothing that it did, put down to GPUs."""
    wants = _of_job(history, job, GpuWanted)
    if wants and _complaint(errors):
        return f"the job had found no GPU ({_describe(history, wants[0])}); if that is why it failed, {_CURE}"
    return None


def _loaded_onto_accelerates_cpu(history: History, job: str, errors: list[str]) -> str | None:
    """With several ranks and no GPU, accelerate's device is `cpu:0`, which `torch.load` does not take."""
    has_accelerate = any("/accelerate/" in frame[0] for each in _of_job(history, job, Joining) for frame in each.stack)
    if has_accelerate and _first_line(_NUMBERED_CPU, errors):
        return "without one, accelerate's device is cpu:0, which torch.load does not take as a map_location"
    return None


def _gave_up(history: History, job: str, wants: list[GpuWanted], errors: list[str]) -> str | None:
    """Whether the job ended at a statement that it reaches only when it is told that there is no GPU."""
    failures = _failures(history, job, errors)
    places = [(file, line) for raised in failures for file, line, _ in raised.stack]
    last_words = "\n".join(errors[-6:])
    for want in wants:
        for file, first, last, texts in want.stops:
            if failures or texts is None:
                is_there = any(at == file and first <= line <= last for at, line in places)
            elif texts:
                is_there = all(text in last_words for text in texts)
            else:
                is_there = not any(each.time > want.time for each in _of_job(history, job, Joined))
            if is_there:
                return f"it stops at {history.shorten(file)}:{first} on the answer of {_describe(history, want)}"
    return None


def idle_for_want_of_gpu(history: History, job: str, *, independent: bool = False) -> Reason | None:
    """Why a job that succeeded has tested nothing: it looked for a GPU, and then did no work.

    Ranks that never connect are at work if they write or record something, provided that there is only
    one or that they are `independent`.
    """
    wants = _of_job(history, job, GpuWanted)
    if not wants or _of_job(history, job, Collective):
        return None
    produced = bool(_of_job(history, job, Recorded)) or _wrote_a_file(history, job)
    if _of_job(history, job, Joined):
        worked, what = produced, "joined its process group and did nothing in it"
    else:
        alone = independent or sum(map(len, history.planned_ranks(job).values())) <= 1
        worked, what = (produced and alone) or _connected(history, job), "never joined a process group"
    if worked:
        return None
    return Reason("no-gpu", f"job {job} found no GPU ({_describe(history, wants[0])}) and then {what}; {_CURE}")


def _of_job(history: History, job: str, kind: type[SomeEvent]) -> list[SomeEvent]:
    processes = history.roster.processes
    return [e for e in history.of(kind) if e.process in processes and processes[e.process].job == job]


def _wrote_a_file(history: History, job: str) -> bool:
    kept = [history.run.project, *history.run.shared, *history.run.private]
    return any(
        change.how not in ("mkdir", "rmdir")
        and "/__pycache__/" not in change.path
        and any(is_within(change.path, folder) for folder in kept)
        and history.actor(change).role != "launcher"
        for change in _of_job(history, job, FileChanged)
    )


def _connected(history: History, job: str) -> bool:
    """Ray and hivemind jobs work together without a process group."""
    return any(
        dial.outcome == "connected" and history.actor(dial).role != "launcher"
        for dial in _of_job(history, job, Dialled)
    )


def _describe(history: History, want: GpuWanted) -> str:
    source = history.source(want.stack)
    return f"{want.call} at {source}" if source else want.call


def _lines(errors: list[str]) -> list[str]:
    return [line.strip() for text in errors for line in text.splitlines()]


def _first_line(pattern: re.Pattern[str], errors: list[str]) -> str | None:
    """The first sentence of the first line that matches. A warning is not why a job failed."""
    line = next((each for each in _lines(errors) if pattern.search(each) and "Warning" not in each), None)
    return line and line.split(". ")[0].rstrip(".")[:200]


def _missing_feature(history: History, job: str, errors: list[str]) -> str | None:
    for event in _of_job(history, job, NotSimulated):
        if any(event.refusal in error for error in errors):
            return _feature_at(history, event)
    # A refusal that the job caught, and lived through, excuses no later failure.
    for raised in _failures(history, job, errors):
        for event in _of_job(history, job, NotSimulated):
            if event.process == raised.process and event.stack and event.stack[-1:] == raised.stack[-1:]:
                return _feature_at(history, event)
    sign = _first_line(_NO_CUDA, errors) or _first_line(_NEEDS_DEVICE_MEMORY, errors)
    # The simulation says this itself when the job has hidden its GPUs, which is the job's mistake.
    if sign and not re.search("No CUDA GPUs are available|You requested gpu|CUDAAccelerator|gpu backend", sign):
        return f"code that needs a real CUDA device ({sign})"
    return None


def _feature_at(history: History, event: NotSimulated) -> str:
    source = history.source(event.stack)
    return f"{event.feature}, at {source}" if source else event.feature


def _failures(history: History, job: str, errors: list[str]) -> list[Raised]:
    """The exceptions of the history that the error texts speak of."""
    text = "\n".join(errors)
    return [
        raised
        for raised in _of_job(history, job, Raised)
        if raised.type.rpartition(".")[2] in text and raised.message.partition("\n")[0][:80] in text
    ]


def _complaint(errors: list[str]) -> str | None:
    """The job's own words for its want of a GPU: in an exception or, without one, in its last line."""
    lines = _lines(errors)
    exceptions = [(found[1], line) for line in lines if (found := _EXCEPTION.match(line))]
    if exceptions:
        candidates = [line for kind, line in exceptions if kind not in _SLIPS]
    else:
        candidates = [line for line in lines if not _FAREWELL.match(line)][-1:]
    return _first_line(_ASKS_FOR_GPU, [line for line in candidates if not _FALLS_BACK.search(line)])


def _zero_count(history: History, job: str, wants: list[GpuWanted], errors: list[str]) -> str | None:
    """A world size, a modulus or a divisor that came from the number of GPUs."""
    counts = [
        want for want in wants if "device_count" in want.call and want.stack and history.is_user_code(want.stack[-1][0])
    ]
    empty_world = any(joining.world == 0 for joining in _of_job(history, job, Joining))
    if counts and (empty_world or _first_line(_EMPTY_WORLD, errors)):
        return f"{_describe(history, counts[0])} gave 0"
    for raised in _failures(history, job, errors):
        for want in counts:
            if raised.type.endswith(("ZeroDivisionError", "AssertionError")) and _follows(raised, want, _NEAR_LINES):
                return f"{_describe(history, want)} gave 0"
    return None


def _failed_assertion(history: History, job: str, wants: list[GpuWanted], errors: list[str]) -> str | None:
    for raised in _failures(history, job, errors):
        for want in wants:
            if raised.type.endswith("AssertionError") and _follows(raised, want, 0):
                return f"it asserts {_describe(history, want)}"
    return None


def _follows(raised: Raised, want: GpuWanted, lines: int) -> bool:
    """Whether an exception was raised in the function that asked, at most so many lines further on."""
    if not (raised.stack and want.stack):
        return False
    file, line, function = raised.stack[-1]
    return any(
        (file, function) == (asked_in, asked_by) and 0 <= line - asked_at <= lines
        for asked_in, asked_at, asked_by in want.stack
    )
