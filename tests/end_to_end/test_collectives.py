"""The `collectives` check, on real ranks."""

import textwrap

import pytest
from distlab.history.collectives import call_logs
from distlab.probe.torch.folding import UNFOLDED_CALLS
from distlab.protocol.events import Collective, CollectivesFolded, EvidenceLost

JOIN = 'dist.init_process_group("gloo")\n'
THREE = {"nodes": 3}


def run_ranks(project, body, **options):
    return project.torch_job(JOIN + textwrap.dedent(body).lstrip("\n"), **options)


def summary(run):
    return next(check.summary for check in run.assert_passed().result.checks if check.name == "collectives")


def why_skipped(run):
    return next(each.reason for each in run.result.not_checked if each.name == "collectives")


@pytest.mark.parametrize(
    ("call", "odd", "usual"),
    [
        ("all_reduce(torch.ones(4, dtype=torch.int32 if RANK == 1 else torch.float32))", "int[4]", "float[4]"),
        ("all_reduce(torch.ones(2, 3) if RANK == 1 else torch.ones(3, 2))", "float[2, 3]", "float[3, 2]"),
        ("all_reduce(torch.ones(4), dist.ReduceOp.MAX if RANK == 1 else dist.ReduceOp.SUM)", "MAX", "SUM"),
        ("broadcast(torch.ones(4, dtype=torch.int32 if RANK == 1 else torch.float32), 0)", "int[4]", "float[4]"),
    ],
    ids=["type", "shape", "op", "broadcast"],
)
def test_a_call_that_differs_is_blamed_on_the_odd_rank(project, call, odd, usual):
    finding = run_ranks(project, f"dist.barrier()\ndist.{call}\ndist.barrier()", **THREE).only(
        "collective-mismatch", [1]
    )
    first, rest = finding.message.split("; ")
    assert "collective 2 does not match: rank 1 called" in first and odd in first
    assert rest.startswith("ranks 0, 2 called") and usual in rest
    assert (finding.source, finding.nodes) == (project.line_of(call), ["node1"])


def test_each_rank_names_itself_as_the_root(project):
    body = """
    work = dist.broadcast(torch.ones(4), src=RANK, async_op=True)
    barrier()
    os._exit(0)
    """
    finding = run_ranks(project, body).only("collective-mismatch", [0, 1])
    assert "root 0" in finding.message and "root 1" in finding.message


def test_an_async_call_that_no_peer_answers(project):
    body = """
    dist.barrier()
    if RANK == 2:
        dist.all_reduce(torch.ones(4), async_op=True)
    """
    finding = run_ranks(project, body, **THREE).only("collective-mismatch", [2])
    assert "never answered" in finding.message and "ranks 0, 1 finished without it" in finding.message
    assert finding.source == project.line_of("async_op")


@pytest.mark.parametrize(
    ("first", "second", "ranks", "words"),
    [
        ("work = dist.isend(x, 1)", "pass", [0], "rank 0 sent rank 1 1 message at job.py:5, and it received none"),
        ("pass", "work = dist.irecv(x, 0)", [1], "rank 1 asked for 1 message from rank 0 at job.py:7"),
        ("dist.send(x.int(), 1)", "dist.recv(x, 0)", [0, 1], "int32 at job.py:5, which rank 1 received as float32"),
    ],
    ids=["send", "receive", "type"],
)
def test_messages_that_do_not_pair_up(project, first, second, ranks, words):
    run = run_ranks(project, f"x = torch.ones(4)\nif RANK == 0:\n    {first}\nelse:\n    {second}\ndist.barrier()")
    assert words in run.only("collective-mismatch", ranks).message


