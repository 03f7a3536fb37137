"""Runs the scripts of tests/slurm on Debian's Slurm and on the lab, and reduces each run to what must be the same."""

import json
import re
import shutil
import subprocess
from pathlib import Path

from distlab.base.errors import ScenarioError
from distlab.history.batch_scripts import batch_launch, is_script, was_stopped

FOLDER = Path(__file__).parents[1] / "slurm"
SCRIPTS = sorted(path.stem for path in (FOLDER / "scripts").glob("*.sbatch"))
ANSWERS = FOLDER / "answers.json"
_SLURM = FOLDER.parents[1] / ".tools/slurm"
_REFUSED = {"status": ["refused"], "output": {}}

# docs/reference/slurm.md explains each of these.
_ONLY_IN_22_05 = "SLURM_GPUS_PER_TASK SLURMD_TRES_BIND SLURM_NODE_ALIASES SLURM_WORKING_CLUSTER"
_ONLY_TODAY = "SLURM_JOB_START_TIME SLURM_JOB_END_TIME SLURM_TRES_PER_TASK"
_FOR_SLURM_ITSELF = "SLURM_CONF SLURM_UMASK SRUN_DEBUG SLURM_DISTRIBUTION SLURM_JOB_CPUS_PER_NODE_PACK_GROUP_0"
_LEFT_OUT = f"{_ONLY_IN_22_05} {_ONLY_TODAY} {_FOR_SLURM_ITSELF}".split()
_OF_THE_MACHINE = re.compile(r"\b(SLURM_(\w+_(PID|PORT|IPADDR|HOST|DIR)|JOB_(USER|UID|GID)))=.+")


def recorded_answers():
    return json.loads(ANSWERS.read_text())


def _copy(name, folder):
    for each in (f"{name}.sbatch", "tasks.sh"):
        shutil.copy(FOLDER / "scripts" / each, folder)


def _output(folder):
    """The lines that start with ##, of each job. Tasks print in any order."""
    files = {}
    for path in sorted(folder.glob("slurm-*.out")):
        lines = [_OF_THE_MACHINE.sub(r"\1=*", x) for x in path.read_text().splitlines() if x.startswith("##")]
        files[path.name] = sorted(x for x in lines if not re.match(rf"## \w+ ({'|'.join(_LEFT_OUT)})=", x))
    return files


def on_slurm(name, folder):
    _copy(name, folder)
    argv = [FOLDER / "cluster", _SLURM, f"{name}.sbatch"]
    done = subprocess.run(argv, cwd=folder, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr
    statuses = done.stdout.split()
    return _REFUSED if statuses == ["refused"] else {"status": statuses, "output": _output(folder)}


def on_the_lab(name, project):
    _copy(name, project.path)
    header = re.findall(r"(?m)^#SBATCH.*", (project.path / f"{name}.sbatch").read_text())
    options = {"gpus": "simulated" if "gpu" in str(header) else "none", "independent": True, "timeout": 60}
    if "--signal" in str(header):
        # Slurm warns the job before its time limit, and the lab when it preempts it.
        options["faults"] = [{"preempt": None, "when": {"output": "waiting", "rank": 1}}]
    try:
        run = project.run(command=f"sbatch {name}.sbatch", **options)
    except ScenarioError:
        return _REFUSED
    assert run.verdict != "unknown" and "timeout" not in run.kinds, repr(run)
    history = run.folder.read_history()
    scripts = [each for each in history.roster.processes.values() if is_script(each)]
    last = {batch_launch(history, each).batch_job: each for each in scripts}
    statuses = [each.exit.status for each in last.values() if not was_stopped(history, each)]
    return {
        "status": sorted(f"{max(0, each)}:{max(0, -each)}" for each in statuses),
        "output": _output(run.folder.files / "shared"),
    }
