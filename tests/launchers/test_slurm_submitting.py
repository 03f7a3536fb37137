"""Jobs that a command on the first node submits, by hand and through submitit and Hydra."""

import textwrap

import pytest
from distlab.protocol.events import Preempted
from support.jobs import PEERS, PLAIN
from support.needs import use_python_with

FROM_SLURM = """
import os
os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
os.environ.update(LOCAL_RANK=os.environ["SLURM_LOCALID"], MASTER_ADDR="node0")
"""
SUBMIT = """
import os, submitit, sys, time

def train(writers):
    import torch, torch.distributed as dist
    job = submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    dist.init_process_group("gloo")
    total = torch.tensor(job.rank)
    dist.all_reduce(total)
    print("rank", job.rank, "has", int(total))
    if job.rank in writers:
        torch.save(total, "model.pt")
    dist.barrier()
    dist.destroy_process_group()
    return job.rank, int(total)

executor = submitit.AutoExecutor(folder="logs/%j")
executor.update_parameters(nodes=2, tasks_per_node=2, cpus_per_task=2, mem_gb=4, timeout_min=60, slurm_partition="dev")
job = executor.submit(train, [int(each) for each in sys.argv[1:]])
print(executor.cluster, job.job_id, job.results())
"""


def on_head(project, command, **options):
    return project.run(**{"command": command, "launcher": "head", "shared": ["."], "timeout": 120, **options})


def by_hand(project, commands, program="barrier()", **options):
    project.write("peers.py", PEERS)
    project.write("job.py", FROM_SLURM + PLAIN + textwrap.dedent(program))
    project.write("job.sh", "#!/bin/bash\n#SBATCH -N2 --ntasks-per-node=2\nsrun python job.py\n")
    project.write("submit.sh", commands)
    return on_head(project, "bash submit.sh", **options)


def printed(run):
    """By the command. The log also has what the shells of batch scripts print."""
    lines = (run.folder.logs / "main.launcher.node0.log").read_text().splitlines(keepends=True)
    return "".join(line for line in lines if not line.startswith(("srun: ", "Terminated")))


def test_a_job_outlives_the_command_that_submitted_it(project_on_each_runtime):
    program = "barrier(); tell(node=NODE, greeting=os.environ['GREETING'], job=os.environ['SLURM_JOB_ID'])"
    run = by_hand(project_on_each_runtime, "GREETING=hello sbatch job.sh", program).assert_clean()
    assert run.facts(3) == {"node": "node1", "greeting": "hello", "job": "1001"}
    assert (run.folder.files / "shared/slurm-1001.out").read_text().count("FACTS") == 4


def test_srun_outside_a_job_makes_one(project):
    run = by_hand(project, "srun -N2 --ntasks-per-node=2 python job.py | wc -l", "barrier(); tell(node=NODE)")
    assert run.assert_clean().facts(2) == {"node": "node1"} and printed(run) == "4\n"


@pytest.mark.parametrize("commands", ["sbatch job.sh", "sbatch --wait job.sh", "sbatch -W job.sh; true"])
def test_a_failed_task_is_blamed_whatever_the_submitter_does(project, commands):
    finding = by_hand(project, commands, "barrier(); assert RANK != 2, 'bad batch'; barrier()").only("rank-failed", [2])
    assert "bad batch" in finding.message and "it was in Slurm's job 1001" in finding.evidence


def test_the_failed_element_of_an_array_is_named(project):
    program = "barrier(); assert (RANK, os.environ['SLURM_ARRAY_TASK_ID']) != (1, '5'); barrier()"
    assert "job 1001_5" in by_hand(project, "sbatch -a 4-6 job.sh", program).only("rank-failed", [1]).evidence[0]


def test_a_submitter_that_fails_after_its_job_is_a_failure(project):
    assert "status 4" in by_hand(project, "sbatch --wait job.sh; exit 4").only("rank-failed").message


def test_a_submitted_script_that_fails_is_a_failure(project):
    assert "status 3 from the batch script" in by_hand(project, "sbatch --wrap 'exit 3'").only("rank-failed").message


def test_a_cancelled_job_is_no_failure_and_sacct_tells_of_each(project):
    commands = """
        sbatch -Q -W --wrap 'srun true' -J first
        job=$(sbatch --parsable job.sh)
        until [ -e up ]; do sleep 0.05; done
        squeue -h -o '%i %T'
        scancel $job
        while [ -n "$(squeue -h)" ]; do sleep 0.05; done
        sacct -P -o JobID,JobName,State,NodeList -j 1001
        sacct -X -n -o jobid,state -j $job
    """
    program = """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: 1 / 0)
        barrier(); RANK or write('up'); time.sleep(600)
    """
    assert printed(by_hand(project, commands, program).assert_clean()).splitlines() == [
        "1002 RUNNING",
        *["JobID|JobName|State|NodeList", "1001|first|COMPLETED|node0"],
        *["1001.batch|batch|COMPLETED|node0", "1001.0|true|COMPLETED|node0"],
        "1002          CANCELLED ",
    ]