def test_what_ranks_may_rightly_do_differently(project):
    body = """
    from torch.distributed.algorithms.join import Join
    import torch.distributed._functional_collectives as functional
    if RANK == 0:
        dist.all_reduce(torch.tensor(1.0), dist.ReduceOp.MAX)
        dist.broadcast(torch.ones(2, 3), 0)
    else:
        functional.all_reduce(torch.ones(1), "max", dist.group.WORLD).wait()
        dist.broadcast(torch.empty(6), 0)
    dist.all_to_all_single(torch.empty(6), torch.ones(3 * RANK + 3), [1, 2, 3], [RANK + 1] * 3)
    dist.scatter(torch.empty(2), [torch.ones(2)] * 3 if RANK == 1 else None, src=1)
    dist.gather(torch.ones(2), [torch.empty(2) for _ in range(3)] if RANK == 2 else None, dst=2)
    dist.all_gather_object([None] * 3, "x" * 100 * RANK)
    dist.gather_object("x" * 100 * RANK, [None] * 3 if RANK == 0 else None)
    dist.broadcast_object_list([{"a": 1} if RANK == 0 else None])
    dist.scatter_object_list([None], ["a", "bbb", "c" * 99] if RANK == 0 else None)
    dist.monitored_barrier()
    for ranks in ([0, 1], [1, 2]):
        group = dist.new_group(ranks)
        for _ in range(ranks[0] + 1) if RANK in ranks else ():
            dist.reduce(torch.ones(ranks[1]), ranks[1], group=group)
        if RANK in ranks:
            dist.send(torch.ones(1), ranks[1], group) if RANK == ranks[0] else dist.recv(torch.ones(1), ranks[0], group)
            dist.destroy_process_group(group)
    for tag in range(100):
        [dist.recv(torch.ones(1), tag=tag) for _ in "12"] if RANK == 0 else dist.send(torch.ones(1), 0, tag=tag)
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    with Join([model]):
        for _ in range(2 + RANK):
            model(torch.rand(4, 2)).sum().backward()
    dist.barrier()
    """
    said = summary(run_ranks(project, body, **THREE))
    assert said.startswith("3 ranks agreed on ") and said.endswith("collectives and 202 messages")


def test_groups_that_are_made_again_are_told_apart(project):
    body = """
    dist.all_reduce(torch.ones(2))
    dist.destroy_process_group()
    if RANK == 0:
        dist.init_process_group("gloo", init_method="tcp://127.0.0.1:29511", rank=0, world_size=1)
        dist.barrier()
        dist.destroy_process_group()
    dist.init_process_group("gloo", init_method=f"tcp://{MASTER}:29512", rank=RANK, world_size=WORLD)
    dist.broadcast(torch.ones(3, dtype=torch.int32 if RANK and os.environ["BUG"] else torch.float32), 0)
    dist.barrier()
    """
    assert summary(run_ranks(project, body, env={"BUG": ""})) == "2 ranks agreed on 3 collectives"
    assert (
        "collective 1 does not match" in run_ranks(project, body, env={"BUG": "1"}).only("collective-mismatch").message
    )


def test_a_call_from_an_exit_handler_is_an_answer(project):
    body = """
    import atexit
    if RANK:
        atexit.register(dist.barrier)
    dist.init_process_group("gloo")
    if not RANK:
        dist.barrier()
    """
    assert summary(project.torch_job(body)) == "2 ranks agreed on 1 collective"


LOOP = """
x = torch.ones(4)
for step in range({calls}):
    dist.all_reduce(x.int() if RANK == 1 and step == {odd_step} else x, dist.ReduceOp.MAX)
"""


@pytest.mark.parametrize("calls", [6000, pytest.param(50_000, marks=pytest.mark.sweep)])
def test_a_fast_loop_is_compared_whole_and_kept_small(project, calls):
    run = run_ranks(project, LOOP.format(calls=calls, odd_step=None), nodes=1, ranks_per_node=2, timeout=900)
    assert summary(run) == f"2 ranks agreed on {calls:,} collectives"
    assert len(run.events(Collective)) == 2 * UNFOLDED_CALLS and not run.events(EvidenceLost)
    assert sum(len(repr(each)) for each in run.events(CollectivesFolded)) < 10 * 2 * calls
    assert [list(log.sequences) for log in call_logs(run.folder.read_history())] == [list(range(1, calls + 1))] * 2


def test_one_odd_call_deep_in_a_loop(project):
    run = run_ranks(project, LOOP.format(calls=4000, odd_step=1234), nodes=1, ranks_per_node=2)
    finding = run.only("collective-mismatch", [0, 1])
    assert "collective 1,235 " in finding.message and finding.source == project.line_of("all_reduce")


