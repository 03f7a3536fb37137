"""What a job that was not written for the lab needs: a way to stop it, and the folders and variables it expects."""

import pytest

FOREVER = """
    barrier()
    for step in range(10**9):
        if step == 2 and {saves}:
            write("out/model.pt")
        barrier()
        print("step", step)
        time.sleep(0.02)
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    return home


def test_until_stops_a_job_that_would_run_for_days(project):
    project.job(FOREVER.format(saves="RANK == 0"), until="step 3", rank_zero_only="out").assert_clean()


def test_what_happened_before_until_is_judged(project):
    run = project.job(FOREVER.format(saves="LOCAL_RANK == 0"), until="step 3", rank_zero_only="out")
    run.only("non-zero-writer", [1])


def test_until_may_be_a_file(project):
    run = project.job(FOREVER.format(saves="RANK == 0"), set="until={file: out/*.pt}", rank_zero_only="out")
    assert (run.assert_clean().folder.files / "node0/out/model.pt").read_text() == "data"


def test_a_mount_is_each_nodes_own_copy(project_on_each_runtime, tmp_path):
    (data := tmp_path / "my data").mkdir()
    (data / "a.txt").write_text("mine")
    body = f"""
        RANK or write("{data}/a.txt", " and more", "a")
        barrier()
        tell(text=open("{data}/a.txt").read())
    """
    run = project_on_each_runtime.job(body, mount=str(data)).assert_clean()
    assert [run.facts(0)["text"], run.facts(1)["text"]] == ["mine and more", "mine"]
    assert (data / "a.txt").read_text() == "mine"


def test_a_file_that_was_not_mounted_is_unknown_and_names_the_flag(project, home):
    (home / "data").mkdir()
    (home / "data/a.txt").write_text("mine")
    body = "barrier(); open(os.path.expanduser('~/data/a.txt'))"
    assert "--mount ~/data" in project.job(body).unknown()
    project.job(body, mount="~/data").assert_clean()


def test_a_private_folder_is_empty_and_on_each_node(project):
    body = "write(f'/scratch/{NODE}'); barrier(); tell(files=os.listdir('/scratch'))"
    assert project.job(body, private="/scratch").assert_clean().facts(1) == {"files": ["node1"]}


def test_a_write_to_a_folder_that_nodes_lack_names_the_flag(project):
    assert "--private /scratch" in project.job("barrier(); open('/scratch/a', 'w')").only("rank-failed").fix


def test_hidden_files_are_on_no_node_and_stay_with_the_caller(project):
    for name in ("out/old.pt", "runs/a.ckpt", "runs/keep.txt"):
        project.write(name, "old")
    body = "barrier(); tell(out=os.path.exists('out'), runs=os.listdir('runs'))"
    run = project.job(body, hide=["out", "runs/*.ckpt"], shared="runs").assert_clean()
    assert run.facts(1) == {"out": False, "runs": ["keep.txt"]}
    assert (project.path / "out/old.pt").exists() and (project.path / "runs/a.ckpt").exists()


@pytest.mark.parametrize("launcher", ["env", "sbatch"])
def test_only_passed_variables_arrive_and_their_values_are_never_stored(project, monkeypatch, launcher):
    monkeypatch.setenv("MADE_UP_TOKEN", "not-a-real-token")
    monkeypatch.setenv("UNASKED", "1")
    project.write("job.sh", "#!/bin/sh\n#SBATCH -N2\nsrun -n2 python job.py")
    body = """
        import json, os
        token = os.environ["MADE_UP_TOKEN"]
        print("FACTS", json.dumps({"backwards": token[::-1], "others": "UNASKED" in os.environ}))
        print(token)
    """
    command = "job.sh" if launcher == "sbatch" else "python job.py"
    run = project.job(body, "", command=command, launcher=launcher, pass_env="MADE_UP_TOKEN", independent=True)
    assert run.assert_clean().facts(1) == {"backwards": "nekot-laer-a-ton", "others": False}
    assert not [path for path in run.folder.path.rglob("*") if path.is_file() and b"not-a-real" in path.read_bytes()]


@pytest.mark.parametrize("folder", ["/mnt/nfs/run", "~/runs"])
def test_shared_folders_and_checks_take_absolute_and_home_paths(project, home, folder):
    body = f"""
        folder = os.path.expanduser("{folder}")
        RANK or write(folder + "/metrics.json", json.dumps({{"loss": 0.5}}))
        barrier()
        assert os.listdir(folder) == ["metrics.json"]
        barrier()
        RANK and os.environ.get("INTRUDE") and write(folder + "/extra.json")
    """
    metrics = [{"published": {"json": f"{folder}/metrics.json", "key": "loss"}, "equals": 0.5}]
    options = {"shared": folder, "rank_zero_only": f"{folder}/*.json", "checks.metrics": metrics}
    assert project.job(body, **options).assert_clean().result.check("metrics").verdict == "pass"
    project.job(body, env={"INTRUDE": "1"}, **options).only("non-zero-writer", [1])
    assert not list(home.iterdir())
