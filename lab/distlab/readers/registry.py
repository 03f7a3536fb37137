"""The file readers, by the key that names them in a scenario.

A reader is a module with `read(files, query)`, which yields samples and raises `Unreadable`.
"""

from __future__ import annotations

from typing import NamedTuple


class Reader(NamedTuple):
    module: str
    files: str
    """Matches the paths that it reads in a folder."""
    library: str | None = None
    """The package that it imports, which is also the name of distlab's extra for it."""


READERS = {
    "json": Reader("json_file", r"(?i)\.(json|jsonl|ndjson)$"),
    "csv": Reader("csv_file", r"(?i)\.(csv|tsv)$"),
    "tensorboard": Reader("tensorboard_log", r"tfevents[^/]*$", "tensorboard"),
    "aim": Reader("aim_repo", r"/(meta|seqs)/chunks/[^/]+/(CURRENT|\d+\.log|\d+\.sst)$", "aim"),
    "wandb": Reader("wandb_run", r"\.wandb$", "wandb"),
    "tune": Reader("tune_experiment", r"/(experiment_state-[^/]*|result)\.json$", "ray"),
}
