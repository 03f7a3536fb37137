"""What the lab keeps of a long run is small, and reads as plain lists and sets would."""

import math
import random
import tracemalloc
from array import array
from collections import Counter

import pytest
from distlab.history.runs import MissingEvidence, Run
from distlab.history.training import counting
from distlab.history.training.reading import read_trainees
from distlab.history.training.rows import Input, Inputs, Look, Looks, Loss, Losses, Steps
from distlab.lab.stored import StoredRun
from distlab.protocol.events import DataStored, Joined
from distlab.protocol.training import Step
from support.training import training_job

STACK = [["train.py", 3, "<module>"]]
ROWS = {
    Steps: [
        Step(number=1, time=0.5, site=2, optimizer=1, learning_rate=0.0),
        Step(number=2, time=-1.0, site=0, optimizer=0, gradient_norm=math.inf),
    ],
    Losses: [Loss(0, STACK, None, "ab", ""), Loss(1, [], -math.inf, "", ""), Loss(1, STACK, 0.0, "", "cd")],
    Inputs: [Input(0, STACK, array("Q", [2**64 - 1, 5]), 2, 2**40), Input(1, [], array("Q"), 0, 0)],
    Looks: [
        Look("before", 0, [], "0123ffffffff4567--------"),
        Look("after", 1, STACK, "--------", "89abcdef"),
        Look("use", 1, STACK, "--------", "", [0]),
        Look("settled", 1, [], ""),
    ],
}


@pytest.mark.parametrize("kind", ROWS)
def test_a_packed_list_reads_as_a_list(kind):
    rows, packed = ROWS[kind], kind(ROWS[kind])
    assert packed == rows and len(packed) == len(rows) and not kind()
    assert (packed[-1], packed[1:], list(reversed(packed))) == (rows[-1], rows[1:], rows[::-1])
    with pytest.raises(IndexError):
        packed[len(rows)]


@pytest.mark.parametrize("size", [0, 50, 20_000])
@pytest.mark.parametrize("lowest", [-100, 2**63])
def test_counting_in_parts_agrees_with_sets(size, lowest):
    draw = random.Random(size)
    one, two, three = ([lowest + 4 * draw.randrange(3 * size) for _ in range(size)] for _ in range(3))
    assert counting.count_different([one, two]) == len({*one, *two})
    assert sorted(counting.repeated([one, two])) == sorted(x for x, times in Counter(one + two).items() if times > 1)
    assert sorted(counting.in_several([one, two], [three])) == sorted({*one, *two} & {*three})
    assert counting.are_disjoint([one], [[each + 1 for each in one]])
    assert lowest > 0 or list(counting.in_order([one, two])) == sorted({*one, *two})


def opened_again(run):
    stored = StoredRun(run.folder.path)
    return Run(stored.scenario, stored.history, stored.folder)


def test_a_step_costs_the_lab_little_more_than_its_digests(project):
    steps, digest_bytes = 600, 8 * (8 + 4 + 8 + 8) + 4 * 4
    run = opened_again(training_job(project, f"fit(DDP(net()), split_loader(rows({2 * 8 * steps})))").assert_passed())
    tracemalloc.start()
    try:
        trainees = read_trainees(run)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [len(each.steps) for each in trainees] == [steps, steps]
    assert peak / (2 * steps) < 2.5 * digest_bytes


def test_a_record_that_is_cut_short_is_read_and_one_that_is_damaged_is_not(project):
    finished = training_job(project, "fit(DDP(net()), split_loader(rows()))").assert_passed()
    file = next(finished.folder.data.glob("*training*"))
    whole = file.read_bytes()
    file.write_bytes(whole + b'{"record":"st')
    assert [len(each.steps) for each in read_trainees(opened_again(finished))] == [4, 4]
    file.write_bytes(whole + b'{"record":"step","number":-1,"time":0,"site":0,"optimizer":0}\n')
    with pytest.raises(MissingEvidence, match="cannot read"):
        read_trainees(opened_again(finished))


def test_the_times_of_steps_do_not_depend_on_when_the_lab_heard_of_them(project):
    finished = training_job(project, "fit(DDP(net()), split_loader(rows()))").assert_passed()
    prompt, late = opened_again(finished), opened_again(finished)
    for stored in late.history.of(DataStored):
        stored.time += 5
    times, late_times = ([step.time for step in read_trainees(run)[0].steps] for run in (prompt, late))
    assert times == late_times and prompt.history.of(Joined)[0].time < times[0] < prompt.history.ending("main").time
