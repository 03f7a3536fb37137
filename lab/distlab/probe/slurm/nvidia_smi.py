"""As much of `nvidia-smi` as batch scripts use to count and log their simulated GPUs."""

from __future__ import annotations

import sys

_NAME = "distlab simulated GPU"
_MEMORY_MIB = 81920


def main() -> None:
    """The first argument is the node's count of GPUs."""
    numbers, words = list(range(int(sys.argv[1]))), sys.argv[2:]
    fields, form = _value(words, "--query-gpu"), _value(words, "--format")
    if not fields:
        for number in numbers:
            print(f"GPU {number}: {_NAME} (UUID: {_uuid(number)})")
        return
    if chosen := _value(words, "-i") or _value(words, "--id"):
        numbers = [number for number in numbers if str(number) in chosen]
    if "noheader" not in form:
        print(*fields, sep=", ")
    for number in numbers:
        unit = "" if "nounits" in form else " MiB"
        facts = {"index": number, "count": sys.argv[1], "name": _NAME, "gpu_name": _NAME, "uuid": _uuid(number)}
        facts |= {"memory.total": f"{_MEMORY_MIB}{unit}", "memory.free": f"{_MEMORY_MIB}{unit}"}
        facts |= {"memory.used": f"0{unit}", "compute_cap": "8.0"}
        print(*(facts.get(field, "[N/A]") for field in fields), sep=", ")


def _uuid(number: int) -> str:
    return f"GPU-00000000-0000-0000-0000-{number:012}"


def _value(words: list[str], flag: str) -> list[str]:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        if name == flag:
            return [each.strip() for each in (value if equals else following).split(",")]
    return []
