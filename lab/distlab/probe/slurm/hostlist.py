"""Slurm's short spellings of lists: `node[0-2,5]` for hosts and `2(x3),1` for counts."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

MAX_HOSTS = 65536
_ENTRY = r"(?:[^\s,\[\]]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+"


def expand(text: str) -> list[str]:
    """The hosts of a list, in its order. Raises ValueError if it is not one."""
    if re.sub(_ENTRY, "", text).replace(",", "").strip():
        raise ValueError(f"invalid hostlist: {text}")
    hosts: list[str] = []
    for entry in re.findall(_ENTRY, text):
        parts = [_numbers(part) if at % 2 else [part] for at, part in enumerate(re.split(r"[\[\]]", entry))]
        hosts += map("".join, itertools.islice(itertools.product(*parts), MAX_HOSTS + 1))
        if len(hosts) > MAX_HOSTS:
            raise ValueError(f"invalid hostlist: {text} has more than {MAX_HOSTS} hosts")
    return hosts


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for each in ranges.split(","):
        first, _, last = each.partition("-")
        span = range(int(first), int(last or first) + 1)
        if not span:
            raise ValueError(f"invalid hostlist: the range {each} runs backwards")
        numbers += (str(number).zfill(len(first)) for number in span[: MAX_HOSTS + 1])
    return numbers


def compress(hosts: Iterable[str]) -> str:
    """Keeps the order, since the first host is where jobs look for rank 0."""
    entries = []
    for prefix, group in itertools.groupby(hosts, _prefix):
        names = list(group)
        if prefix is None or len(names) == 1:
            entries += names
            continue
        runs: list[list[str]] = []
        for number in (name[len(prefix) :] for name in names):
            if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
                runs[-1][1:] = [number]
            else:
                runs.append([number])
        entries.append(f"{prefix}[{','.join('-'.join(run) for run in runs)}]")
    return ",".join(entries)


def _prefix(host: str) -> str | None:
    match = re.fullmatch(r"([^.]*[^.\d])\d+", host)
    return match[1] if match else None


def compress_counts(counts: Iterable[int]) -> str:
    runs = ((count, len(list(group))) for count, group in itertools.groupby(counts))
    return ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
