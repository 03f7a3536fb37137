import pytest
from distlab.probe.slurm.hostlist import compress, compress_counts, expand

SHOW = """
import json, os, subprocess
hosts = subprocess.getoutput("scontrol show hostname " + os.environ["SLURM_NODELIST"]).split()
print("FACTS", json.dumps({**os.environ, "hosts": hosts, "pid": str(os.getpid())}))
"""


@pytest.mark.parametrize("warm", [False, True])
def test_tasks_get_sruns_variables_and_none_of_torchruns(project, warm):
    project.write("show.py", SHOW)
    shape = {"nodes": 3, "ranks_per_node": [2, 2, 1]}
    run = project.run(command="python show.py", launcher="slurm", independent=True, warm=warm, **shape).assert_clean()
    facts = run.facts(3)
    expected = {
        "SLURM_PROCID": "3",
        "SLURM_LOCALID": "1",
        "SLURM_NODEID": "1",
        "SLURM_NTASKS": "5",
        "SLURM_GTIDS": "2,3",
        "SLURM_TASKS_PER_NODE": "2(x2),1",
        "SLURM_JOB_NODELIST": "node[0-2]",
        "SLURMD_NODENAME": "node1",
        "SLURM_TASK_PID": facts["pid"],
        "hosts": ["node0", "node1", "node2"],
    }
    assert {name: facts.get(name) for name in expected} == expected
    assert not facts.keys() & {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "SLURM_GPUS_ON_NODE"}


def test_a_rank_that_is_a_shell_has_variables_replaced_and_finds_scontrol(project):
    command = ["sh", "-c", "echo task $SLURM_PROCID of `scontrol show hostnames | xargs`"]
    run = project.run(command=command, launcher="slurm", independent=True).assert_clean()
    assert run.log(1) == "task 1 of node0 node1\n"


def test_srun_as_the_command_is_explained(project):
    assert "what one task runs" in project.run(command="srun python train.py", launcher="slurm").unknown()


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("node0", ["node0"]),
        ("node[0-2,5]", ["node0", "node1", "node2", "node5"]),
        ("gpu[08-10],login", ["gpu08", "gpu09", "gpu10", "login"]),
        ("node[1,0]", ["node1", "node0"]),
        ("10.0.0.1,10.0.0.2", ["10.0.0.1", "10.0.0.2"]),
    ],
)
def test_host_lists_go_both_ways(text, hosts):
    assert (expand(text), compress(hosts)) == (hosts, text)


@pytest.mark.parametrize("text", ["node[0-", "node[2-1]", "n[0-99999][0-99999]"])
def test_a_bad_host_list_is_refused(text):
    with pytest.raises(ValueError, match="invalid hostlist"):
        expand(text)


def test_counts_repeat_as_in_slurm():
    assert compress_counts([2, 2, 2, 1]) == "2(x3),1"
