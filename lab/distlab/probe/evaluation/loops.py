"""Tells whether the job is still inside the `for` loop that reads a loader.

The loader cannot say: wrappers read ahead of the loop, and a `break` leaves it unfinished.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
from types import CodeType, FrameType

from torch.utils.data import dataloader

from distlab.probe.training.hooking import around


class _Latest:
    code: CodeType | None = None
    offsets = range(0)


def install() -> None:
    around(dataloader._BaseDataLoaderIter, "__next__", _note_loop)


def is_inside() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (frame.f_code is _Latest.code and frame.f_lasti in _Latest.offsets):
        frame = frame.f_back
    return frame is not None


def _note_loop(*_: object) -> None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and _passes_batches_on(frame.f_code):
        frame = frame.f_back
    if frame is not None:
        _Latest.code, _Latest.offsets = frame.f_code, _loop_at(frame.f_code, frame.f_lasti)


def _passes_batches_on(code: CodeType) -> bool:
    is_the_probes = code.co_filename.startswith(__file__.rpartition("/evaluation/")[0])
    return is_the_probes or code.co_name == "__next__" or bool(code.co_flags & inspect.CO_GENERATOR)


@functools.lru_cache(maxsize=256)
def _loop_at(code: CodeType, offset: int) -> range:
    instruction = [each for each in dis.get_instructions(code) if each.offset <= offset][-1]
    return range(instruction.offset, instruction.argval) if instruction.opname == "FOR_ITER" else range(0)
