import pytest
from distlab.checks.training.replicas import ReplicasCheck
from distlab.checks.training.replicas_probe import ReplicaDigest
from distlab.history.records import from_record
from distlab.history.runs import Run, Runs
from distlab.protocol import events
from distlab.scenario.model.declarations import NoSettings
from support.forked_ranks import PROGRAMS, case_names, run_cases
from support.histories import HistoryBuilder, judge_history, with_checks

PROGRAM = PROGRAMS / "replicas.py"
STEP_LINE = next(n for n, line in enumerate(PROGRAM.read_text().splitlines(), 1) if "# the step" in line)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return run_cases(PROGRAM.name, tmp_path_factory)


def replay(run, ranks):
    """Adds what real ranks sent to a history."""
    for number, rank in enumerate(ranks):
        assert rank.error is None, rank.traceback
        for record in rank.events:
            run.add(from_record({**record, "process": run.processes[number]}))
    return run


def run_of(ranks):
    return replay(HistoryBuilder(nodes=len(ranks), ranks_per_node=1, project=str(PROGRAMS)), ranks)


def check(run, how="finished"):
    return ReplicasCheck().judge(NoSettings(), Runs(Run(run.scenario, run.finish(how))))


@pytest.mark.parametrize(
    ("name", "ranks", "step", "parameter"),
    [
        ("bypass", [0, 1, 2], 3, "0.weight"),
        ("skipped_step", [1], 3, "0.weight"),
        ("skipped_last_step", [2], 5, "0.weight"),
        ("skipped_only_step", [0], 1, "0.weight"),
        ("one_parameter_late_in_a_long_run", [1], 251, "2.bias"),
        ("skipped_step_after_join", [0], 5, "0.weight"),
    ],
)
def test_drift_is_named_by_rank_step_parameter_and_line(cases, name, ranks, step, parameter):
    (finding,) = check(run_of(cases[name])).findings
    assert (finding.kind, finding.job, finding.ranks) == ("replica-drift", "train", ranks)
    assert finding.nodes == [f"node{rank}" for rank in ranks]
    assert finding.source == f"replicas.py:{STEP_LINE}"
    assert f"parameter {parameter} differs" in finding.message
    assert f"step {step} at" in finding.message
    assert ("on every rank or on none" in finding.fix) == name.startswith("skipped")


@pytest.mark.parametrize("name", [name for name in case_names(PROGRAM.name) if name.startswith("correct")])
def test_correct_training_passes(cases, name):
    outcome = check(run_of(cases[name]))
    assert (outcome.findings, outcome.unknown) == ([], [])
    assert "agreed after" in outcome.summary


def test_a_long_run_sends_fewer_events_than_steps(cases):
    assert len(cases["one_parameter_late_in_a_long_run"][0].events) < 240


def test_a_rank_that_crashed_before_its_step_skipped_nothing(cases):
    run = run_of(cases["skipped_last_step"])
    run.by(2, events.Raised, type="ValueError", message="bad batch")
    assert check(run, "failed").findings == []


def test_a_rank_that_was_stopped_before_its_step_skipped_nothing(cases):
    run = run_of(cases["skipped_last_step"])
    run.by(2, events.Exited, status=0, signalled_by="lab")
    assert check(run, "until").findings == []


def test_attempts_are_not_compared_with_each_other(cases):
    run = run_of(cases["correct_zero"])
    for rank in range(3):
        run.by(rank, events.Exited, status=-9)
    run.start_ranks()
    outcome = check(replay(run, cases["correct_join"]))
    assert (outcome.findings, outcome.unknown) == ([], [])


def test_nothing_to_compare_is_unknown(cases):
    assert "DistributedDataParallel" in check(HistoryBuilder()).nothing_to_check
    assert "two ranks or more" in check(run_of(cases["correct_zero"][:1])).nothing_to_check
    run = HistoryBuilder()
    for rank in range(4):
        run.by(rank, ReplicaDigest, model=1, step=0, digests={"weight": "00000000"})
    assert "at least one step" in check(run).nothing_to_check
    assert judge_history(with_checks(run.scenario, replicas=True), run.history).check("replicas").verdict == "unknown"


def test_the_check_is_off_unless_asked_for(cases):
    run = run_of(cases["bypass"])
    run.join()
    assert judge_history(run.scenario, run.finish()).verdict == "pass"
    assert judge_history(with_checks(run.scenario, replicas=True), run.history).verdict == "fail"
