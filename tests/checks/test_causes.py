"""The cause is found from what the job did, and the fix is one that fits it."""

import pytest
from distlab.checks.files.private_disks import sharing_fix
from distlab.history.coverage import recordable
from distlab.protocol import events
from distlab.scenario.model.scenario import Scenario
from hypothesis import given
from hypothesis import strategies as st
from support.histories import LIBRARY, PROJECT, HistoryBuilder, judge_history, stack

PHRASES = """
    could not connect | download failed | Connection closed by peer | Connection refused | Broken pipe | Socket Timeout
    | Timed out waiting 300ms | Address already in use | cannot bind | in use | 8000 | No such file or directory
    | missing | not found | see out/model.pt | Name or service not known | No space left on device | HF_HUB_OFFLINE
    | Network is unreachable | failed to connect | CheckpointException ranks:dict_keys([0]) | EnforceNotMet
    | loss is NaN
"""
WORDING = st.lists(st.sampled_from([each.strip() for each in PHRASES.split("|")]), max_size=4).map(", ".join)
TRY, STOP = 20, 40


def new_run(**settings):
    run = HistoryBuilder(recorded=recordable(True, []), **settings)
    run.join()
    return run


def essence(run, how="failed"):
    result = judge_history(run.scenario, run.finish(how))
    return result.verdict, result.check("run").reason_codes, [(each.kind, each.ranks) for each in result.findings]


def look_up(run):
    run.by(2, events.LookupFailed, name="data.example.org")
    run.by(2, events.Caught, how="lookup", type="gaierror", message="", stack=stack(TRY))


def keep_on_node0(run):
    run.write(0, "out/model.pt")
    run.add(events.FileKept(disk="node0", path=f"{PROJECT}/out/model.pt", size=1))


def miss(run):
    run.write(1, "out/vocabulary")
    run.add(events.FileKept(disk="node0", path=f"{PROJECT}/out/vocabulary", size=1))
    run.by(2, events.FileRead, path=f"{PROJECT}/out/vocabulary", found=False, stack=stack(TRY))


def dial(run):
    run.by(2, events.Dialled, address="10.0.0.2", port=7000, outcome="refused", stack=stack(TRY))


def bind(run):
    run.by(2, events.Bound, address="0.0.0.0", port=8000, requested=8000, error="EADDRINUSE", stack=stack(TRY))


def leave(run):
    run.by(0, events.Exited, status=0)


@given(
    st.lists(st.sampled_from([look_up, keep_on_node0, miss, dial, bind, leave]), unique=True),
    st.sampled_from([0, 2, 100]),
    st.sampled_from(["ValueError", "RuntimeError", "BadConfig", "an exit"]),
    st.sampled_from([TRY, STOP - 1]),
    WORDING,
)
def test_rewording_the_jobs_own_error_changes_no_verdict_kind_or_rank(before, seconds_later, kind, deciding, words):
    def outcome(message):
        run = new_run()
        for happen in before:
            happen(run)
        run.wait(seconds_later)
        file = f"{PROJECT}/train.py"
        stop = {"message": message, "stack": stack(STOP), "decided_by": [[file, deciding, deciding]]}
        if kind == "an exit":
            run.by(2, events.Quitting, status=1, **stop)
        else:
            run.by(2, events.Raised, type=kind, raised_in=[file], **stop)
        run.by(2, events.Exited, status=1, last_output=[message])
        return essence(run)

    assert outcome(words) == outcome("kaputt")


@pytest.mark.parametrize("before", [keep_on_node0, bind])
def test_nor_does_the_english_that_it_prints_before_it_exits(before):
    run = new_run()
    before(run)
    run.by(2, events.Quitting, status=1, stack=stack(STOP), decided_by=[])
    run.by(2, events.Exited, status=1, last_output=["a label is missing or in use; see out/model.pt"])
    assert essence(run)[2] == [("rank-failed", [2])]


def test_the_same_words_from_a_library_do_identify_an_error():
    run = new_run()
    leave(run)
    run.by(2, events.Raised, type="RuntimeError", message="Connection closed by peer", raised_in=[f"{LIBRARY}/gloo.py"])
    assert essence(run)[2] == [("left-early", [0, 1, 3])]


