"""The fault `preempt` under `sbatch`."""

import re
import textwrap

import pytest
from distlab.protocol.events import Preempted
from support.jobs import PEERS, PLAIN

JOB = """
import os, signal
os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
os.environ.update(LOCAL_RANK=os.environ["SLURM_LOCALID"], MASTER_ADDR="node0")
{plain}
def on_signal(number, _):
    write(f"got{{RANK}}", signal.Signals(number).name)
    {then}
signal.signal(signal.SIGUSR1, on_signal)
signal.signal(signal.SIGTERM, on_signal)
barrier()
if count := os.environ.get("SLURM_RESTART_COUNT"):
    tell(count=count, world=WORLD, got=os.path.exists(f"got{{RANK}}") and open(f"got{{RANK}}").read())
    sys.exit()
print("waiting", flush=True)
while True:
    time.sleep(0.01)
"""
REQUEUE = 'RANK or print("status", subprocess.call(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]]), flush=True)'
PASSES_IT_ON = """
trap 'kill -USR1 $step; wait $step' USR1
srun python job.py &
step=$!
wait $step
"""


def submit(project, flags, script="srun python job.py", then="sys.exit(1)", preempt=None, **options):
    project.write("peers.py", PEERS)
    project.write("job.py", JOB.format(plain=PLAIN, then=then))
    project.write("job.sh", f"#!/bin/bash\n#SBATCH -N2 --ntasks-per-node=2 {flags}\n{textwrap.dedent(script)}\n")
    faults = [{"preempt": preempt, "when": {"output": "waiting", "rank": 0}}]
    return project.run(**{"command": "sbatch job.sh", "timeout": 120, "faults": faults, **options})


@pytest.mark.parametrize(
    ("flags", "script", "got", "grace"),
    [
        ("", "set -e; srun python job.py", "SIGTERM", 30),
        ("", "trap 'echo bye' EXIT; srun python job.py", "SIGTERM", 30),
        ("--signal=SIGUSR1@90 --requeue", "srun true; srun python job.py", "SIGUSR1", 90),
        ("--signal=B:10", PASSES_IT_ON, "SIGUSR1", 60),
        ("--signal=B:USR1@90", "srun python job.py", "SIGTERM", 90),
    ],
    ids=["default", "exit-trap", "to-the-tasks", "through-a-trap", "script-with-no-trap"],
)
def test_the_scripts_signal_is_followed(project, flags, script, got, grace):
    run = submit(project, flags, script).assert_clean()
    assert run.facts(3) == {"count": "1", "world": 4, "got": got}
    assert run.events(Preempted)[0].grace_s == grace


def test_the_faults_own_settings_win_and_the_job_may_shrink(project_on_each_runtime):
    run = submit(project_on_each_runtime, "--signal=B:USR1@90", preempt={"signal": "TERM", "nodes": 1}).assert_clean()
    assert run.facts(1) == {"count": "1", "world": 2, "got": "SIGTERM"}


def test_a_trap_that_waits_for_a_step_in_the_foreground_outlasts_the_grace(project):
    finding = submit(project, "--signal=B:USR1@1", "trap 'echo warned' USR1\nsrun python job.py").only(
        "grace-outlasted"
    )
    assert "the batch script" in finding.message and "`&`" in finding.fix


def test_a_job_that_asks_to_be_requeued_and_runs_on_is_ended(project):
    run = submit(project, "--signal=USR1@3600", then=REQUEUE).assert_clean()
    assert "status 0" in run.log(0) and run.facts(3)["got"] == "SIGUSR1"
    assert "asked to be requeued" in run.result.check("faults").summary


def test_the_slurm_launcher_requeues_too(project):
    options = {"command": "python job.py", "launcher": "slurm"}
    assert submit(project, "", then=REQUEUE, **options).assert_clean().facts(1)["count"] == "1"


