"""What is read from a batch script before any cluster starts."""

import pytest
from distlab.base.errors import ScenarioError
from distlab.launchers.slurm.flags import BadFlag, parse_flags
from distlab.launchers.slurm.output_files import file_name
from distlab.launchers.slurm.placement import bound_gpus, place_tasks
from distlab.launchers.slurm.shape import gpus_by_node, script_of
from distlab.scenario.loading.loader import load_scenario
from distlab.scenario.loading.overrides import Overrides

CLEAN = '#!/bin/bash\n#SBATCH --nodes=3\n#SBATCH -J "my job" # a comment\n#SBATCH --gres=gpu:2\nsrun torchrun a.py\n'


def load(folder, text, command="sbatch job.sh", **options):
    (folder / "job.sh").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_scenario(None, Overrides.from_options(command=command, **options), base=folder)


@pytest.mark.parametrize(
    ("flags", "ranks", "gpus"),
    [
        ("--nodes=4 --ntasks=4 --gpus-per-task=1", [1] * 4, [1] * 4),
        ("-N2 --ntasks-per-node 4", [4, 4], [4, 4]),
        ("-N 2 --gres=gpu:a100:4", [4, 4], [4, 4]),
        ("--nodes=2-8 --gpus=6", [3, 3], [3, 3]),
        ("-N2 -n5", [3, 2], [3, 2]),
        ("--ntasks=6 --tasks-per-node=2 --gpus-per-node=4", [2] * 3, [4] * 3),
        ("--time=1:00:00", [1, 1], [1, 1]),
    ],
)
def test_the_shape_comes_from_the_script(tmp_path, flags, ranks, gpus):
    scenario = load(tmp_path, f"#!/bin/bash\n#SBATCH {flags}\nsrun python a.py\n#SBATCH --nodes=9\n")
    assert (scenario.jobs["main"].launcher, scenario.cluster.shared) == ("sbatch", ["."])
    assert list(scenario.ranks_by_node("main").values()) == ranks
    assert list(gpus_by_node(scenario, "main", "/home/user").values()) == gpus


def test_the_commands_flags_and_then_the_labs_options_win(tmp_path):
    assert load(tmp_path, CLEAN, "sbatch -N4 job.sh").cluster.nodes == 4
    assert load(tmp_path, CLEAN, "sbatch -N4 job.sh", nodes=2).ranks_by_node("main") == {"node0": 2, "node1": 2}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\n\n" + CLEAN.rstrip()).encode(),
        CLEAN.replace("--nodes", "\u2013nodes").replace('"my job"', "\u201cmy job\u201d").encode(),
        CLEAN.replace("#SBATCH ", "#SBATCH\u00a0").encode(),
    ],
)
def test_a_script_as_people_save_it_reads_the_same(tmp_path, saved):
    script = script_of(load(tmp_path, saved).jobs["main"], tmp_path, "/home/user")
    assert script.flags == {"nodes": "3", "job-name": "my job", "gres": "gpu:2"}
    assert script.interpreter == ["/bin/bash"] and "\r" not in script.text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--container-image=pytorch", r"job.sh:2: the lab's Slurm does not support `sbatch --container-image`"),
        ("--nodse=2", r"did you mean --nodes\?"),
        ("--nodes=$N", r"job.sh:2: --nodes needs a count"),
        ("--job-name=my job", "'job' is not a flag"),
        ("hetjob", "heterogeneous jobs"),
        ("-N2 -n5 --ntasks-per-node=2", "5 tasks do not fit"),
        ("--nodes=5000", "past the limit"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(ScenarioError, match=message):
        load(tmp_path, f"#!/bin/bash\n#SBATCH {line}\nsrun true\n")


def test_a_missing_script_is_named(tmp_path):
    with pytest.raises(ScenarioError, match=r"'other\.sh' is not a file"):
        load(tmp_path, CLEAN, "sbatch other.sh")


def place(words, busy=()):
    flags, _ = parse_flags("srun", words.split())
    return place_tasks(flags, {"a": 2, "b": 2, "c": 2}, dict.fromkeys(busy, 1))


@pytest.mark.parametrize(
    ("words", "tasks"),
    [
        ("", {"a": [0, 1], "b": [2, 3], "c": [4, 5]}),
        ("-n1", {"a": [0]}),
        ("-n4", {"a": [0, 1], "b": [2], "c": [3]}),
        ("--ntasks-per-node=1", {"a": [0], "b": [1], "c": [2]}),
        ("-n4 --ntasks-per-node=2", {"a": [0, 1], "b": [2, 3]}),
        ("-N1 -n1 -w c", {"c": [0]}),
        ("-N1 -r1", {"b": [0, 1]}),
        ("-x a -m cyclic", {"b": [0, 2], "c": [1, 3]}),
    ],
)
def test_srun_places_tasks(words, tasks):
    assert place(words) == tasks


def test_a_step_goes_to_an_idle_node():
    assert place("-N1 -n1", busy="ab") == {"c": [0]}


@pytest.mark.parametrize("words", ["-N4", "-w z", "-x a,b,c", "-w a[", "-N1 -n3 --ntasks-per-node=2"])
def test_a_step_that_has_no_place_is_refused(words):
    with pytest.raises(BadFlag):
        place(words)


@pytest.mark.parametrize(
    ("flags", "gpus"),
    [
        ({}, [0, 1, 2, 3]),
        ({"gpus-per-task": "2"}, [2, 3]),
        ({"gpu-bind": "single:1"}, [1]),
        ({"gpu-bind": "map_gpu:0,3"}, [3]),
    ],
)
def test_the_second_task_sees_the_gpus_that_it_is_bound_to(flags, gpus):
    assert bound_gpus(flags, 4, 2, 1) == gpus


def test_file_names_follow_slurms_pattern():
    variables = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NAME": "a",
        "SLURMD_NODENAME": "n",
        "SLURM_NODEID": "0",
        "SLURM_PROCID": "3",
    }
    assert file_name("%x-%4j-%s-%N-%t-100%%", variables) == "a-0007-batch-n-3-100%"
    assert file_name("%J", variables | {"SLURM_STEP_ID": "0"}) == "7.0"
