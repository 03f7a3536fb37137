"""What must hold of the checks for any history."""

from distlab.history.history import History
from distlab.history.result import FAILURE_KINDS
from distlab.protocol import events
from hypothesis import given
from hypothesis import strategies as st
from support.histories import PROJECT, HistoryBuilder, judge_history, stack, with_checks

RANKS = st.integers(0, 3)
WRITES = st.lists(
    st.tuples(RANKS, st.sampled_from(["a.pt", "b.pt", "log.txt"]), st.sampled_from(["overwrite", "append"]))
)
PORTS, ADDRESSES = st.sampled_from([29500, 7000]), st.sampled_from(["127.0.0.1", "10.0.0.2", "10.0.0.3", "0.0.0.0"])
ERRORS = st.sampled_from(["Connection closed by peer", "Address already in use", "No such file: a.pt", "a bug"])


def happening(kind, **fields):
    return st.tuples(RANKS, st.just(kind), st.fixed_dictionaries(fields))


TROUBLE = st.lists(
    happening(events.Raised, type=st.just("OSError"), message=ERRORS)
    | happening(events.Exited, status=st.sampled_from([0, 1, -9]))
    | happening(
        events.Bound, address=ADDRESSES, port=PORTS, requested=PORTS, error=st.sampled_from([None, "EADDRINUSE"])
    )
    | happening(events.Listened, address=ADDRESSES, port=PORTS, requested=PORTS)
    | happening(events.Dialled, address=ADDRESSES, port=PORTS, outcome=st.sampled_from(["refused", "no-answer"]))
    | happening(events.Rendezvous, host=st.sampled_from(["node0", "localhost"]), port=PORTS)
    | happening(events.Snapshot, call=st.sampled_from([None, "barrier"]), stack=st.builds(stack, st.integers(1, 2)))
    | happening(events.LookupFailed, name=st.just("node0")),
    max_size=10,
)


def guarded(run):
    return with_checks(run.scenario, rank_zero_only=["*.pt"])


def run_that_writes(writes, **settings):
    run = HistoryBuilder(**settings)
    run.join()
    for rank, path, how in writes:
        # What one line does to several files is one finding.
        run.write(rank, path, how, line=sum(path.encode())).size = 1
    run.finish()
    return run


@given(WRITES)
def test_exactly_the_other_ranks_that_wrote_a_dump_are_blamed(writes):
    run = run_that_writes(writes)
    findings = judge_history(guarded(run), run.history).check("rank_zero_only").findings
    blamed = {(rank, each.path) for each in findings if each.kind == "non-zero-writer" for rank in each.ranks}
    dumps = {(rank, path) for rank, path, _ in writes if path.endswith(".pt")}
    assert blamed == {(rank, path) for rank, path in dumps if rank}
    assert any(each.kind == "dump-missing" for each in findings) == all(rank for rank, _ in dumps)


@given(WRITES, st.booleans())
def test_exactly_the_files_that_two_ranks_overwrote_on_one_disk_conflict(writes, is_shared):
    run = run_that_writes(writes, shared=[PROJECT] * is_shared)
    overwrites = {(rank, path, 0 if is_shared else rank // 2) for rank, path, how in writes if how == "overwrite"}
    expected = {one[1] for one in overwrites for other in overwrites if one[0] != other[0] and one[1:] == other[1:]}
    assert {each.path for each in judge_history(run.scenario, run.history).findings} == expected


@given(TROUBLE, st.sampled_from(["failed", "stalled", "timeout"]))
def test_a_job_that_did_not_finish_gets_exactly_one_failure(trouble, how):
    run = HistoryBuilder()
    for rank, kind, fields in trouble:
        run.by(rank, kind, **fields)
    run.add(events.JobEnded(job=run.job, how=how))
    result = judge_history(run.scenario, run.history)
    assert [each.kind in FAILURE_KINDS for each in result.findings] == [True], result.reasons


@given(st.data())
def test_a_history_that_is_cut_short_never_passes(data):
    run = run_that_writes([(0, "a.pt", "overwrite")])
    assert judge_history(guarded(run), run.history).verdict == "pass"
    kept = run.history.events[: data.draw(st.integers(0, len(run.history.events) - 1))]
    assert judge_history(guarded(run), History(kept)).verdict == "unknown"
