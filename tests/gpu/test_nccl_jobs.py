"""NCCL's calls return at once and its ranks spin, yet a deadlock is named and slowness is not taken for one."""

import pytest
from support.gpus import cuda_job, judged

# NCCL connects at a group's first call of each kind.
CONNECTED = "dist.all_reduce(ones(1)); dist.broadcast(ones(1), 0); dist.barrier(); print('joined')\n"
DEADLOCKS = {
    "item": "if RANK: dist.all_reduce(loss := ones(1)); loss.item()  # odd\nelse: store.wait(['never'])",
    "synchronize": "if RANK: dist.all_reduce(ones(1)); torch.cuda.synchronize()  # odd\nelse: store.wait(['never'])",
    "barrier": "if RANK: dist.barrier()  # odd\nelse: store.wait(['never'])",
    "messages": "dist.recv(message := ones(1), 1 - RANK); message.item()  # odd",
    "new-group": "group = dist.new_group()\nif RANK: dist.all_reduce(ones(1), group=group)  # odd\ndist.barrier()",
}


@pytest.mark.parametrize("wait", DEADLOCKS)
def test_a_deadlock_is_named_with_its_line(either_in_sweeps, wait):
    body = f"{CONNECTED}store = dist.distributed_c10d._get_default_store()\n{DEADLOCKS[wait]}"
    run = cuda_job(either_in_sweeps, body, hang_after=4, timeout=40)
    assert either_in_sweeps.line_of("# odd") in run.only("hang").message, repr(run)


UNEVEN = """
model = DDP(net().cuda())
fit(model, moved(DataLoader(rows(32 + 8 * RANK, seed=RANK), 8)))
"""


def test_a_rank_with_a_batch_more_than_the_others(either_in_sweeps):
    run = cuda_job(either_in_sweeps, UNEVEN + "dist.barrier()", hang_after=4, timeout=40)
    assert run.verdict == "fail" and "rank 1 called all_reduce(float[178])" in repr(run.result.findings), repr(run)


def test_a_rank_that_leaves_while_the_others_train(either_in_sweeps):
    run = cuda_job(either_in_sweeps, UNEVEN, hang_after=4, timeout=40)
    run.only("left-early", [0])


def test_a_rank_that_raises_is_the_cause(either_in_sweeps):
    body = CONNECTED + "1 / (1 - RANK)\ndist.all_reduce(loss := ones(1)); loss.item()"
    finding = cuda_job(either_in_sweeps, body, hang_after=4, timeout=40).only("rank-failed", [1])
    assert "ZeroDivisionError" in finding.message


@pytest.mark.parametrize(
    "call",
    ["ones(4, dtype=[torch.float, torch.int][RANK])", "ones(4), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][RANK]"],
    ids=["type", "op"],
)
def test_calls_that_do_not_match(either, call):
    finding = cuda_job(either, f"dist.all_reduce({call})  # odd\ndist.barrier()").only("collective-mismatch")
    assert finding.source == either.line_of("# odd")


def test_calls_that_match(either):
    body = """
        own, other = ones(RANK + 1), dist.new_group([0, 1])
        dist.all_gather([ones(1), ones(2)], own)
        dist.reduce_scatter(own, [ones(1), ones(2)])
        dist.all_to_all([ones(1), ones(2)], [own, own])
        dist.all_to_all_single(ones(3), ones(2 * RANK + 2), [1, 2], [RANK + 1] * 2)
        dist.gather(ones(1), None if RANK else [ones(1), ones(1)])
        dist.scatter(ones(1), None if RANK else [ones(1), ones(1)])
        dist.reduce(ones(1), 1, group=other)
        dist.send(ones(1), 0) if RANK else dist.recv(ones(1), 1)
        calls = [dist.P2POp(dist.isend, ones(1), 1 - RANK), dist.P2POp(dist.irecv, ones(1), 1 - RANK)]
        [work.wait() for work in dist.batch_isend_irecv(calls)]
        dist.all_gather_object([None, None], "x" * 100 * RANK)
        dist.broadcast_object_list([RANK])
        dist.barrier()
    """
    judged(cuda_job(either, body), "collectives")


def test_messages_between_some_ranks_leave_the_others_in_step(either_in_sweeps):
    body = """
        dist.barrier()
        if RANK < 2:
            calls = [dist.P2POp(dist.isend, ones(1), 1 - RANK), dist.P2POp(dist.irecv, ones(1), 1 - RANK)]
            [work.wait() for work in dist.batch_isend_irecv(calls)]
            dist.send(ones(1), 0) if RANK else dist.recv(ones(1), 1)
        dist.all_reduce(ones(2))
        dist.barrier()
    """
    judged(cuda_job(either_in_sweeps, body, nodes=3), "collectives")


def test_more_calls_than_the_recorder_holds(either_in_sweeps):
    run = cuda_job(either_in_sweeps, "for _ in range(260): dist.all_reduce(ones(1))", env=["TORCH_FR_BUFFER_SIZE=100"])
    assert judged(run, "collectives").result.check("collectives").summary == "2 ranks agreed on 260 collectives"


def test_a_rank_that_sleeps_is_no_hang(either_in_sweeps):
    body = CONNECTED + "RANK or time.sleep(10)\ndist.all_reduce(loss := ones(1)); loss.item()"
    cuda_job(either_in_sweeps, body, hang_after=4).assert_passed()


