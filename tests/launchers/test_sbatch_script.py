"""What is read from a batch script before any cluster starts."""

import pytest
from distlab.base.errors import ScenarioError
from distlab.launchers.slurm.flags import BadFlag, flags_from_variables, parse_flags, time_limit_s
from distlab.launchers.slurm.output_files import file_name
from distlab.launchers.slurm.placement import Capacity, Share, bound_gpus, place_step, step_flags
from distlab.launchers.slurm.shape import gpus_by_node, script_of
from distlab.scenario.loading.dumping import dump_scenario
from distlab.scenario.loading.loader import load_scenario, load_stored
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
        ("-N2 -n5", [4, 1], [4, 1]),
        ("-N2 -n5 --exclusive", [3, 2], [3, 2]),
        ("-N2 -n8 --gpus-per-task=1", [4, 4], [4, 4]),
        ("--gpus=2", [2], [2]),
        ("--gpus=16", [8, 8], [8, 8]),
        ("--gres=gpu:2 --ntasks-per-node=2", [2], [2]),
        ("-n2 --tres-per-task=cpu=4,gres/gpu:a100=2", [2], [4]),
        ("--ntasks=6 --tasks-per-node=2 --gpus-per-node=4", [2] * 3, [4] * 3),
        ("--time=1:00:00", [1], [1]),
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


def test_the_option_and_the_scenario_give_nodes_to_a_script_that_names_none(tmp_path):
    assert load(tmp_path, "#!/bin/sh\n#SBATCH -n4\n", nodes=2).ranks_by_node("main") == {"node0": 2, "node1": 2}
    scenario = load_scenario({"cluster": {"nodes": 3}, "jobs": {"main": {"command": "sbatch job.sh"}}}, base=tmp_path)
    assert list(scenario.ranks_by_node("main").values()) == [2, 1, 1]


def test_directives_are_read_as_a_shell_would(tmp_path):
    script = script_of(load(tmp_path, CLEAN).jobs["main"], tmp_path, "/home/user")
    assert script.flags == {"nodes": "3", "job-name": "my job", "gres": "gpu:2"}


def test_a_wrapped_command_is_a_script(tmp_path):
    job = load(tmp_path, "", "sbatch -N3 --wrap 'srun hostname'").jobs["main"]
    assert script_of(job, tmp_path, "/home/user").text == "#!/bin/sh\nsrun hostname\n"


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (CLEAN.replace("\n", "\r\n").encode(), "DOS line ends"),
        (CLEAN.replace("\n", "\r").encode(), "no line ends but"),
        (CLEAN.encode("utf-8-sig"), "byte-order mark"),
        (CLEAN.encode("utf-16"), "byte-order mark"),
        ("\n\n" + CLEAN, "does not start with #!"),
        ("", "is empty"),
        (CLEAN.replace("--nodes", "\u2013nodes"), "job.sh:2: sbatch takes the en dash"),
        (CLEAN.replace('"my job"', "\u201cmy job\u201d"), "job.sh:3: .* quotation mark"),
        (CLEAN.replace("#SBATCH ", "#SBATCH\u00a0"), "no-break space"),
    ],
)
def test_a_script_that_sbatch_refuses_is_refused(tmp_path, saved, message):
    with pytest.raises(ScenarioError, match=message):
        load(tmp_path, saved)


