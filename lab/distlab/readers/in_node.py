"""Reads metric files inside a node: one JSON request on stdin, one JSON reply on stdout.

The request is `{"reads": [{"kind", "files", "query", "within"}]}`, and the reply
`{"results": [...]}` in the same order, each with the fields of its `Reading`.
"""

from __future__ import annotations

import os
import sys

if __name__ == "__main__" and sys.path[0] == os.getcwd():
    # The project's own csv.py or aim/ must not stand in for a library.
    sys.path.append(sys.path.pop(0))

import hashlib
import importlib
import json
from typing import Any

from distlab.readers.base import MAX_SAMPLES, TOO_MANY, File, Query, Sample, Unreadable
from distlab.readers.records import with_spellings
from distlab.readers.registry import READERS


def answer(request: dict[str, Any]) -> dict[str, Any]:
    return {"results": [_answer_one(read) for read in request["reads"]]}


def _answer_one(read: dict[str, Any]) -> dict[str, Any]:
    near_misses: set[str] = set()
    result = _attempt(read, near_misses, is_lenient=False)
    if near_misses and (lenient := _attempt(read, set(), is_lenient=True)["samples"]):
        # NaN is unlike itself, so only the counts can be compared.
        if len(lenient) > len(result["samples"]):
            result |= {"near_misses": sorted(near_misses)[:8], "lenient_samples": lenient}
    return result


def _attempt(read: dict[str, Any], near_misses: set[str], is_lenient: bool) -> dict[str, Any]:
    """Whatever goes wrong with one source, the others are still read."""
    samples: list[Sample] = []
    blanks: list[Sample] = []
    terms = {name: with_spellings(read["query"].get(name), near_misses, is_lenient) for name in ("where", "context")}
    status, detail, path = "ok", "", None
    try:
        files = _fresh_files(read)
        path = files[0].path if len(files) == 1 else None
        for each in _import_reader(read["kind"]).read(files, Query(**read["query"] | terms)):
            (blanks if "blanks" in each else samples).append(each)
            if len(samples) > MAX_SAMPLES:
                raise Unreadable("unknown", f"{files[0].name} {TOO_MANY}")
    except Unreadable as problem:
        status, detail = problem.status, problem.detail
    except Exception as error:
        status, detail = "unknown", f"the {read['kind']} reader failed: {type(error).__name__}: {error}"
    kept = samples if status in ("ok", "cut-short") else []
    return {"status": status, "detail": detail, "path": path, "samples": kept, "blanks": blanks}


def _import_reader(kind: str) -> Any:
    reader = READERS[kind]
    try:
        return importlib.import_module(f"distlab.readers.{reader.module}")
    except ImportError as error:
        raise Unreadable(
            "unknown",
            f"the {kind} reader is not installed ({error}); pip install 'distlab[{reader.library}]'",
        ) from None


def _fresh_files(read: dict[str, Any]) -> list[File]:
    entries = read["files"]
    if read.get("within"):
        # The scenario's path may lead through a symlink, which only the node can follow.
        real = os.path.realpath(read["within"])
        entries = [each for each in entries if (each["path"] + "/").startswith(real.rstrip("/") + "/")]
        if not entries:
            raise Unreadable("missing", "")
    files = [File(each["path"], each["name"], _start(each), each["had_old_copy"]) for each in entries]
    fresh = [file for file in files if not file.start or os.path.getsize(file.path) > file.start]
    if not fresh:
        raise Unreadable("missing", f"{files[0].name} is only the caller's old copy; this run added nothing")
    return fresh


def _start(entry: dict[str, Any]) -> int:
    """Where this run's part begins, in a file that still opens with all of an earlier run's."""
    old = entry.get("old")
    return int(old["size"]) if old and digest_of(entry["path"], old["size"]) == old["digest"] else 0


def digest_of(path: str, size: int) -> str:
    """A digest of a file's first bytes."""
    digest = hashlib.sha256()
    with open(path, "rb") as stream:
        while size and (block := stream.read(min(size, 1 << 20))):
            digest.update(block)
            size -= len(block)
    return digest.hexdigest()


def main() -> None:
    # Libraries print, from C as well, so the reply gets the only descriptor for the real stdout.
    with os.fdopen(os.dup(1), "w") as reply:
        os.dup2(2, 1)
        json.dump(answer(json.load(sys.stdin.buffer)), reply)
    # Nothing here needs an orderly end, and a library's threads could hold it up.
    os._exit(0)


if __name__ == "__main__":
    main()