def call(run, rank, size=9):
    fields = {"operation": "all_reduce", "shapes": [[size]], "dtypes": ["Float"], "stack": stack(30)}
    run.by(rank, events.Collective, group="0", sequence=1, **fields)


@given(st.integers(0, 3), st.integers(0, 3))
def test_whichever_rank_gloo_aborts_the_one_that_differed_is_blamed(odd, aborted):
    run = new_run()
    for rank in range(4):
        call(run, rank, 300 if rank == odd else 9)
    run.by(aborted, events.Exited, status=-6)
    assert essence(run)[2] == [("rank-failed", [odd])]


def test_an_abort_amid_matching_collectives_is_the_ranks_own():
    run = new_run()
    for rank in range(4):
        call(run, rank)
    run.by(1, events.Exited, status=-6)
    assert essence(run)[2] == [("rank-failed", [1])]


def fail_in_call(run, rank, message, line=30, is_fatal=True):
    fields = {"type": "RuntimeError", "message": message, "stack": stack(line)}
    run.by(rank, events.Caught, how="call", waited_s=0.5, **fields)
    is_fatal and run.by(rank, events.Raised, **fields)


TIMED_OUT, CLOSED = "Timed out waiting 500ms for recv operation to complete", "Connection closed by peer"


@given(st.permutations(range(4)), st.booleans())
def test_whichever_rank_times_out_the_one_that_was_not_there_is_blamed(order, comes_late):
    slow, first, *others = order
    run = new_run()
    run.by(0, events.GroupFormed, group="0", ranks=[0, 1, 2, 3])
    for rank in (first, *others):
        call(run, rank)
    for rank in (first, *others):
        fail_in_call(run, rank, TIMED_OUT if rank == first else CLOSED)
    if comes_late:
        run.wait(3)
        call(run, slow)
        fail_in_call(run, slow, CLOSED)
    assert essence(run)[2] == [("rank-failed", [slow])]


def test_a_deadlock_that_the_groups_timeout_ends_is_a_hang():
    run = new_run()
    for rank in range(4):
        fail_in_call(run, rank, CLOSED if rank else TIMED_OUT, line=10 if rank == 2 else 30)
    assert essence(run)[2] == [("hang", [2])]


@pytest.mark.parametrize("plan", [None, "a fault", "a timeout", "a new group", "a restart"])
def test_a_swallowed_lost_peer_fails_the_job_unless_it_was_planned_for(plan):
    run = new_run(ranks_per_node=1)
    plan == "a fault" and run.add(events.FaultFired(index=0, kind="partition", target="node1", effect="cut"))
    plan == "a timeout" and fail_in_call(run, 1, TIMED_OUT, is_fatal=False)
    fail_in_call(run, 0, CLOSED, is_fatal=False)
    if plan == "a restart":
        for rank in (0, 1):
            run.by(rank, events.Exited, status=1)
        run.start_ranks()
    plan in ("a new group", "a restart") and run.join()
    assert essence(run, "finished")[2] == ([] if plan else [("left-early", [1])])


def test_a_group_of_one_is_a_mismatch_only_in_place_of_the_jobs_own():
    run = HistoryBuilder()
    for rank in range(4):
        run.by(rank, events.Joining, rank=0, world=1)
        run.by(rank, events.Joined, rank=0, world=1)
    assert essence(run, "finished")[2] == [("world-mismatch", [0, 1, 2, 3])]


def fix_for_taken_port(run, binder, holder):
    run.add(events.Bound(process=binder, address="::", port=8000, requested=8000, error="EADDRINUSE", holder=holder))
    run.add(events.Raised(process=binder, type="OSError", message="[Errno 98] Address already in use"))
    return judge_history(run.scenario, run.finish("failed")).findings[0].fix


def test_two_launchers_on_one_node_need_no_other_port():
    run = HistoryBuilder()
    for rank in (0, 1):
        run.by(rank, events.Identified, role="launcher")
    assert "--launcher per-node" in fix_for_taken_port(run, run.processes[1], run.processes[0])


