"""Stands in for the Slurm programs that the lab lacks, so that a job which needs one is told so."""

from __future__ import annotations

import sys

from distlab.probe import channel
from distlab.protocol.events import LabTrouble, Remark

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

REFUSAL = "the lab's Slurm does not support"


def refuse(what: str, is_vital: bool = False) -> NoReturn:
    """Ends the program. If it `is_vital`, the run cannot pass even though the script goes on.

    `what` may end with advice, after a semicolon.
    """
    if is_vital:
        text = f"{REFUSAL} {what}" + ("" if "; " in what else "; take it out for this run")
        channel.emit(LabTrouble(reason=text, code="slurm-unsupported"))
    else:
        text = f"{REFUSAL} {what}, which the job ran"
        channel.emit(Remark(kind="launcher", message=text, code="slurm-unsupported"))
    # A failure that follows from this is known by these words in its output.
    sys.exit(f"distlab: {text}")


def main() -> None:
    refuse(f"`{sys.argv[1]}`")
