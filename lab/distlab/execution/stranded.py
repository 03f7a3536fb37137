"""Tells when a rank of MPI has failed, and its launcher leaves the others waiting for it."""

from __future__ import annotations

from distlab.history.history import History
from distlab.protocol.launched_ranks import starts_ranks

# By then a launcher that means to stop its ranks has done so, and a script around it may try again.
_PATIENCE_S = 3.0


def has_stranded_ranks(history: History, job: str, now: float) -> bool:
    """After an exception, mpi4py waits in MPI_Finalize for ranks that wait in a collective, and none ever exits."""
    ranks = [each for each in history.roster.principals(job) if each.parent and starts_ranks(each.parent.argv)]
    ranks = [each for each in ranks if each.role == "rank"]
    failed_at = [each.raised.time if each.raised else each.ended for each in ranks if history.has_failed(each)]
    return any(not each.exit and each.started < time < now - _PATIENCE_S for time in failed_at for each in ranks)