@pytest.mark.parametrize(("hosts_the_store", "advice"), [(True, "only rank 0"), (False, "LOCAL_RANK")])
def test_two_ranks_need_another_port_only_if_both_should_listen(hosts_the_store, advice):
    run = HistoryBuilder()
    hosts_the_store and run.by(1, events.Rendezvous, host="node0", port=8000, server=True)
    assert advice in fix_for_taken_port(run, run.processes[1], run.processes[0])


def crash(run, rank, kind):
    run.by(rank, events.Raised, type=kind, message="no", stack=stack(STOP))
    run.by(rank, events.Exited, status=1)


@pytest.mark.parametrize(("kind", "is_apart"), [("KeyError", True), ("ValueError", False)])
def test_a_different_error_of_another_ranks_own_is_not_given_as_a_consequence(kind, is_apart):
    run = new_run()
    crash(run, 0, "ValueError")
    crash(run, 3, kind)
    (finding,) = judge_history(run.scenario, run.finish("failed")).findings
    told = [any(f"rank 3 raised {kind}" in each for each in part) for part in (finding.evidence, finding.consequences)]
    assert told == [is_apart, not is_apart]


def test_the_summary_of_ports_names_a_launchers_port_too():
    run = new_run()
    run.add(events.Listened(process=run.launchers["node0"], address="0.0.0.0", port=29500, requested=29500))
    summary = judge_history(run.scenario, run.finish()).check("ports").summary
    assert summary.startswith("only launchers took a fixed port: 29500")


@pytest.mark.parametrize(("opener", "is_hydras"), [(f"{LIBRARY}/hydra/config.py", True), (f"{LIBRARY}/log.py", False)])
def test_lost_appends_to_hydras_log_name_its_setting(opener, is_hydras):
    run, path = new_run(shared=[PROJECT]), f"{PROJECT}/train.log"
    for rank in (0, 2):
        run.by(rank, events.FileChanged, path=path, how="append", stack=[*stack(TRY), [opener, 1, "configure"]])
    run.by(2, events.AppendsLost, path=path, size=5)
    (finding,) = judge_history(run.scenario, run.finish()).findings
    assert any("hydra.job_logging" in each for each in finding.evidence) == is_hydras
    assert finding.what == ["lost-appends"]


@pytest.mark.parametrize("has_joined", [False, True])
def test_a_conflict_under_rank_zero_only_says_why_only_before_the_group_exists(has_joined):
    run = HistoryBuilder(recorded=recordable(True, []), shared=[PROJECT])
    if has_joined:
        run.join()
    wrapped = [[f"{LIBRARY}/lightning_utilities/core/rank_zero.py", 42, "wrapped_fn"], *stack(TRY)]
    for rank in (0, 2):
        run.by(rank, events.FileChanged, path=f"{PROJECT}/tags.log", how="overwrite", size=1, stack=wrapped)
    (finding,) = judge_history(run.scenario, run.finish()).findings
    assert ("until a Trainer exists" in finding.fix) != has_joined


def test_a_summary_does_not_deny_what_was_accepted():
    run = new_run(shared=[PROJECT])
    for rank in (0, 2):
        run.by(rank, events.FileChanged, path=f"{PROJECT}/tags.log", how="overwrite", size=1, stack=stack(TRY))
    scenario = Scenario.model_validate(run.scenario.model_dump(exclude_unset=True) | {"accept": ["write-conflict"]})
    assert judge_history(scenario, run.finish()).check("files").summary.startswith("apart from what is accepted, no ")


@pytest.mark.parametrize(("path", "advice"), [("/tmp/first.pt", "--nodes 1"), ("/data/first.pt", "--shared /data")])
def test_nobody_is_told_to_share_tmp(path, advice):
    assert advice in sharing_fix(new_run().history, path)


def test_a_checkpoint_beside_the_project_is_shared_by_the_folder_that_the_job_made():
    run, outputs = new_run(), PROJECT.rpartition("/")[0] + "/outputs"
    for path, how in ((outputs, "mkdir"), (f"{outputs}/first", "mkdir"), (f"{outputs}/first/last.pt", "create")):
        run.by(0, events.FileChanged, path=path, how=how)
    assert "--shared ../outputs if" in sharing_fix(run.history, f"{outputs}/first/last.pt")
