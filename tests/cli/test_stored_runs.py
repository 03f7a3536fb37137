import json
import shutil

EVERYONE_WRITES = "barrier()\nwrite('out/model.pt')\nbarrier()\n"
CHECKS = {"rank_zero_only": ["out/*.pt"]}


def test_replay_keeps_the_choices_and_tells_what_changed(cli):
    cli.job(EVERYONE_WRITES, checks=CHECKS)
    cli("run", "--nodes", "3", "--seed", "77", "--out", "before", status=1)
    cli.write("scenario.yaml", "not even a scenario")
    output = cli("replay", "before", "--repeat", "2", "--out", "again", status=1, DISTLAB_RUNTIME="docker")
    assert "the same findings came back in 2 of 2 runs" in output and "unchanged since that run" in output
    assert {(each["seed"], each["runtime"]) for each in cli.result("again")["cells"]} == {(77, "namespaces")}

    cli.job("barrier()\nif RANK == 0: write('out/model.pt')\nprint('world', WORLD)")
    cli.path = cli.path.rename(cli.path.with_name("moved"))
    assert "--project DIR" in cli("replay", "before", status=2)
    output = cli("replay", "before/report.html", "--project", ".")
    assert "world 3" in output and "has changed since that run" in output
    assert "the findings did not come back" in output and "gone: non-zero-writer (train" in output


def test_check_judges_the_history_again_and_changes_nothing(cli):
    cli.job(EVERYONE_WRITES, checks=CHECKS)
    assert "there is no run in .distlab/runs" in cli("check", status=2)
    cli("run", status=1)
    (run,) = cli.path.glob(".distlab/runs/*")
    stored = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert json.loads(cli("check", "--json", status=1)) == cli.result(run)
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == stored
    assert f"{run.name}  fail    non-zero-writer" in cli("list", "runs")

    scenario = run / "scenario.yaml"
    scenario.write_text(scenario.read_text().replace("accept: []", "accept: [non-zero-writer]"))
    assert "accepted" in cli("check", run.name)
    history = run / "history.jsonl"
    history.write_bytes(history.read_bytes()[:-20])
    assert "is damaged" in cli("check", run, status=3)
    assert "not a run folder: it has no history.jsonl" in cli("check", ".", status=2)


def test_a_matrix_that_lacks_a_cell_or_its_result_is_no_pass(cli):
    cli.job("barrier()", matrix={"cluster.nodes": [2, 3]})
    cli("run", "--out", "run")
    shutil.rmtree(cli.path / "run/cells/nodes-3")
    assert "cells/nodes-3 is missing" in cli("check", "run", status=3)
    (cli.path / "run/result.json").unlink()
    assert "the lab ended before" in cli("check", "run", status=3)
