"""Who is behind, and which files are being saved, on made-up looks at a job."""

import pytest
from distlab.execution.present_ranks import present_ranks
from distlab.execution.sightings import RankState
from distlab.execution.until.catching_up import CatchingUp
from distlab.execution.until.saves import Saves
from distlab.protocol import events
from support.histories import HistoryBuilder

HERE, THERE = RankState("blocked", place=(("job.py", 9),)), RankState("blocked", place=(("job.py", 3),))
RUNNING, WAITING, FINISHED, ABSENT = map(RankState, ("running", "waiting", "finished", "absent"))


def after_the_line(steps_of_rank_1=0):
    """Rank 0 has printed "step 5" at time 0."""
    catching_up = CatchingUp()
    for rank, steps in enumerate((6, steps_of_rank_1)):
        for step in range(steps):
            catching_up.printed(rank, f"step {step} loss {0.1**step}", 0)
    catching_up.arrived.add(0)
    catching_up.begin(0, 0, "step 5 loss 1e-05")
    return catching_up


def behind(catching_up, lead, other, seconds=10):
    return [catching_up.behind({0: lead, 1: other}, now / 10) for now in range(int(seconds * 10))][-1]


def in_step(catching_up):
    return [catching_up.behind({rank: RankState("running", sent) for rank in (0, 1)}, 0) for sent in range(4)]


@pytest.mark.parametrize(
    ("lead", "other", "is_behind"),
    [
        (HERE, HERE, False),
        (HERE, WAITING, False),
        (HERE, FINISHED, False),
        (RUNNING, RUNNING, False),
        (HERE, THERE, True),
        (HERE, RUNNING, True),
        (HERE, ABSENT, True),
        (WAITING, RUNNING, True),
        (WAITING, WAITING, True),
        (FINISHED, THERE, True),
    ],
)
def test_a_silent_rank_is_judged_by_what_it_does(lead, other, is_behind):
    assert behind(after_the_line(), lead, other, seconds=0.1) == [1]
    assert behind(after_the_line(), lead, other) == [1] * is_behind


def test_a_silent_rank_that_goes_on_sending_is_in_step():
    assert in_step(after_the_line()) == [[1], [1], [1], []]


@pytest.mark.parametrize("other", [HERE, WAITING, FINISHED])
def test_a_rank_that_prints_such_lines_must_print_as_many(other):
    catching_up = after_the_line(steps_of_rank_1=4)
    assert behind(catching_up, HERE, other) == [1]
    catching_up.printed(1, "step 4 loss 0.5", 7)
    assert (catching_up.progressed_at, behind(catching_up, HERE, other)) == (7, [1])
    catching_up.printed(1, "step 5 loss 0.4", 8)
    assert behind(catching_up, HERE, other) == []


def test_a_rank_that_printed_only_at_first_is_in_step_once_it_leaves_lines_out():
    catching_up = after_the_line(steps_of_rank_1=1)
    assert in_step(catching_up)[-1] == [1]
    for step in (6, 7, 8):
        catching_up.printed(0, f"step {step} loss 0.1", 0)
    assert in_step(catching_up)[-1] == []


@pytest.mark.parametrize(("lead", "late"), [(HERE, []), (RUNNING, []), (WAITING, [1])])
def test_after_a_time_a_rank_is_behind_only_if_another_waits(lead, late):
    catching_up = CatchingUp(is_a_point_in_the_job=False)
    catching_up.begin(0)
    assert behind(catching_up, lead, THERE) == late


def test_the_ranks_are_those_of_the_latest_attempt_less_a_faults_victims():
    run = HistoryBuilder()
    run.add(events.FaultFired(index=0, kind="kill", target="", effect="", processes=[run.processes[3]]))
    run.by(3, events.Exited, status=-9)
    assert set(present_ranks(run.history, "train", set())) == {0, 1, 2}
    assert set(present_ranks(run.history, "train", {3})) == {0, 1, 2, 3}
    for rank in range(3):
        run.by(rank, events.Exited, status=1)
    run.plan, run.world = {"node0": [0]}, 2
    run.start_ranks()
    ranks = present_ranks(run.history, "train", set())
    assert {rank: each and each.id for rank, each in ranks.items()} == {0: run.processes[0], 1: None}


@pytest.mark.parametrize(
    ("grows", "moves_on", "reopens", "is_a_save"),
    [(1, 0, False, True), (0, 0, False, False), (1, 1, False, False), (1, 1, True, True)],
)
def test_a_log_is_told_from_a_save(grows, moves_on, reopens, is_a_save):
    saves, answers = Saves(), []
    for now in range(5):
        if reopens:
            saves.began_again("p", "file")
        answers.append(saves.unfinished({("p", "file"): now * grows}, {"p": now * moves_on}, now))
    assert (answers[0], answers[-1]) == (["file"], ["file"] * is_a_save)
    assert saves.unfinished({}, {}, 5) == []
