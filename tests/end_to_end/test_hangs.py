"""A deadlock is named with its ranks and lines, and slowness is never taken for one."""

import pytest
from support.hangs import DEADLOCK, HANG_AFTER, SLOW_JOBS


@pytest.fixture
def project(warm_and_cold):
    return warm_and_cold


def test_the_odd_rank_comes_first_with_its_line(project):
    finding = project.torch_job(DEADLOCK, ranks_per_node=2, hang_after=HANG_AFTER).only("hang", [2])
    odd, others = project.line_of("dist.recv"), project.line_of("the others")
    assert finding.message == f"rank 2 waits in recv at {odd}; ranks 0, 1, 3 wait in barrier at {others}"


def test_a_deadlock_under_torchrun(project):
    project.torch_job(DEADLOCK, launcher="torchrun", ranks_per_node=2, hang_after=2).only("hang", [2])


def test_a_rank_that_raised_and_hung_in_its_handler_shows_its_exception(project):
    run = project.torch_job(
        """
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        try:
            if RANK == 1:
                raise MemoryError("the batch is too large")
            model(torch.ones(2)).backward()
        except MemoryError:
            dist.broadcast(torch.ones(1), 0)
        """,
        nodes=3,
        hang_after=HANG_AFTER,
    )
    finding = run.only("hang", [1])
    assert f"MemoryError: the batch is too large, raised at {project.line_of('too large')}" in finding.message
    assert f"rank 1 called broadcast(float[1]) at {project.line_of('broadcast')}" in " ".join(finding.evidence)


def test_ranks_that_wait_for_one_that_does_not_exist_are_stuck_in_rendezvous(project):
    run = project.torch_job('dist.init_process_group("gloo", world_size=3)', hang_after=2)
    assert run.kinds == ["hang", "world-mismatch"], repr(run)
    assert "init_process_group" in next(each for each in run.result.findings if each.kind == "hang").message


@pytest.mark.parametrize("slowness", SLOW_JOBS)
def test_a_slow_rank_is_no_hang(project, slowness):
    project.torch_job(SLOW_JOBS[slowness], hang_after=HANG_AFTER).assert_clean()


def test_a_slow_transfer_is_no_hang(project):
    faults = [{"bandwidth": {"mbit": 8}, "when": {"output": "joined"}}]
    body = 'dist.init_process_group("gloo")\nprint("joined")\ntime.sleep(0.5)\ndist.all_reduce(torch.ones(1_000_000))'
    project.torch_job(body, hang_after=2, set={"faults": faults}).assert_clean()


def test_the_clock_stops_while_a_fault_waits_to_heal_or_a_node_has_yet_to_start(project):
    body = 'dist.init_process_group("gloo")\nprint("joined")\ntime.sleep(0.5)\ndist.barrier()'
    faults = [{"partition": [["node0"], ["node1"]], "when": {"output": "joined"}, "for": 3}]
    late = ["late-node: {seconds: 3}"]
    project.torch_job(body, hang_after=2, condition=late, set={"faults": faults}).assert_clean()


def test_a_partition_that_never_heals_is_named_in_the_hang(project):
    body = 'dist.init_process_group("gloo")\nprint("joined")\nwhile True: dist.barrier(); time.sleep(0.1)'
    faults = [{"partition": [["node0"], ["node1"]], "when": {"output": "joined"}}]
    run = project.torch_job(body, hang_after=2, set={"faults": faults})
    assert "partition" in repr(run) and run.kinds in (["hang"], ["unreachable"])