def test_a_rank_that_sleeps_with_a_call_under_way_is_no_hang(either_in_sweeps):
    body = """
        other = dist.new_group()
        dist.all_reduce(loss := ones(1), group=other), dist.all_reduce(loss), loss.item()
        if RANK:
            dist.all_reduce(loss, group=other)
            loss.item()
            dist.all_reduce(loss)
        else:
            work = dist.all_reduce(late := loss.clone(), async_op=True)
            time.sleep(10)
            dist.all_reduce(loss, group=other)
            work.wait()
        loss.item()
    """
    cuda_job(either_in_sweeps, body, hang_after=4).assert_passed()


def test_a_loop_of_barriers_is_no_hang(real):
    body = "for _ in range(20): torch.cuda._sleep(500_000_000); dist.barrier()"
    cuda_job(real, body, hang_after=4).assert_passed()


@pytest.mark.parametrize("wait", ["values[0].item()", "dist.barrier()"])
def test_a_slow_transfer_is_no_hang(either_in_sweeps, wait):
    faults = [{"bandwidth": {"mbit": 8}, "when": {"output": "joined"}}]
    body = CONNECTED + f"time.sleep(0.5); dist.all_reduce(values := ones(3_000_000)); {wait}"
    cuda_job(either_in_sweeps, body, hang_after=4, set={"faults": faults}).assert_passed()


@pytest.mark.parametrize("wait", ["dist.all_reduce(loss := ones(1)); loss.item()", "dist.barrier()"])
def test_a_gpu_that_computes_is_no_hang(real, wait):
    body = CONNECTED + f"RANK or torch.cuda._sleep(20_000_000_000)\n{wait}"
    cuda_job(real, body, hang_after=4).assert_passed()


def test_a_partition_that_never_heals_is_named(either_in_sweeps):
    body = CONNECTED + "while True: dist.all_reduce(loss := ones(1)); loss.item(); time.sleep(0.1)"
    faults = [{"partition": [["node0"], ["node1"]], "when": {"output": "joined"}}]
    run = cuda_job(either_in_sweeps, body, hang_after=4, timeout=40, set={"faults": faults})
    assert "partition" in repr(run) and run.kinds in (["hang"], ["unreachable"]), repr(run)


@pytest.mark.parametrize("order", ["dist.barrier()", "pass"])
def test_a_barrier_orders_a_write_and_a_read(either_in_sweeps, order):
    body = CONNECTED + f"RANK or write('out/a.txt')\n{order}\nRANK and (time.sleep(1), open('out/a.txt').read())"
    run = cuda_job(either_in_sweeps, body, shared=["out"]).assert_passed()
    assert any("out/a.txt" in note.message for note in run.result.notes) == (order == "pass"), repr(run)


def test_calls_of_different_sizes_are_named(real):
    body = CONNECTED + "dist.all_reduce(values := ones(4 + 2**20 * RANK)); values[0].item(); dist.barrier()"
    run = cuda_job(real, body, hang_after=4, timeout=40)
    assert run.verdict == "fail" and "rank 0 called all_reduce(float[4])" in repr(run), repr(run)


def test_the_watchdogs_timeout_is_not_blamed_on_the_rank_that_waited(real):
    body = """
        from datetime import timedelta
        dist.init_process_group("nccl", timeout=timedelta(seconds=8))
        dist.all_reduce(ones(1))
        RANK and time.sleep(100)
        dist.all_reduce(loss := ones(1))  # waits
        loss.item()
    """
    run = cuda_job(real, body, joins=False, timeout=60, env=["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC=100"])
    finding = run.only("rank-failed", [1])
    assert f"kept rank 0 waiting at {real.line_of('# waits')}" in finding.message, repr(run)


def test_nccls_slow_start_is_no_hang(real):
    cuda_job(real, "DDP(net().cuda()); dist.all_reduce(ones(1), group=dist.new_group())", hang_after=2).assert_passed()


def test_a_rank_that_is_killed_is_the_cause(either_in_sweeps):
    body = CONNECTED + "RANK and os.kill(os.getpid(), 9)\nwhile True: dist.all_reduce(loss := ones(1)); loss.item()"
    cuda_job(either_in_sweeps, body, hang_after=4, timeout=40).only("rank-failed", [1])


def test_an_assertion_on_the_gpu_is_the_cause(real):
    body = CONNECTED + "ones(2)[ones(1).long() * 5 * RANK].item()\ndist.barrier()"
    run = cuda_job(real, body, hang_after=4, timeout=40)
    assert "device-side assert" in run.only("rank-failed", [1]).message, repr(run)


@pytest.mark.parametrize("condition", ["firewall", "nat", "second-nic"])
def test_a_network_that_keeps_nccl_from_connecting(real, condition):
    cuda_job(real, CONNECTED, hang_after=4, timeout=60, condition=[condition]).only("unreachable")


def test_nccl_needs_no_names(real):
    cuda_job(real, CONNECTED, condition=["no-dns", "loopback-hostname", "port-thief"]).assert_passed()


def test_a_job_is_stopped_at_a_step(either_in_sweeps):
    body = "fit(DDP(net().cuda()), moved(batches(split_loader(rows(), num_workers=1, pin_memory=True), 10_000)))"
    judged(cuda_job(either_in_sweeps, body, until_step=10), "data", "replicas", "collectives")
