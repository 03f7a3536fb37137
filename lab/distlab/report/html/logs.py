"""The start and the end of each log, within a fixed size however much a job printed."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from distlab.history.folder import RunFolder
from distlab.report.html.lanes import Lanes
from distlab.report.text import link_to, output_line, printable

BYTES_PER_LOG = 128 * 1024
BYTES_IN_ALL = 2 * 1024 * 1024


def log_excerpts(folder: RunFolder, lanes: Lanes) -> list[dict[str, Any]]:
    owners = {folder.log_file(lane.actor): index for index, lane in enumerate(lanes)}
    sizes = {path: path.stat().st_size for path in folder.logs.glob("*") if path.is_file()}
    excerpts = {}
    left = BYTES_IN_ALL
    # Smallest first, so that what short logs leave over goes to the long ones.
    for done, path in enumerate(sorted(sizes, key=sizes.__getitem__)):
        share = min(sizes[path], BYTES_PER_LOG, left // (len(sizes) - done))
        left -= share
        excerpts[path] = {
            "lane": owners.get(path),
            "file": printable(path.name),
            "link": link_to(f"logs/{path.name}"),
            "size": sizes[path],
            **_excerpt(path, sizes[path], share),
        }
    return [excerpts[path] for path in sorted(sizes, key=lambda path: (owners.get(path, len(owners)), path))]


def _excerpt(path: Path, size: int, share: int) -> dict[str, Any]:
    try:
        with path.open("rb") as log:
            if size <= share:
                return {"head": _text(log.read(size)), "skipped": 0, "tail": ""}
            head = log.read(share // 3)
            log.seek(size - (share - len(head)))
            tail = log.read(share - len(head))
    except OSError as error:
        return {"head": f"cannot read this log: {error.strerror}", "skipped": 0, "tail": ""}
    head = head[: head.rfind(b"\n") + 1] or head
    tail = tail[tail.find(b"\n") + 1 :] or tail
    return {"head": _text(head), "skipped": size - len(head) - len(tail), "tail": _text(tail)}


def _text(data: bytes) -> str:
    lines = data.decode("utf-8", "backslashreplace").removesuffix("\n").split("\n")
    return "\n".join(line if line.isprintable() else output_line(line, BYTES_PER_LOG) for line in lines)
