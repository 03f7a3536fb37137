"""Who is blamed, and when no one is, depends on what the job did, and not on words or on how often it did it."""

import pytest
from distlab.history.coverage import recordable
from distlab.protocol import events
from distlab.scenario.model.scenario import Scenario
from hypothesis import given
from hypothesis import strategies as st
from support.histories import LIBRARY, PROJECT, HistoryBuilder, judge_history, stack, with_checks

WORDS = "network connect connected peer peers reach socket timeout refused resolve dial bootstrap unreachable"
SENTENCES = st.lists(st.sampled_from([*WORDS.split(), "output", "is", "NaN", "fully", "layer"]), min_size=1, max_size=6)


def fail(run, rank, kind, message, **more):
    run.by(rank, events.Raised, type=kind, message=message, stack=stack(40), **more)
    run.by(rank, events.Exited, status=1)
    return judge_history(run.scenario, run.finish("failed"))


def blamed(result):
    return [(finding.kind, finding.ranks) for finding in result.findings]


def take_turns(run, rounds, lock=lambda _: "out/lock", unguarded=None):
    for number in range(rounds):
        for rank in (0, 1):
            is_guarded = (number, rank) != unguarded
            is_guarded and run.write(rank, lock(number), "create")
            run.write(rank, "out/count.txt").size = 1
            is_guarded and run.write(rank, lock(number), "remove")


@pytest.mark.parametrize("rounds", [1, 200, 201, 1000])
def test_writes_under_a_lock_file_are_no_conflict_however_many(rounds):
    run = HistoryBuilder()
    run.join()
    take_turns(run, rounds)
    assert judge_history(run.scenario, run.finish()).verdict == "pass"


@pytest.mark.parametrize("when", [0, 500, 999])
def test_one_write_outside_the_lock_is_a_conflict_whenever_it_comes(when):
    run = HistoryBuilder()
    run.join()
    take_turns(run, 1000, unguarded=(when, 1))
    assert blamed(judge_history(run.scenario, run.finish())) == [("write-conflict", [0, 1])]


@pytest.mark.parametrize("name", ["out/repo.lock", "out/softlock"])
@pytest.mark.parametrize("written", [[], ["out/count.txt"]])
def test_a_lock_that_filelock_breaks_is_judged_by_what_it_guarded_whatever_its_name(name, written):
    """A node whose clock is ahead takes a new lock for a stale one, and moves it aside."""
    run = HistoryBuilder()
    run.join()
    in_filelock = [*stack(23), [f"{LIBRARY}/filelock/_soft.py", 60, "_acquire"]]
    for rank, how in ((0, "create"), (1, "move"), (1, "create")):
        run.by(rank, events.FileChanged, path=f"{PROJECT}/{name}", how=how, size=67, stack=in_filelock)
    for path in written:
        run.write(0, path).size = run.write(1, path).size = 1
    run.by(1, events.FileChanged, path=f"{PROJECT}/{name}", how="remove", size=67, stack=in_filelock)
    assert [each.path for each in judge_history(run.scenario, run.finish()).findings] == written


@pytest.mark.parametrize("second", [[[10, 20]], [[5, 20]]])
def test_a_file_that_was_followed_only_in_part_is_not_passed(second):
    run = HistoryBuilder()
    run.join()
    for rank, ranges in enumerate(([[0, 10]], second)):
        run.by(rank, events.FileChanged, path=f"{PROJECT}/a", how="update", size=9, ranges=ranges, is_partly_seen=True)
    files = judge_history(run.scenario, run.finish()).check("files")
    assert (files.verdict, files.reason_codes) == (
        ("fail", []) if second[0][0] < 10 else ("unknown", ["evidence-lost"])
    )


@given(SENTENCES, st.sampled_from([0.1, 5, 300]), st.sampled_from(["api.wandb.ai", "node7", None]))
def test_a_jobs_own_words_never_put_its_crash_down_to_the_network(words, seconds_later, name):
    run = HistoryBuilder()
    run.join()
    if name:
        run.by(1, events.LookupFailed, name=name)
    else:
        run.by(1, events.Dialled, address="203.0.113.9", port=443, outcome="no-route")
    run.wait(seconds_later)
    assert blamed(fail(run, 1, "ValueError", " ".join(words))) == [("rank-failed", [1])]


@pytest.mark.parametrize(
    ("kind", "message", "causes", "seconds_later", "is_excused"),
    [
        ("URLError", "<urlopen error [Errno -2] Name or service not known>", [], 0.1, True),
        (
            "RuntimeError",
            "the download failed",
            ["gaierror: [Errno -3] Temporary failure in name resolution"],
            300,
            True,
        ),
        ("RuntimeError", "gave up on https://data.example.org/a.zip", [], 30, True),
        ("ConnectError", "", [], 2, True),
        ("RuntimeError", "could not connect to the data server after 2 tries", [], 1, True),
        ("RuntimeError", "could not connect the two layers", [], 120, False),
        ("TimeoutError", "the loader took too long", [], 300, False),
    ],
)
def test_a_failed_download_is_still_the_labs_gap(kind, message, causes, seconds_later, is_excused):
    run = HistoryBuilder()
    run.join()
    run.by(1, events.LookupFailed, name="data.example.org")
    run.wait(seconds_later)
    result = fail(run, 1, kind, message, causes=causes)
    assert result.check("run").reason_codes == ["no-internet"] * is_excused and bool(result.findings) != is_excused


