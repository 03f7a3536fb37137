"""A rank that waits for its GPU, with a stand-in for NCCL's flight recorder and a lock for `.item()`."""

import pytest
from support.resuming import changed

JOB = """
    import pickle, threading

    def dump(*_):
        call = {{"record_id": {number}, "retired": False, "profiling_name": "nccl:all_reduce", "is_p2p": True}}
        call["state"] = "{state}"
        return pickle.dumps({{"entries": [call] if is_waiting and {is_under_way} else []}})

    is_waiting, torch._C._distributed_c10d._dump_nccl_trace = False, dump
    dist.init_process_group("gloo")
    dist.barrier()
    if is_waiting := RANK == 1:
        gpu = threading.Lock()
        gpu.acquire()
        gpu.acquire(timeout={seconds})  # item
        is_waiting = False
    dist.barrier()
"""


def test_a_collective_that_the_gpu_never_completes_is_a_hang(project):
    body = JOB.format(number=7, is_under_way=True, state="started", seconds=500)
    finding = project.torch_job(body, hang_after=1, env=["TORCH_NCCL_ENABLE_TIMING=1"]).only("hang")
    assert f"its GPU's all_reduce at {project.line_of('# item')}" in finding.message


@pytest.mark.parametrize(
    ("number", "is_under_way", "state"),
    [("time.time_ns()", True, "started"), (7, False, "started"), (7, True, "scheduled")],
    ids=["one-after-another", "none", "behind-other-work"],
)
def test_a_gpu_that_gets_on_is_no_hang(project, number, is_under_way, state):
    body = JOB.format(number=number, is_under_way=is_under_way, state=state, seconds=3)
    project.torch_job(body, hang_after=1, env=["TORCH_NCCL_ENABLE_TIMING=1"]).assert_passed()


STARTED = JOB.format(number=7, is_under_way=True, state="started", seconds=3)
SENDING = """listener = socket.create_server(("127.0.0.1", 0))
        sender, (receiver, _) = socket.create_connection(listener.getsockname()), listener.accept()
        subprocess.Popen(["head", "-c", "270000"], stdin=receiver, stdout=subprocess.DEVNULL)
        writing = "for _ in $(seq 30); do head -c 9000 /dev/zero; sleep 0.1; done"
        os.waitpid(subprocess.Popen(writing, shell=True, stdout=sender).pid, 0)"""


@pytest.mark.parametrize("doing", ["time.sleep(3)", SENDING], ids=["sleeps", "moves-data"])
def test_a_rank_with_a_call_under_way_may_be_no_hang(project, doing):
    project.torch_job(changed(STARTED, {"gpu.acquire(timeout=3)": doing}), hang_after=1).assert_passed()
