from distlab.execution.stalls import StallWatch
from distlab.protocol.events import Exited
from support.histories import HistoryBuilder


def two_watched_ranks():
    job = HistoryBuilder(nodes=2, ranks_per_node=1)
    job.join()
    return job, StallWatch(job.history), [job.history.roster.processes[each] for each in job.launchers.values()]


def test_a_wait_for_a_slow_rank_does_not_count_once_that_rank_has_ended():
    job, watch, roots = two_watched_ranks()
    for now in (0, 30):
        watch.note(job.processes[1], "barrier", now)
        assert watch.stalled_for("train", roots, now) == 0

    job.by(0, Exited, status=0)
    assert watch.stalled_for("train", roots, 31) <= 0
    watch.note(job.processes[1], "barrier", 51)
    assert watch.stalled_for("train", roots, 52) == 20


def test_the_end_of_a_rank_that_moved_data_voids_the_wait_of_the_rank_that_it_released():
    job, watch, roots = two_watched_ranks()
    for now in range(4):
        watch.note(job.processes[0], f"sent {now}", now)
        watch.note(job.processes[1], "barrier", now)
        assert watch.stalled_for("train", roots, now) == 0

    job.by(0, Exited, status=0)
    assert watch.stalled_for("train", roots, 4) <= 0
    watch.note(job.processes[1], "barrier", 9)
    assert watch.stalled_for("train", roots, 9) == 5
