"""Batch scripts on a real cluster."""

import textwrap

import pytest
from support.jobs import PEERS, PLAIN
from support.needs import use_python_with

TWO_BY_TWO = "#SBATCH --nodes=2\n#SBATCH --ntasks-per-node=2\n"
FROM_SLURM = """
import os
for name, slurms in {"RANK": "PROCID", "LOCAL_RANK": "LOCALID", "WORLD_SIZE": "NTASKS"}.items():
    os.environ.setdefault(name, os.environ["SLURM_" + slurms])
os.environ.setdefault("MASTER_ADDR", "node0")
"""
JOIN = 'import torch, torch.distributed as dist; dist.init_process_group("gloo", "tcp://node0:29500", rank=RANK, world_size=WORLD)\n'  # noqa: E501


def submit(project, script, program="barrier()", header=TWO_BY_TWO, **options):
    project.write("peers.py", PEERS)
    project.write("job.py", FROM_SLURM + PLAIN + textwrap.dedent(program))
    project.write("job.sh", f"#!/bin/bash\n{header}{textwrap.dedent(script)}\n")
    return project.run(**{"command": "sbatch job.sh", "timeout": 120, **options})


def shared(run, name="slurm-1001.out"):
    return (run.folder.files / "shared" / name).read_text()


def test_an_ordinary_script_runs_as_it_is(project_on_each_runtime):
    script = """
        set -euo pipefail
        module purge; module load cuda/12.1
        eval "$(conda shell.bash hook)"; conda activate training; source activate training
        export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1) GREETING="$1 $GREETING"
        address=$(srun -N1 -n1 -w node1 hostname --ip-address)
        echo "$SLURM_JOB_NAME has $SLURM_NTASKS tasks of $SLURM_CPUS_PER_TASK cores and $SLURM_MEM_PER_NODE MB"
        srun python job.py "$address"
        echo done
    """
    program = """
        barrier()
        tell(node=NODE, local=LOCAL_RANK, greeting=os.environ["GREETING"], step=os.environ["SLURM_STEP_ID"])
        assert (NODE == "node1") == (sys.argv[1] == os.environ["DISTLAB_NODE_ADDRESS"])
        if RANK == 0:
            write("out/model.pt")
        barrier()
        assert os.path.exists("out/model.pt")
    """
    header = TWO_BY_TWO + "#SBATCH -J demo -c 4 --mem=2G --time=1:00:00\n"
    options = {"command": "sbatch job.sh hello", "env": {"GREETING": "world"}, "rank_zero_only": "out"}
    run = submit(project_on_each_runtime, script, program, header, **options).assert_clean()
    assert run.facts(3) == {"node": "node1", "local": 1, "greeting": "hello world", "step": "1"}
    lines = shared(run).splitlines()
    assert (lines[0], len(lines), lines[-1]) == ("demo has 4 tasks of 4 cores and 2048 MB", 6, "done")


def test_srun_torchrun_gives_torchruns_ranks(project):
    script = """
        srun torchrun --nnodes $SLURM_NNODES --nproc-per-node $SLURM_GPUS_ON_NODE \\
            --rdzv-backend c10d --rdzv-endpoint node0:29500 job.py 2>&1 | tee -a train.log
    """
    program = "barrier(); tell(rank=RANK); LOCAL_RANK or write(f'out/{NODE}.pt')"
    run = submit(project, script, program, "#SBATCH -N 2 --gres=gpu:2\n", rank_zero_only="out", timeout=300)
    assert run.only("non-zero-writer", [2]).source.startswith("peers.py:")
    assert [run.log(rank).count("FACTS") for rank in range(4)] == [1, 1, 1, 1]
    assert shared(run, "train.log").count("FACTS") == shared(run).count("FACTS") == 4