def test_a_stored_scenario_opens_whatever_became_of_its_script(tmp_path):
    (tmp_path / "scenario.yaml").write_text(dump_scenario(load(tmp_path, CLEAN)))
    (tmp_path / "job.sh").write_bytes(CLEAN.replace("\n", "\r\n").encode())
    assert load_stored(tmp_path).cluster.nodes == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--container-image=pytorch", r"job.sh:2: the lab's Slurm does not support `sbatch --container-image`"),
        ("--nodse=2", r"did you mean --nodes\?"),
        ("--nodes=$N", r"job.sh:2: --nodes needs a count"),
        ("--job-name=my job", "'job' is not a flag"),
        ("hetjob", "heterogeneous jobs"),
        ("-N2 -n5 --ntasks-per-node=2", "5 tasks do not fit"),
        ("--time=soon", "--time needs a limit"),
        ("--array=1-", "--array needs indexes"),
        ("--nodes=5000", "past the limit"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(ScenarioError, match=message):
        load(tmp_path, f"#!/bin/bash\n#SBATCH {line}\nsrun true\n")


def test_a_missing_script_is_named(tmp_path):
    with pytest.raises(ScenarioError, match=r"'other\.sh' is not a file"):
        load(tmp_path, CLEAN, "sbatch other.sh")


def place(words, busy=(), is_lenient=False):
    """In a job of three nodes with two tasks each."""
    variables = {"SLURM_JOB_NUM_NODES": "3", "SLURM_NTASKS": "6", "SLURM_NTASKS_PER_NODE": "2"}
    flags, _ = step_flags(parse_flags("srun", words.split())[0], flags_from_variables("srun", variables))
    taken = [{host: Share([0], 2)} for host in busy]
    shares = place_step(flags, dict.fromkeys("abc", Capacity(cpus=2, gpus=0)), taken, is_lenient)
    return shares and {host: share.tasks for host, share in shares.items()}


@pytest.mark.parametrize(
    ("words", "tasks"),
    [
        ("", {"a": [0, 1], "b": [2, 3], "c": [4, 5]}),
        ("-n1", {"a": [0]}),
        ("-n4", {"a": [0, 1], "b": [2], "c": [3]}),
        ("--ntasks-per-node=1", {"a": [0, 1], "b": [2, 3], "c": [4, 5]}),
        ("-N3 --ntasks-per-node=1", {"a": [0], "b": [1], "c": [2]}),
        ("-N1", {"a": [0, 1]}),
        ("-w b", {"b": [0, 1]}),
        ("-n4 --ntasks-per-node=2", {"a": [0, 1], "b": [2], "c": [3]}),
        ("-N1 -n1 -w c", {"c": [0]}),
        ("-N1 -r1", {"b": [0, 1]}),
        ("-N2 -x a -m cyclic", {"b": [0, 2], "c": [1, 3]}),
    ],
)
def test_srun_places_tasks(words, tasks):
    assert place(words) == tasks


def test_a_step_goes_to_an_idle_node():
    assert place("-N1 -n1", busy="ab") == {"c": [0]}
    assert place("-N2", busy="ab") is None


def test_a_job_that_the_lab_shrank_has_room_for_the_counts_that_its_script_spells_out():
    assert place("-N1 -n3", is_lenient=True) == {"a": [0, 1, 2]}


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("30", 1800),
        ("1:01", 120),
        ("2:00:00", 7200),
        ("1-2", 93600),
        ("1-0:1", 86460),
        ("0", None),
        ("UNLIMITED", None),
    ],
)
def test_time_limits_have_slurms_forms(typed, seconds):
    assert time_limit_s({"time": typed}) == seconds


@pytest.mark.parametrize("words", ["-N4", "-w z", "-x a,b,c", "-w a[", "-N1 -n3 --ntasks-per-node=2"])
def test_a_step_that_has_no_place_is_refused(words):
    with pytest.raises(BadFlag):
        place(words)


@pytest.mark.parametrize(
    ("flags", "gpus"),
    [
        ({}, [0, 1, 2, 3]),
        ({"gpus-per-task": "2"}, [2, 3]),
        ({"gpus-per-task": "2", "gpu-bind": "none"}, [0, 1, 2, 3]),
        ({"gpu-bind": "single:1"}, [1]),
        ({"gpu-bind": "map_gpu:0,3"}, [3]),
    ],
)
def test_the_second_task_sees_the_gpus_that_it_is_bound_to(flags, gpus):
    assert bound_gpus(flags, [0, 1, 2, 3], 2, 1) == gpus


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


@pytest.mark.parametrize(
    ("part", "nodes"),
    [
        ({}, 1),
        ({"faults": [{"kill": {"rank": 0}, "when": {"after": 1}}]}, 1),
        ({"faults": [{"kill": {"rank": 1}, "when": {"after": 1}}]}, 2),
        ({"faults": [{"kill": {"node": "node1"}, "when": {"after": 1}}]}, 2),
        ({"faults": [{"partition": [["node0"], ["node2"]], "when": {"after": 1}}]}, 3),
        ({"jobs": {"main": {"command": "sbatch job.sh"}, "other": {"command": "python a.py"}}}, 2),
    ],
)
def test_a_script_with_no_nodes_gets_those_that_the_scenario_names(tmp_path, part, nodes):
    (tmp_path / "job.sh").write_text("#!/bin/sh\nsrun python a.py\n")
    scenario = load_scenario({"jobs": {"main": {"command": "sbatch job.sh"}}} | part, base=tmp_path)
    assert len(scenario.ranks_by_node("main")) == scenario.cluster.nodes == nodes
