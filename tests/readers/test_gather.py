import json
import subprocess
import sys
from pathlib import Path

import distlab
import pytest
from distlab.base.errors import LabError
from distlab.readers import output
from support.metrics import MetricRun, points

METRICS = {"json": "out/m.json", "key": "a"}


@pytest.fixture
def run(tmp_path):
    return MetricRun(tmp_path)


def test_an_earlier_runs_file_is_not_read(run):
    run.save_old("out/m.json", '{"a": 1}')
    (reading,) = run.read(METRICS)
    assert reading.status == "missing"
    assert "only the caller's old copy" in reading.detail


@pytest.mark.parametrize("watched", [True, False])
def test_the_same_bytes_written_again_count(tmp_path, watched):
    run = MetricRun(tmp_path, watched=watched)
    run.save_old("out/m.json", '{"a": 1}')
    run.save("out/m.json", '{"a": 1}')
    assert points(run.read(METRICS)[0]) == [(None, 1)]


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        ("jsonl", '{"step": 1, "a": 9}\n', '{"step": 2, "a": 3}\n'),
        ("csv", "step,a\n1,9\n", "2,3\n"),
        ("csv", "step,a\n1,9\n", "a,b,step\n3,0,2\n"),
    ],
)
def test_only_the_appended_part_of_a_file_is_read(tmp_path, watched, kind, old, new):
    run = MetricRun(tmp_path, watched=watched)
    run.save_old(f"m.{kind}", old)
    run.save(f"m.{kind}", old + new, how="append")
    assert points(run.read({kind.removesuffix("l"): f"m.{kind}", "key": "a"})[0]) == [(2, 3)]


def test_a_file_opened_for_appending_and_left_alone_is_an_old_copy(run):
    run.save_old("out/m.json", '{"a": 1}')
    run.save("out/m.json", '{"a": 1}', how="append")
    assert "only the caller's old copy" in run.read(METRICS)[0].detail


def test_a_file_on_another_disk_is_named(run):
    run.save("out/m.json", '{"a": 1}', rank=2)
    here, there = run.read(METRICS, {**METRICS, "rank": 3})
    assert "written on the disk of node1, and not on that of node0" in here.detail
    assert (points(there), there.node) == ([(None, 1)], "node1")


def test_each_rank_is_read_on_its_node_with_one_ask_a_node(run):
    for rank in range(4):
        run.save(f"out/r{rank:02d}.txt", f'{{"a": {rank}}}', rank=rank)
    readings = run.gather(
        run.with_checks({"published": {"json": "out/r{rank:02d}.txt", "key": "a"}, "equals": "every_rank"})
    )
    assert [points(reading) for reading in readings] == [[(None, rank)] for rank in range(4)]
    assert run.asked == ["node0", "node1"]


def test_a_pattern_reads_its_files_in_natural_order_and_skips_others(run):
    for name, content in {
        "e10.json": '{"a": 10}',
        "e9.json": '{"a": 9}',
        "config.json": '{"b": 1}',
        "x.pt": "\0",
    }.items():
        run.save(f"out/{name}", content)
    by_pattern, by_folder = run.read({"json": "out/*.json", "key": "a"}, {"json": "out", "key": "a"})
    assert points(by_pattern) == points(by_folder) == [(None, 9), (None, 10)]


def test_a_path_through_a_symlink_is_followed(run):
    run.save("runs/7/m.json", '{"a": 7}')
    run.save("runs/8/m.json", '{"a": 8}')
    (run.disk() / "out").symlink_to("runs/7")
    assert points(run.read(METRICS)[0]) == [(None, 7)]


def test_a_node_that_cannot_be_asked_gives_unknown(run):
    def fail(*_):
        raise LabError("the agent is gone")

    run.save("out/m.json", '{"a": 1}')
    run.ask_node = fail
    outcome = run.judge(METRICS, 1)
    assert "the agent is gone" in outcome.unknown[0]
    assert not outcome.findings + outcome.absences


@pytest.mark.parametrize(
    ("kind", "path", "extra"),
    [
        ("tensorboard", "d/events.out.tfevents.1", "tensorboard"),
        ("aim", "d/.aim/seqs/chunks/abc/000003.log", "aim"),
        ("wandb", "d/run-1.wandb", "wandb"),
        ("tune", "d/experiment_state-1.json", "ray"),
    ],
)
def test_without_site_packages_json_is_read_and_a_library_names_its_extra(run, kind, path, extra):
    def ask_bare_python(node, module, request):
        text = json.dumps(request).replace(str(run.project), str(run.disk()))
        env = {"PYTHONPATH": str(Path(distlab.__file__).parents[1])}
        command = [sys.executable, "-S", "-m", module]
        return json.loads(subprocess.check_output(command, input=text, cwd=run.disk(), env=env, text=True))

    run.save(path, "x")
    run.save("out/m.json", '{"a": 1}')
    run.save("json.py", "raise SystemExit('the project shadows a library')")
    run.ask_node = ask_bare_python
    assert points(run.read(METRICS)[0]) == [(None, 1)]
    outcome = run.judge({kind: "d", "key": "a"}, 1)
    assert f"pip install 'distlab[{extra}]'" in outcome.unknown[0]
    assert not outcome.findings + outcome.absences


def test_printed_values_keep_their_steps_and_precision(run):
    run.say("step 1 loss \x1b[1m0.50\x1b[0m,\rstep 2 loss 1.5e-03\nother\nstep 3 loss tensor(2.125)")
    (reading,) = run.read({"output": r"step (?P<step>\d+) loss (\S+)"})
    assert points(reading) == [(1, 0.5), (2, 0.0015), (3, 2.125)]
    assert [sample["precision"] for sample in reading.samples] == [0.005, 0.00005, 0.0005]


def test_output_that_is_absent_or_no_number_or_endless_says_so(run, monkeypatch):
    monkeypatch.setattr(output, "MAX_SAMPLES", 2)
    run.say("loss None\nn 1\nn 2\nn 3")
    readings = run.read({"output": r"acc (\S+)"}, {"output": r"loss (\S+)"}, {"output": r"n (\d)"})
    assert [reading.status for reading in readings] == ["missing", "unreadable", "unknown"]
    assert "'loss None'" in readings[1].detail
