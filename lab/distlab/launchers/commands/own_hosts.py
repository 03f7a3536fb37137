"""A command may name its own cluster's hosts again, as in `-x MASTER_ADDR=gpu01` or `--url tcp://gpu01:1234`."""

from __future__ import annotations

import re

# Elsewhere a name such as `worker` may mean something else.
_IS_ABOUT_A_PLACE = re.compile(r"addr|host|master|url|uri|endpoint|init.method|coordinator|[-_]ip\b", re.IGNORECASE)
_HOST = re.compile(r"(?:^|(?<==)|(?<=://))[\w.-]+(?=:\d|$)")
LOOPBACK = re.compile(r"localhost|127\.[\d.]+")


def with_lab_hosts(words: list[str], own: list[str], hosts: list[str]) -> list[str]:
    """Each of its `own` hosts becomes the lab's in the same place, and any other `MASTER_ADDR` the first."""
    stand_ins = {name: host for name, host in zip(own, hosts, strict=False) if not LOOPBACK.fullmatch(name)}
    stand_ins |= {name: name for name in hosts if name not in stand_ins}

    def replaced(before: str, word: str) -> str:
        name, equals, _ = word.partition("=")
        label = name if equals else before

        def stand_in(found: re.Match[str]) -> str:
            is_master = label == "MASTER_ADDR" and not LOOPBACK.fullmatch(found[0])
            return stand_ins.get(found[0], hosts[0] if is_master else found[0])

        is_a_value = bool(equals) or not word.startswith("-")
        is_labelled = bool(equals) or before.startswith("-") or before.isupper()
        is_a_place = "://" in word or (is_a_value and is_labelled and _IS_ABOUT_A_PLACE.search(label))
        return _HOST.sub(stand_in, word) if is_a_place else word

    fitted = words[:1]
    for at in range(1, len(words)):
        # `-x MASTER_ADDR python` forwards the variable, and gives it no value.
        is_forwarded = words[max(0, at - 2)] in ("-x", "-genvlist", "-envlist")
        fitted.append(replaced("" if is_forwarded else words[at - 1], words[at]))
    return fitted