def after_rank_zero_has_finished(link=None, **settings):
    run = HistoryBuilder(nodes=2, ranks_per_node=1, **settings)
    run.join()
    if link:
        run.by(0, events.Listened, address="0.0.0.0", port=7000, requested=7000, stack=link)
        run.by(1, events.Dialled, address="10.0.0.2", port=7000, outcome="connected")
    run.by(0, events.Exited, status=0)
    return run


GLOOS_OWN = [*stack(3), [f"{LIBRARY}/torch/distributed/distributed_c10d.py", 9, "init_process_group"]]
ERRORS = [
    ("BrokenPipeError", "[Errno 32] Broken pipe"),
    ("ConnectionResetError", "[Errno 104] Connection reset by peer"),
]


@pytest.mark.parametrize(("kind", "message"), ERRORS)
@pytest.mark.parametrize("link", [None, GLOOS_OWN])
def test_a_ranks_own_broken_pipe_is_not_blamed_on_one_that_has_finished(kind, message, link):
    assert blamed(fail(after_rank_zero_has_finished(link), 1, kind, message)) == [("rank-failed", [1])]


@pytest.mark.parametrize(("kind", "message"), ERRORS)
def test_a_socket_to_a_rank_that_has_left_is(kind, message):
    assert blamed(fail(after_rank_zero_has_finished(stack(3)), 1, kind, message)) == [("left-early", [0])]


@pytest.mark.parametrize("was_a_socket", [False, True])
def test_the_watcher_tells_a_pipe_from_a_socket(was_a_socket):
    run = after_rank_zero_has_finished(stack(3), recorded=recordable(True, []))
    was_a_socket and run.by(1, events.ConnectionBroke)
    assert blamed(fail(run, 1, *ERRORS[0])) == [("left-early", [0]) if was_a_socket else ("rank-failed", [1])]


def expecting(run, kinds, **more):
    return Scenario.model_validate(run.scenario.model_dump(exclude_unset=True) | {"expect": kinds, **more})


@pytest.mark.parametrize("has_fired", [False, True])
def test_an_expected_finding_is_no_pass_if_the_fault_never_fired(has_fired):
    run = HistoryBuilder()
    run.join()
    has_fired and run.add(events.FaultFired(index=0, kind="delay", target="node1", effect="late"))
    run.by(1, events.Raised, type="KeyError", message="'loss'")
    scenario = expecting(run, ["rank-failed"], faults=[{"delay": {}, "when": {"output": "never"}}])
    result = judge_history(scenario, run.finish("failed"))
    assert result.verdict == ("pass" if has_fired else "unknown")
    assert result.check("faults").reason_codes == ["fault-never-fired"] * (not has_fired)


def test_an_expected_finding_passes_beside_a_check_that_was_turned_off():
    run = HistoryBuilder(watched=False)
    run.join()
    run.by(1, events.Raised, type="KeyError", message="'loss'")
    result = judge_history(expecting(run, ["rank-failed"]), run.finish("failed"))
    assert (result.verdict, result.check("files").reason_codes) == ("pass", ["not-watched"])


def test_an_expected_finding_hides_no_other_unknown_but_what_its_failure_caused():
    run = HistoryBuilder()
    run.join()
    run.by(1, events.Raised, type="KeyError", message="'loss'")
    scenario = expecting(run, ["rank-failed"], checks={"rank_zero_only": "a.pt", "replicas": True})
    assert judge_history(scenario, run.finish("failed")).verdict == "pass"
    run.add(events.EvidenceLost(evidence=["file-read"], cause="limit", detail="too many"))
    assert judge_history(scenario, run.history).verdict == "unknown"


@pytest.mark.parametrize(
    ("trouble", "verdict"),
    [
        (events.LabTrouble(check="metrics", reason="the job failed as one process; see /events-model/logs"), "fail"),
        (events.LabTrouble(reason="something of /events-model went wrong"), "fail"),
        (events.LabTrouble(reason="a line is damaged", code="evidence-lost"), "unknown"),
        (events.EvidenceLost(evidence=["recorded"], cause="limit", detail="too many"), "unknown"),
    ],
)
def test_a_wrong_metric_is_doubted_only_if_values_were_lost(trouble, verdict):
    run = HistoryBuilder()
    run.join()
    run.by(0, events.Recorded, name="loss", value=2)
    run.add(trouble)
    scenario = with_checks(run.scenario, metrics=[{"published": {"recorded": "loss"}, "equals": 1}])
    assert judge_history(scenario, run.finish()).check("metrics").verdict == verdict