def test_output_goes_where_the_flags_and_the_shell_send_it(project):
    project.write("logs/old.err", "earlier\n")
    script = """
        echo script out; echo script err >&2
        srun -n1 python job.py plain
        echo "captured [$(srun -n1 python job.py quoted)]"
        srun -n1 python job.py merged > merged.txt 2>&1
        srun --output=logs/task%2t.%N.txt --label sh -c 'echo $SLURM_LOCALID'
        srun -n2 bash > fed.txt <<'END'
        hostname
        END
    """
    program = "print(sys.argv[1], 'out'); print(sys.argv[1], 'err', file=sys.stderr)"
    header = TWO_BY_TWO + "#SBATCH -o new/%x-%j.out\n#SBATCH -e logs/old.err\n"
    run = submit(project, script, program, header, independent=True).assert_clean()
    assert shared(run, "new/job.sh-1001.out") == "script out\nplain out\ncaptured [quoted out]\n"
    assert shared(run, "logs/old.err") == "script err\nplain err\nquoted err\n"
    assert shared(run, "merged.txt") == "merged out\nmerged err\n"
    assert shared(run, "logs/task03.node1.txt") == "3: 1\n"
    assert sorted(shared(run, "fed.txt").split()) == ["node0", "node1"]


def test_an_output_file_that_cannot_be_written_is_a_note(project):
    run = submit(project, "srun python job.py", header=TWO_BY_TWO + "#SBATCH -o job.py/%j.out\n").assert_passed()
    assert "job.py/1001.out was not written" in run.result.notes[0].message


def test_steps_have_their_own_ranks_variables_and_folder(project):
    project.write("sub/here", "")
    script = """
        export KEPT=1 DROPPED=1; unset WANDB_MODE
        srun --export=KEPT,NEW=2 -n1 sh -c 'echo "[$KEPT$DROPPED$NEW]"'
        srun -n1 -w node1 --chdir sub sh -c 'echo "$(ls) [$WANDB_MODE] $DISTLAB_NODE"'
        srun python job.py 0 && srun python job.py 3
    """
    run = submit(project, script, "barrier(); RANK == int(sys.argv[1]) and write('result.txt')").assert_clean()
    assert shared(run) == "[12]\nhere [] node1\n"


@pytest.mark.parametrize("ending", ["", "echo finished"])
def test_a_failed_task_is_blamed_whatever_the_script_does_next(project, ending):
    run = submit(project, f"srun python job.py\n{ending}", "barrier(); assert RANK != 2, 'bad batch'; barrier()")
    assert "bad batch" in run.only("rank-failed", [2]).message


def test_a_task_that_leaves_early_is_blamed_and_the_script_is_not(project):
    submit(project, "srun python job.py", "barrier(); RANK == 3 and sys.exit(); barrier()").only("left-early", [3])


def test_a_failing_script_is_a_failure(project):
    finding = submit(project, "set -e\nsrun python job.py\nno-such-program").only("rank-failed", [0])
    assert "batch script" in finding.message and "no-such-program: command not found" in finding.evidence[-1]
    assert "logs/main.launcher.node0.log" in finding.fix


def test_the_status_of_a_chore_is_the_scripts_to_act_on(project):
    run = submit(project, "srun -n2 sh -c 'exit $SLURM_PROCID' || echo got $?\nsrun python job.py").assert_clean()
    assert shared(run) == "srun: error: node1: task 1: Exited with exit code 1\ngot 1\n"
    submit(project, "set -e\nsrun -n2 sh -c 'exit $SLURM_PROCID'\nsrun python job.py").only("rank-failed", [2])


def test_a_server_in_the_background_can_be_signalled(project):
    script = """
        export loop='while :; do sleep 0.05; done 2>&-'
        srun --overlap -n1 -w node1 sh -c 'trap "echo stopped; exit 0" USR1; touch up; eval "$loop"' &
        until [ -e up ]; do sleep 0.05; done
        srun python job.py
        kill -USR1 $!; wait
    """
    assert shared(submit(project, script).assert_clean()) == "stopped\n"


def test_a_script_that_does_not_wait_loses_its_step(project):
    script = "srun python job.py &\nuntil [ -e up ]; do sleep 0.05; done"
    run = submit(project, script, "barrier(); RANK or write('up'); time.sleep(600)").assert_passed()
    assert "while step 0 still ran" in run.result.notes[0].message


def test_until_stops_the_script_and_its_steps(project):
    run = submit(project, "srun python job.py > log.txt", "barrier(); print('step 1'); time.sleep(600)", until="step 1")
    run.assert_clean()


def test_a_hang_inside_a_step_is_found(project):
    program = JOIN + "dist.recv(torch.ones(1), 1 - RANK)"
    run = submit(project, "srun python job.py | cat", program, "#SBATCH -N 2\n", warm=True, hang_after=1)
    assert run.only("hang", [0, 1]) and not run.result.notes


