import os
import time

import docker
from support.jobs import WAITS_FOR_GO


def made_in_engine(folders):
    client = docker.from_env()
    try:
        kinds = (client.api.containers, client.api.networks, lambda filters: client.api.volumes(filters)["Volumes"])
        return [each for kind in kinds for f in folders for each in kind(filters={"label": f"distlab.run={f.name}"})]
    finally:
        client.close()


def test_clean_removes_what_a_killed_lab_left_and_spares_a_live_run(cli_on_each_runtime):
    cli = cli_on_each_runtime
    runtime = cli.environ["DISTLAB_RUNTIME"]
    cli.job(WAITS_FOR_GO)
    live = cli.start("run")
    cli.read_until(live, "waiting")
    (live_run,), of_live = cli.path.glob(".distlab/runs/*"), cli.scratch_folders()
    doomed = cli.start("run")
    cli.read_until(doomed, "waiting")
    of_doomed = [folder for folder in cli.scratch_folders() if folder not in of_live]
    assert of_doomed and (runtime != "docker" or made_in_engine(of_doomed))
    doomed.kill()
    doomed.wait()
    stranger = cli.write(of_live[0].parent / "notes" / "keep.txt", "not a run's").parent

    assert "removed disks" in cli("clean", "--runs", "--runtime", runtime)
    assert cli.scratch_folders() == sorted([*of_live, stranger])
    assert runtime != "docker" or not made_in_engine(of_doomed)
    assert list(cli.path.glob(".distlab/runs/*")) == [live_run]
    cli("shell", live_run, "--", "touch", "go")
    assert live.wait() == 0, live.stdout.read()


def test_run_folders_are_pruned_only_on_request(cli):
    runs = cli.path / ".distlab/runs"
    for days in (0, 1, 5, 9):
        files = [cli.write(runs / f"age{days}" / name, "") for name in ("scenario.yaml", "history.jsonl")]
        for path in (*files, files[0].parent):
            os.utime(path, (time.time() - days * 86400 - 60,) * 2)
    cli.write(runs / "notes/todo.txt", "not a run")
    elsewhere = [cli.write(f"elsewhere/{name}", "") for name in ("scenario.yaml", "history.jsonl")]
    (runs / "link").symlink_to(cli.path / "elsewhere")

    def left_after(*words, status=0):
        cli("clean", "--runtime", "namespaces", *words, status=status)
        return sorted(path.name for path in runs.glob("age*"))

    assert left_after() == left_after("--older-than", "soon", status=2) == ["age0", "age1", "age5", "age9"]
    assert left_after("--older-than", "7d") == ["age0", "age1", "age5"]
    assert left_after("--keep-last", "1") == ["age0"]
    assert (runs / "notes/todo.txt").exists() and all(path.exists() for path in elsewhere)
