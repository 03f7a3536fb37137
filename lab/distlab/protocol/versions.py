"""The releases of torch and Ray that the lab knows."""

from __future__ import annotations

KNOWN = {"torch": ("2.4", "2.16"), "ray": ("2.44.1", "2.61")}
"""The oldest and the newest. A bound covers every release that begins with it."""


def numbers(version: str) -> tuple[int, ...]:
    """Such as (2, 8, 0) for "2.8.0a0+cu128". A node may have no `packaging`."""
    found = []
    for part in version.split("."):
        rest = part.lstrip("0123456789")
        found += [int(part.removesuffix(rest))] if rest != part else []
        if rest:
            break
    return tuple(found)


def is_too_old(library: str, version: str) -> bool:
    return numbers(version) < numbers(KNOWN[library][0])


def is_known(library: str, version: str) -> bool:
    newest = numbers(KNOWN[library][1])
    return not is_too_old(library, version) and numbers(version)[: len(newest)] <= newest