def test_tasks_that_do_not_form_one_group_are_found(project):
    program = JOIN.replace("node0", "localhost").replace("RANK", "LOCAL_RANK").replace("WORLD", "2") + "dist.barrier()"
    submit(project, "srun python job.py", program, warm=True).only("world-mismatch")


@pytest.mark.parametrize(
    ("script", "named"),
    [
        ("srun --container-image=pytorch python job.py 2>/dev/null", "`srun --container-image`"),
        ("srun --multi-prog tasks.conf; echo went on", "`srun --multi-prog`"),
        ("set -e; sinfo", "`sinfo`"),
        ("set -e; squeue -o %Y", "`squeue --format=%Y`"),
        ("scontrol update JobId=$SLURM_JOB_ID Comment=x", "`scontrol update JobId=1001`"),
        ("sbatch -N3 --wrap hostname; echo went on", "a job of 3 nodes on a cluster of 2; pass --nodes 3"),
    ],
)
def test_what_is_not_supported_is_named_and_unknown(project, script, named):
    assert f"does not support {named}" in submit(project, script).unknown()


def test_a_step_that_does_not_fit_fails_as_in_slurm(project):
    finding = submit(project, "srun -N 3 python job.py").only("rank-failed")
    assert "Only allocated 2 nodes asked for 3" in finding.evidence[-1]


def test_gpus_come_from_the_script_and_are_bound_as_it_asks(project):
    script = """
        nvidia-smi -L | wc -l
        nvidia-smi --query-gpu=index,memory.total --format=csv,noheader,nounits | tail -n 1
        srun -l sh -c 'echo $CUDA_VISIBLE_DEVICES' | sort | xargs
        srun --gpu-bind=none -N1 sh -c 'echo $CUDA_VISIBLE_DEVICES' | uniq
    """
    run = submit(project, script, header=TWO_BY_TWO + "#SBATCH --gpus-per-task=2\n", gpus="simulated", independent=True)
    assert shared(run.assert_clean()) == "4\n3, 81920\n0: 0,1 1: 2,3 2: 0,1 3: 2,3\n0,1,2,3\n"


def test_a_large_job_can_be_shrunk_from_the_command_line(project):
    header = "#SBATCH --nodes=128 --ntasks-per-node=8 --gpus-per-node=8\n"
    script = "echo $SLURM_NNODES $SLURM_NTASKS $SLURM_NTASKS_PER_NODE $SLURM_GPUS_PER_NODE\nsrun python job.py"
    assert shared(submit(project, script, header=header, nodes=2, ranks_per_node=2).assert_clean()) == "2 4 2 2\n"


def test_a_script_that_counts_gpus_and_finds_none_is_unknown(project):
    script = "GPUS=$(nvidia-smi -L | wc -l) srun python job.py"
    program = "barrier(); assert int(os.environ['GPUS']), 'too few processes'"
    assert "--gpus simulated" in submit(project, script, program, gpus="none").unknown()
    submit(project, script, program, gpus="simulated").assert_clean()


@pytest.mark.parametrize("condition", ["no-dns", "shuffled-ranks", "late-node: {seconds: 0.5}"])
def test_the_first_host_has_task_zero_whatever_the_cluster(project, condition):
    script = "MASTER_ADDR=$(scontrol show hostnames | head -n 1)\nexport MASTER_ADDR\nsrun python job.py"
    submit(project, script, condition=condition).assert_clean()


def test_a_task_that_a_fault_kills_fails_the_job(project):
    faults = [{"kill": {"rank": 3}, "when": {"output": "step 1"}}]
    program = "barrier(); print('step 1')\nwhile True: barrier(); time.sleep(0.02)"
    assert (
        "fault `kill`" in submit(project, "srun python job.py", program, faults=faults).only("rank-failed", [3]).message
    )


def test_a_flood_of_output_reaches_the_script_whole(project_on_each_runtime):
    script = "srun sh -c 'seq -f %0100.0f 60000' | wc -l\nsrun -n1 seq 1000000 | head -n 1"
    assert shared(submit(project_on_each_runtime, script, independent=True).assert_clean()) == "240000\n1\n"