def test_folded_calls_still_order_a_write_and_a_read(project):
    body = """
    for step in range(700):
        if step == 650 and RANK == 0:
            write("out/a.txt")
        dist.barrier()
        if step == 650 and RANK == 1:
            open("out/a.txt").read()
        if step == 680 and RANK == 0 and os.environ["BUG"]:
            time.sleep(0.5)
            write("out/a.txt", "newer")
        if step == 680 and RANK == 1:
            open("out/a.txt").read()
    """
    options = {"nodes": 1, "ranks_per_node": 2}
    run_ranks(project, body, env={"BUG": ""}, **options).assert_clean()
    run_ranks(project, body, env={"BUG": "1"}, **options).only("read-race")


def test_calls_that_the_recorder_forgot_are_counted_and_excuse_nobody_else(project):
    body = """
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    for work in [backend.allreduce([torch.ones(1)]) for _ in range(300)]:
        work.wait()
    """
    said = summary(run_ranks(project, body, warm=False, env={"TORCH_FR_BUFFER_SIZE": "20"}))
    assert said.endswith("more came too fast to be read")


def test_without_the_recorder_nothing_is_claimed(project):
    run = run_ranks(project, "dist.barrier()", warm=False, env={"TORCH_FR_BUFFER_SIZE": "0"})
    assert "flight recorder was off" in why_skipped(run.assert_passed())


def test_a_job_that_is_stopped_is_compared_as_far_as_it_got(project):
    body = """
    for step in range(10**6):
        dist.all_reduce(torch.ones(4, dtype=torch.int32 if RANK and os.environ["BUG"] else torch.float32))
        print("step", step, flush=True)
        time.sleep(0.01)
    """
    assert "as far as" in summary(run_ranks(project, body, until="step 5", env={"BUG": ""}))
    run_ranks(project, body, until="step 5", env={"BUG": "1"}).only("collective-mismatch")


def test_a_failure_is_explained_once(project):
    run = run_ranks(project, "assert RANK == 0\ndist.barrier()")
    run.only("rank-failed", [1])
    assert why_skipped(run) == "the job failed" and not run.result.reasons


def test_a_job_without_torch_has_nothing_to_check(project):
    assert "no rank joined a torch.distributed group" in why_skipped(project.job("barrier()").assert_clean())
    assert "did not use" in project.job("barrier()", check=["collectives"], skip=["data", "replicas"]).unknown()


@pytest.mark.sweep
def test_the_compiler_does_not_trace_the_probe(project):
    body = """
    @torch.compile(backend="eager")
    def exchange(x):
        dist.all_reduce(x * 2, async_op=True).wait()
        dist.barrier()
        dist.send(x, 1) if RANK == 0 else dist.recv(x, 0)
        return x + 1

    exchange(torch.ones(2))
    """
    run = run_ranks(project, body)
    assert summary(run) == "2 ranks agreed on 2 collectives and 1 message"
    assert not any(name in run.log(0) for name in ("getpid", "time_ns", "monotonic", "_getframe"))


def test_a_rank_that_is_killed_as_it_reports_is_not_taken_to_have_made_no_calls(project):
    body = """
    import signal
    from distlab.probe import exceptions
    exceptions.after_report.insert(0, lambda: RANK and os.kill(os.getpid(), signal.SIGKILL))
    os.path.exists("out/last.pt") if RANK else None
    dist.barrier()
    if RANK == 0:
        write("out/last.pt")
    dist.barrier()
    assert RANK == 0
    """
    finding = run_ranks(project, body, nodes=1, ranks_per_node=2).only("rank-failed", [1])
    assert "never got there" not in " ".join(finding.evidence)


@pytest.mark.parametrize("moment", ["new_entries", "unread", "events"])
def test_what_a_signal_handler_raises_while_the_recorder_is_read_reaches_the_job(project, moment):
    body = f"""
    import signal, sys

    def on_alarm(*_):
        raise TimeoutError

    def interrupt(frame, event, _):
        if event == "call" and frame.f_back.f_code.co_name == "{moment}":
            signal.raise_signal(signal.SIGALRM)

    signal.signal(signal.SIGALRM, on_alarm)
    sys.setprofile(interrupt if RANK == 1 else None)
    interruptions = 0
    for _ in range(20_000):
        try:
            dist.all_reduce(stop := torch.tensor([interruptions]))
        except TimeoutError:
            interruptions += 1
        if stop:
            break
    assert stop
    """
    said = summary(run_ranks(project, body))
    assert said.endswith("more came too fast to be read") == (moment == "events")
