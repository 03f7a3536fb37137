"""Records what a process holds at each optimizer step, so that a restart can be compared with what went before."""

from __future__ import annotations

import json
import os
import re
import sys
import threading
import time
from collections import Counter
from types import FrameType
from typing import Any

import torch

from distlab.probe import channel, reads
from distlab.probe.patching import before_call, guarded
from distlab.probe.resume import measures
from distlab.probe.resume.followers import Followers
from distlab.probe.training import calls, following, generators, steps, tensors
from distlab.probe.training.hooking import Attached, around
from distlab.protocol.resume import DATA_NAME, Held, ResumeClock, SoughtCheckpoint, State, StateTaken
from distlab.protocol.stacks import trim_stack

_CHECKPOINT_ENDINGS = (".pt", ".pth", ".ckpt", ".safetensors", ".pth.tar")
_MOST_MISSES = 20
_SAVING = re.compile("save|checkpoint|ckpt|serializ|writ", re.IGNORECASE)
_LONGEST_SAVE_S, _QUIET_S = 10.0, 0.05


def install(detail: str, settle_at: list[int]) -> None:
    """`detail` is "outline" in the main run, and else "digests" or "sums"."""
    following.install()
    watch = _Watch(detail, settle_at)
    steps.before_step.append(guarded(watch.before_step))
    steps.after_step.append(guarded(watch.after_step))
    around(torch.nn.Module, "state_dict", lambda *_: watch.note_taken(is_of_optimizer=False))
    around(torch.optim.Optimizer, "state_dict", lambda *_: watch.note_taken(is_of_optimizer=True))
    around(torch.optim.lr_scheduler.ReduceLROnPlateau, "__init__", lambda *_: setattr(watch, "is_adaptive", True))
    if watch.measure:
        calls.on_call.append(guarded(watch.on_call))
        around(torch.amp.GradScaler, "scale", lambda args, _: args[0], watch.after_scaling)
        before_call(reads, "report_look", watch.on_look)


class _Watch:
    def __init__(self, detail: str, settle_at: list[int]) -> None:
        self.measure = {"digests": measures.digest_of, "sums": measures.squares_of}.get(detail)
        self.is_adaptive = False
        self._settle_at = settle_at
        self._has_stepped = False
        self._optimizers = Attached[str]()
        self._kinds = Counter[str]()
        self._names: dict[int, str] = {}
        self._stepped_parameters: set[int] = set()
        self._followers: Followers | None = None
        self._misses = 0
        self._begin_step()

    def _begin_step(self) -> None:
        self._taken: set[bool] = set()
        self._called: set[int] = set()
        self._before: State = {}
        self._buffers: dict[str, str] = {}
        self._sums: list[list[float]] = []
        self._random_states: list[str] = []
        self._loss_scale: float | None = None

    def note_taken(self, is_of_optimizer: bool) -> None:
        if self._has_stepped and is_of_optimizer not in self._taken:
            self._taken.add(is_of_optimizer)
            channel.emit(StateTaken(is_of_optimizer=is_of_optimizer))

    def on_look(self, name: Any, *_: object) -> None:
        """The lab keeps only the looks at what some node wrote, and a job may look under another name."""
        if self._has_stepped or self._misses >= _MOST_MISSES or isinstance(name, int):
            return
        if (path := os.fsdecode(name)).endswith(_CHECKPOINT_ENDINGS) and not os.access(path, os.F_OK):
            self._misses += 1
            channel.emit(SoughtCheckpoint(path=os.path.realpath(path), stack=trim_stack(channel.current_stack())))

    def on_call(self, module: Any, *_: object) -> None:
        if not torch.is_grad_enabled() or id(module) in self._called:
            return
        self._called.add(id(module))
        self._random_states = self._random_states or generators.states()
        for name, buffer in measures.named_tensors(module, "_buffers"):
            self._buffers.setdefault(name, measures.digest_of(buffer) or "")
        if not self._has_stepped:
            self._names |= {id(each): name for name, each in measures.named_tensors(module, "_parameters")}

    def after_scaling(self, scaler: Any, *_: object) -> None:
        if self._loss_scale is None and (scale := tensors.attributes_of(scaler).get("_scale")) is not None:
            self._loss_scale = float(scale)

    def before_step(self, optimizer: Any) -> None:
        if self.measure is None or _only_makes_state():
            return
        self._before = measures.state_of(optimizer, self.measure)
        is_first_rank = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        if self._followers is None and is_first_rank:
            self._followers = Followers([each for each in steps.parameters_of(optimizer) if each.requires_grad])
        self._sums = self._followers.sums() if self._followers else []

    def after_step(self, optimizer: Any) -> None:
        if not _only_makes_state() and (calls.State.backwards or calls.State.has_called_a_model):
            self._write(self._describe(optimizer))
            self._begin_step()
        if steps.count() in self._settle_at:
            _wait_for_saving_threads()

    def _describe(self, optimizer: Any) -> Held:
        held = Held(
            number=steps.count(),
            time=time.monotonic(),
            optimizer=self._optimizers.get(optimizer) or "",
            rates=measures.rates_of(optimizer),
            outcome=measures.outcome_of(optimizer),
            is_adaptive=self.is_adaptive or not any("initial_lr" in each for each in optimizer.param_groups),
        )
        if not held.optimizer:
            self._introduce(optimizer, held)
        if self.measure:
            held.before, held.after = self._before, measures.state_of(optimizer, self.measure)
            held.buffers, held.loss_scale = self._buffers, self._loss_scale
            held.random_state = generators.joined(self._random_states, calls.State.drawn_from or [generators.CPU])
            held.followers = self._sums
        return held

    def _introduce(self, optimizer: Any, held: Held) -> None:
        parameters = list(steps.parameters_of(optimizer))
        # The sizes of shards change with the number of ranks.
        shapes = [tensors.shape_of(each) for each in parameters] if self.measure is not measures.squares_of else []
        kind = f"{type(optimizer).__name__}/{len(parameters)}/{tensors.digest(repr(shapes).encode())}"
        self._kinds[kind] += 1
        held.optimizer = self._optimizers[optimizer] = f"{kind}/{self._kinds[kind]}"
        if self.measure:
            held.names = [self._names.get(id(each), f"parameter {at}") for at, each in enumerate(parameters)]
            held.shares_parameters = not self._stepped_parameters.isdisjoint(map(id, parameters))
            self._stepped_parameters.update(map(id, parameters))

    def _write(self, held: Held) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            channel.emit(ResumeClock(time=held.time, clock=held.time))
        fields = {name: value for name, default in held.FIELDS.items() if (value := getattr(held, name)) != default}
        channel.emit_data(DATA_NAME, json.dumps(fields, separators=(",", ":")).encode() + b"\n")


def _frames(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _only_makes_state() -> bool:
    """`torch.distributed.checkpoint` takes a step with a rate of 0, so that there is a state to load into."""
    return any(each.f_code.co_name == "_init_optim_state" for each in _frames(sys._getframe(1)))


def _wait_for_saving_threads() -> None:
    """The kill that follows is to come after a save, however slow the machine is."""

    def is_saving(top: FrameType) -> bool:
        codes = [each.f_code for each in _frames(top)]
        is_idle = any(each.co_name == "get" and each.co_filename.endswith("/queue.py") for each in codes)
        return not is_idle and any(_SAVING.search(each.co_name) for each in codes)

    deadline, own = time.monotonic() + _LONGEST_SAVE_S, threading.get_ident()
    while time.monotonic() < deadline:
        time.sleep(_QUIET_S)
        if not any(is_saving(top) for ident, top in sys._current_frames().items() if ident != own):
            return