def test_a_line_that_the_script_copies_is_not_rank_zeros(project):
    faults = [{"kill": {"rank": 1}, "when": {"output": "I am 3", "rank": 0}}]
    run = submit(project, "srun python job.py | tee copy.log", "print('I am', RANK)\nbarrier()", faults=faults)
    assert "never fired" in run.unknown()


def test_what_only_todays_slurm_does(project):
    script = """
        echo $SLURM_TRES_PER_TASK "[$SLURM_GPUS_PER_TASK]" $((SLURM_JOB_END_TIME - SLURM_JOB_START_TIME))
        srun --version
        show='echo $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES'
        srun -N1 -n1 sh -c "$show"
        srun -N1 -n1 --tres-per-task=cpu=1,gres/gpu=2 sh -c "$show"
    """
    header = TWO_BY_TWO + "#SBATCH -c3 --gpus-per-task=1 --time=10\n"
    run = submit(project, script, header=header, gpus="simulated", independent=True).assert_clean()
    assert shared(run) == "cpu=3,gres/gpu=1 [] 600\nslurm 26.05.0\n3 0\n1 0,1\n"


def test_a_step_that_waits_behind_a_server_gets_a_note(project, monkeypatch):
    monkeypatch.setattr("distlab.launchers.slurm.step._NOTED_WAIT_S", 0.1)
    script = "srun sh -c 'touch up; sleep 600' &\nuntil [ -e up ]; do sleep 0.05; done\nsrun python job.py"
    run = submit(project, script, timeout=3)
    assert run.only("timeout") and "--overlap" in run.result.notes[0].message


def test_a_step_on_more_nodes_than_the_lab_left_the_job_is_unknown(project):
    run = submit(project, "srun -N4 python job.py", header="#SBATCH -N4\n", nodes=2)
    assert "pass a larger --nodes" in run.unknown()


def test_a_task_may_start_a_step_of_its_own(project):
    script = "srun -N1 -n1 -w node1 bash -c 'srun --overlap -N1 -n1 -w node0 hostname'"
    assert shared(submit(project, script, independent=True).assert_clean()) == "node0\n"


def test_a_shrunk_job_that_submits_itself_is_shrunk_again(project):
    script = 'echo $SLURM_JOB_ID $SLURM_NNODES >> jobs\nsrun python job.py\n[ -n "$1" ] || sbatch job.sh again'
    run = submit(project, script, header="#SBATCH -N16 --ntasks-per-node=8\n", nodes=2, ranks_per_node=2)
    assert shared(run.assert_clean(), "jobs") == "1001 2\n1002 2\n"


def test_an_exclusive_job_is_not_blamed_for_gpus_that_it_did_not_name(project):
    script, header = "srun --ntasks-per-node=2 --gpus-per-node=4 python job.py", "#SBATCH -N2 --exclusive\n"
    submit(project, script, header=header, gpus="none").assert_clean()
    assert "add --gpus-per-node" in submit(project, script, header=header, gpus="simulated").unknown()


def test_a_job_that_waits_for_a_step_that_the_lab_refused_is_unknown(project):
    assert "`srun --pty`" in submit(project, "srun --pty python job.py &\nsleep 600", timeout=2).unknown()


@pytest.mark.parametrize("mpi", ["openmpi", "mpich"])
def test_mpirun_starts_its_daemons_with_srun(project, monkeypatch, mpi):
    use_python_with(mpi, monkeypatch)
    body = """
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        print(f"rank {world.rank} of {world.allreduce(1)}")
        if world.rank in (0, 3):
            open(f"model{world.rank}.pt", "w").write("weights")
    """
    project.write("with_mpi.py", body)
    run = submit(project, "mpirun python with_mpi.py", rank_zero_only="model*.pt")
    assert run.only("non-zero-writer", [3]).nodes == ["node1"]
    assert [run.log(rank).count(f"rank {rank} of 4") for rank in range(4)] == [1] * 4
    assert shared(run).count("of 4") == 4 and not run.result.notes


def test_mpi_under_a_bare_srun_is_named_as_the_labs_gap(project, monkeypatch):
    use_python_with("mpich", monkeypatch)
    run = submit(project, "srun --mpi=pmi2 python -c 'from mpi4py import MPI; MPI.COMM_WORLD.barrier()'")
    assert run.unknown() and ["use mpirun" in each.message for each in run.result.notes] == [True]