def test_a_job_whose_dependency_cannot_be_met_is_not_waited_for(project):
    run = by_hand(project, "sbatch -d afternotok:$(sbatch --parsable job.sh) --wrap 'exit 1'")
    assert not (run.assert_clean().folder.files / "shared/slurm-1002.out").exists()


@pytest.mark.parametrize(
    ("commands", "options", "advice"),
    [
        ("sbatch -N4 job.sh", {}, "pass --nodes 4"),
        ("sbatch job.sh", {"shared": None}, "pass --shared ."),
        ("sbatch --gres=gpu:2 job.sh", {"gpus": "simulated"}, "pass --ranks-per-node 2"),
    ],
)
def test_a_job_that_the_cluster_cannot_hold_is_unknown(project, commands, options, advice):
    assert advice in by_hand(project, commands, **options).unknown()


@pytest.mark.needs("torch", "submitit")
def test_submitit_runs_two_by_two_and_a_second_writer_is_traced(project):
    project.write("submit.py", SUBMIT)
    options = {"rank_zero_only": "model.pt", "warm": True, "timeout": 300}
    run = on_head(project, "python submit.py 0", **options).assert_clean()
    assert "slurm 1001 [(0, 6), (1, 6), (2, 6), (3, 6)]" in printed(run)
    assert all(f"rank {rank} has 6" in run.log(rank) for rank in range(4))
    assert "rank 3 has 6" in (run.folder.files / "shared/logs/1001/1001_3_log.out").read_text()
    run = on_head(project, "python submit.py 0 3", **options)
    assert {each.kind: each.ranks for each in run.result.findings} == {"write-conflict": [0, 3], "non-zero-writer": [3]}
    (finding,) = run.result.check("rank_zero_only").findings
    assert (finding.nodes, finding.source) == (["node1"], project.line_of("torch.save", "submit.py"))


@pytest.mark.needs("submitit")
def test_an_exception_under_submitit_is_its_ranks(project):
    body = """
        import submitit
        def work():
            assert submitit.JobEnvironment().global_rank != 1, "bad shard"
        executor = submitit.AutoExecutor(folder="logs")
        executor.update_parameters(nodes=2)
        executor.submit(work).results()
    """
    project.write("submit.py", body)
    finding = on_head(project, "python submit.py").only("rank-failed", [1])
    assert "bad shard" in finding.message and finding.source == project.line_of("assert", "submit.py")


@pytest.mark.needs("submitit")
def test_submitit_checkpoints_and_requeues_while_its_submitter_waits(project):
    body = """
        import submitit, time
        class Counter(submitit.helpers.Checkpointable):
            lives = 0
            def __call__(self):
                self.lives += 1
                while self.lives == 1:
                    print("waiting", flush=True)
                    time.sleep(0.1)
                return self.lives
        executor = submitit.AutoExecutor(folder="logs")
        executor.update_parameters(timeout_min=600)
        job = executor.submit(Counter())
        print("job", job.job_id, "had", job.result(), "lives")
    """
    project.write("submit.py", body)
    run = on_head(project, "python submit.py", nodes=1, faults=[{"preempt": None, "when": {"output": "waiting"}}])
    assert printed(run.assert_clean()) == "job 1001 had 2 lives\n"
    assert (run.events(Preempted)[0].signal, run.events(Preempted)[0].was_requested) == ("USR2", True)


def test_hydra_runs_a_multirun_as_an_array(project, monkeypatch):
    use_python_with("hydra", monkeypatch)
    body = """
        import hydra, os
        @hydra.main(version_base=None)
        def main(config):
            print("rate", config.rate, "in element", os.environ["SLURM_ARRAY_TASK_ID"])
            assert config.rate < 9
        main()
    """
    project.write("sweep.py", body)
    command = "python sweep.py --multirun hydra/launcher=submitit_slurm +rate="
    run = on_head(project, command + "1,2,3", independent=True).assert_clean()
    assert all(f"rate {each + 1} in element {each}" in run.log(0) for each in range(3))
    finding = on_head(project, command + "9,1", independent=True).only("rank-failed", [0])
    assert (finding.source, finding.evidence[0]) == (
        project.line_of("assert", "sweep.py"),
        "it was in Slurm's job 1001_0",
    )
