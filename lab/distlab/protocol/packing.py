"""Whole numbers as a short text, for the few bytes that a history keeps of each collective of a long run."""

from __future__ import annotations

import binascii
import itertools
import struct
import zlib
from collections.abc import Iterator, Sequence


def pack(numbers: Sequence[int]) -> str:
    """It stores their differences, which are small and repeat."""
    steps = [after - before for before, after in itertools.pairwise([0, *numbers])]
    return binascii.b2a_base64(zlib.compress(struct.pack(f"<{len(steps)}q", *steps), 1), newline=False).decode()


def unpack(text: str) -> Iterator[int]:
    data = zlib.decompress(binascii.a2b_base64(text))
    return itertools.accumulate(struct.unpack(f"<{len(data) // 8}q", data))