def test_a_script_that_gets_one_node_is_told_so(project):
    run = submit(project, "srun python job.py", header="#SBATCH -n2\n").assert_passed()
    assert ["nothing between nodes was tested" in each.message for each in run.result.notes] == [True]


def test_a_long_array_is_only_begun_unless_the_command_names_it(project):
    script, header = "echo $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT >> ran", "#SBATCH -N1 --array=0-199\n"
    run = submit(project, script, header=header).assert_passed()
    assert shared(run, "ran").split() == ["0/200", "1/200", "2/200"]
    assert "first 3 of the array's 200" in run.result.notes[0].message
    run = submit(project, script, header=header, command="sbatch --array=5-8 job.sh").assert_clean()
    assert shared(run, "ran").split() == ["5/4", "6/4", "7/4", "8/4"]


def test_a_typed_srun_gets_an_allocation_and_the_variables_in_front_of_it(project):
    program = "barrier(); tell(node=NODE, world=WORLD, rate=os.environ['RATE'])"
    run = submit(project, "", program, command="RATE=2 srun -p gpu -N4 --ntasks-per-node=2 -K1 python job.py", nodes=2)
    assert run.assert_clean().facts(3) == {"node": "node1", "world": 4, "rate": "2"}


def test_an_environment_of_the_jobs_own_cluster_is_blamed_only_if_the_script_ends_there(project):
    line = "source /opt/absent/etc/profile.d/conda.sh"
    assert "activates an environment" in submit(project, f"set -e; {line}").unknown()
    submit(project, f"{line}; srun python job.py", "barrier(); 1 / RANK").only("rank-failed", [0])
    submit(project, f"{line}; ls absent").only("rank-failed")


def test_srun_under_another_launcher_is_the_labs_gap(project):
    assert "--launcher sbatch" in project.run(command="sh -c 'srun true'", launcher="env").unknown()


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("launch", "mistake"),
    [
        ("torchrun --nnodes 2", "none was started on node1"),
        pytest.param("srun torchrun --nnodes 4", "wait for 4 nodes, and the job has 2", marks=pytest.mark.sweep),
    ],
)
def test_torchruns_that_never_meet_are_explained(project, launch, mistake):
    script = f"{launch} --rdzv-backend c10d --rdzv-endpoint node0:29500 job.py"
    finding = submit(project, script, header="#SBATCH --nodes=2\n", hang_after=2).only("hang")
    assert mistake in finding.evidence[0]


@pytest.mark.sweep
@pytest.mark.needs("torch")
def test_a_node_rank_that_the_batch_script_works_out_is_the_same_on_every_node(project):
    script = "srun torchrun --nnodes 2 --node_rank $SLURM_NODEID --master_addr node0 job.py"
    (finding,) = submit(project, script, header="#SBATCH --nodes=2\n", timeout=25).result.findings
    assert "both have the node rank 0" in finding.evidence[0]


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("set -e; cd /scratch/absent/project", "goes to /scratch/absent/project"),
        ("srun /opt/absent/bin/apptainer exec torch.sif python job.py", "--image"),
    ],
)
def test_a_folder_or_a_container_of_the_jobs_own_cluster_is_the_labs_gap(project, script, reason):
    assert reason in submit(project, script).unknown()


def test_a_folder_that_the_script_made_on_one_node_is_its_own_to_find(project):
    script = "mkdir -p /var/tmp/work; touch /var/tmp/work/a; srun bash -ec 'cd /var/tmp/work'"
    assert submit(project, script).verdict == "fail"


@pytest.mark.needs("torch")
def test_an_interface_of_the_jobs_own_cluster_is_the_labs_gap(project):
    script = "export GLOO_SOCKET_IFNAME=ib0; srun python job.py"
    assert "the interface ib0" in submit(project, script, JOIN, header="#SBATCH --nodes=1\n").unknown()


@pytest.mark.sweep
@pytest.mark.needs("torch")
def test_a_torchrun_for_each_task_is_named(project):
    script = "srun torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node0:29500 job.py"
    assert "one launcher on each node" in submit(project, script, "", independent=True).result.findings[0].fix
