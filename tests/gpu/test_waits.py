"""A rank that waits for its GPU, with a stand-in for NCCL's flight recorder and a lock for `.item()`."""

import pytest

JOB = """
    import pickle, threading

    def dump(*_):
        call = {{"record_id": {number}, "retired": False, "profiling_name": "nccl:all_reduce", "is_p2p": True}}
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
    finding = project.torch_job(JOB.format(number=7, is_under_way=True, seconds=500), hang_after=1).only("hang")
    assert f"its GPU's all_reduce at {project.line_of('# item')}" in finding.message


@pytest.mark.parametrize(
    ("number", "is_under_way"), [("time.time_ns()", True), (7, False)], ids=["one-after-another", "none"]
)
def test_a_gpu_that_gets_on_is_no_hang(project, number, is_under_way):
    project.torch_job(JOB.format(number=number, is_under_way=is_under_way, seconds=3), hang_after=1).assert_passed()
