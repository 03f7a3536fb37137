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


def test_a_deadlock_in_a_groups_own_monitored_barrier(project):
    body = """
        dist.init_process_group("gloo")
        group = dist.new_group()
        RANK or dist.all_reduce(torch.ones(1))
        group.monitored_barrier()
    """
    finding = project.torch_job(body, hang_after=HANG_AFTER).only("hang")
    assert f"monitored_barrier at {project.line_of('monitored_barrier')}" in finding.message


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


THREADS = """
import concurrent.futures, queue, threading
from datetime import timedelta
dist.init_process_group("gloo")
store = dist.distributed_c10d._get_default_store()
"""


def test_waits_in_a_future_and_in_a_thread_are_a_hang_whatever_idle_threads_there_are(project):
    body = """
def beat():
    while True:
        time.sleep(0.2)
def prefetch(batches=queue.Queue(1)):
    for batch in range(9):
        batches.put(batch)
def receive():
    dist.recv(torch.ones(1), 0)
for target in (beat, prefetch):
    threading.Thread(target=target, daemon=True).start()
if RANK == 0:
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
else:
    concurrent.futures.ThreadPoolExecutor().submit(receive).result()
"""
    message = project.torch_job(THREADS + body, hang_after=HANG_AFTER).only("hang", [0, 1]).message
    future, thread = project.line_of("get_future"), project.line_of("dist.recv")
    assert message == f"rank 0 waits in all_reduce at {future}; rank 1 waits in recv at {thread}"


WAITS_THAT_END = {
    "the job's own timeout": """
try:
    store.wait(["optional"], timedelta(seconds=1.5))
except dist.DistError:
    pass
""",
    "a thread at work": """
def download():
    time.sleep(1.5)
    store.set("ready", "1")
store.wait(["ready"]) if RANK else threading.Thread(target=download, daemon=True).start()
""",
}


@pytest.mark.parametrize("what", WAITS_THAT_END)
def test_a_wait_that_something_will_end_is_no_hang(project, what):
    project.torch_job(f"{THREADS}{WAITS_THAT_END[what]}dist.barrier()", hang_after=0.6).assert_clean()


def test_a_rank_that_waits_for_its_dead_thread_is_the_cause(project):
    body = """
batches = queue.Queue()
threading.Thread(target=lambda: batches.put(1 / (1 - RANK)), daemon=True).start()
batches.get()
dist.barrier()
"""
    finding = project.torch_job(THREADS + body, hang_after=HANG_AFTER).only("rank-failed", [1])
    assert "ZeroDivisionError" in finding.message and finding.source == project.line_of("1 - RANK")
