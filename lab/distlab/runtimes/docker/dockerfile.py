"""What a Dockerfile takes from outside itself: its base images and the files of its context."""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
from collections.abc import Iterator

_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?([-+])([^{}]*))?\})")


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    lines = [line for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    for line in re.sub(r"\\[ \t]*\n", "", "\n".join(lines)).splitlines():
        keyword, rest, *_ = *line.split(maxsplit=1), "", ""
        yield keyword.upper(), rest


def _expand(word: str, variables: dict[str, str]) -> str:
    def replace(match: re.Match[str]) -> str:
        value, other = variables.get(match[1] or match[2], ""), _expand(match[4] or "", variables)
        return (other if value else "") if match[3] == "+" else value or other

    return _VARIABLE.sub(replace, word).strip("\"'")


def base_images(text: str, arguments: dict[str, str]) -> list[str]:
    variables: dict[str, str] = {}
    bases: list[str] = []
    for keyword, rest in _instructions(text):
        words = [word for word in rest.split() if not word.startswith("--")]
        if keyword == "ARG" and not bases:
            for name, _, default in (word.partition("=") for word in words):
                variables[name] = arguments.get(name, _expand(default, variables))
        elif keyword == "FROM" and words:
            bases.append(_expand(words[0], variables))
    return bases


def copied_names(text: str) -> list[str]:
    """Patterns for the entries at the top of the context that the build may read. In doubt, all of them."""
    if re.search(r"^\s*#\s*escape\s*=", text, re.IGNORECASE | re.MULTILINE):
        return ["*"]
    names = []
    for keyword, rest in _instructions(text):
        mounts = re.findall(r"--mount=(\S+)", rest) if keyword == "RUN" else []
        for options in (dict(pair.partition("=")[::2] for pair in mount.split(",")) for mount in mounts):
            if options.get("type", "bind") == "bind" and "from" not in options:
                names.append(options.get("source") or options.get("src") or ".")
        if keyword in ("COPY", "ADD") and not re.match(r"(--\S+\s+)*--from=", rest):
            names += _words(re.sub(r"^(--\S+\s+)*", "", rest))[:-1]
    tops = [posixpath.normpath(f"/{name}").lstrip("/").partition("/")[0] for name in names]
    return ["*" if not top or re.search(r"""[$\\"'^]""", top) else top for top in tops]


def _words(arguments: str) -> list[str]:
    with contextlib.suppress(ValueError):
        if isinstance(listed := json.loads(arguments), list):
            return list(map(str, listed))
    return arguments.split()