def test_a_script_is_preempted_with_the_watcher_off(project):
    run = submit(project, "--signal=USR1@90", watched=False)
    assert not run.result.findings and run.facts(3) == {"count": "1", "world": 4, "got": "SIGUSR1"}


def test_no_requeue_is_the_end(project):
    run = submit(project, "--requeue --no-requeue", then=f"{REQUEUE}; sys.exit()").assert_clean()
    assert "status 1" in run.log(0) and run.facts(0) == {}
    assert "not requeued" in run.result.check("run").summary


def test_steps_are_counted_in_a_script_that_has_fewer_launches_the_second_time(project):
    body = """
    import os, torch
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)
    for step in range(1, 100):
        optimizer.step()
        print("done", step, flush=True)
    """
    project.write("job.py", body)
    project.write(
        "job.sh", '#!/bin/bash\n#SBATCH -N2\n[ -n "$SLURM_RESTART_COUNT" ] || srun true\nsrun python job.py\n'
    )
    options = {"until_step": 2, "warm": True, "set": {"jobs.main.independent": True}, "skip": ["data", "replicas"]}
    run = project.run(command="sbatch job.sh", faults=[{"preempt": None, "when": {"step": 4}}], **options)
    assert run.assert_clean().log(1).split()[1::2] == list("1231")


def test_only_the_running_element_of_an_array_is_requeued(project):
    script = """
        echo "element $SLURM_ARRAY_TASK_ID [$SLURM_RESTART_COUNT]" >> elements
        [ $SLURM_ARRAY_TASK_ID != 1 ] || srun python job.py
    """
    run = submit(project, "--array=0-2 --signal=USR1@90", script, then=REQUEUE).assert_clean()
    elements = (run.folder.files / "shared/elements").read_text().splitlines()
    assert elements == ["element 0 []", "element 1 []", "element 1 [1]", "element 2 []"]
    assert "status 0" in run.log(0) and run.facts(3)["got"] == "SIGUSR1"


def test_a_script_that_submits_itself_when_warned_goes_on_as_that_job(project):
    script = """
        trap 'sbatch job.sh again; exit' USR1
        [ -z "$1" ] || { echo "job $SLURM_JOB_ID [$SLURM_RESTART_COUNT]" >> successors; exit; }
        srun python job.py &
        wait
    """
    run = submit(project, "--signal=B:USR1@90", script, independent=True).assert_clean()
    assert (run.folder.files / "shared/successors").read_text() == "job 1002 []\n"


LIGHTNING = """
import os, time, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def on_train_start(self):
        print("restart", os.environ.get("SLURM_RESTART_COUNT"), "from step", self.global_step, flush=True)

    def training_step(self, batch, _):
        if self.global_step >= 3 and "SLURM_RESTART_COUNT" not in os.environ:
            print("waiting", flush=True)
            time.sleep(0.1)
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

lightning.seed_everything(0)
is_restart = "SLURM_RESTART_COUNT" in os.environ
trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", num_nodes=2, devices=1, max_epochs=-1, max_steps=60 if is_restart else 10_000,
    logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(4000, 2), batch_size=2))
print("ended at step", trainer.global_step)
"""


@pytest.mark.needs("torch")
def test_lightning_saves_requeues_itself_and_resumes(project):
    project.write("train.py", LIGHTNING)
    project.write("job.sh", "#!/bin/bash\n#SBATCH -N2 --ntasks-per-node=1 --signal=SIGUSR1@90\nsrun python train.py\n")
    faults = [{"preempt": None, "when": {"output": "waiting", "rank": 0}}]
    run = project.run(command="sbatch job.sh", faults=faults, warm=["lightning"], timeout=240).assert_passed()
    assert run.events(Preempted)[0].was_requested
    for rank in (0, 1):
        assert 3 <= int(re.search(r"restart 1 from step (\d+)", run.log(rank))[1]) < 60
        assert "ended at step 60" in run.log(rank)
