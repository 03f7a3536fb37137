"""Metric checks on a real cluster, from what a job writes to the verdict and the report."""

import json
import venv

import pytest
from distlab import open_run
from support.jobs import PLAIN

# Ten samples do not divide among four ranks. `gather` hands every rank the values of all.
PRELUDE = (
    PLAIN
    + """
import distlab
WRONG = os.environ.get("WRONG") == "1"
def shard(step=0):
    return [float(n * n + step) for n in range(10)][RANK::WORLD]
def mean(values):
    return sum(values) / len(values)
def gather(name, value):
    write(f"parts/{name}.{RANK}", json.dumps(value))
    barrier()
    return [json.load(open(f"parts/{name}.{rank}")) for rank in range(WORLD)]
"""
)
TRUE_MEAN, RANK_ZERO_MEAN = 28.5, 80 / 3
LOSS = {"recorded": "loss"}
IN_JSON = {"json": "out/metrics.json", "key": "loss"}


def run(project, body, *metrics, wrong=False, **options):
    checks = [{"published": published, "equals": equals} for published, equals in metrics]
    options = {"ranks_per_node": 2, "shared": ["parts"], "env": {"WRONG": str(int(wrong))}, **options}
    return project.job(body, PRELUDE, checks={"metrics": checks}, **options)


def messages(failed):
    failed.only("metric-mismatch")
    return [finding.message for finding in failed.result.check("metrics").findings]


EVERY_SOURCE = """
    if RANK == 0:
        from tensorboard.summary import Writer
        board = Writer("out/board")
        write("out/log.csv", "step,loss\\n")
    for step in range(3):
        own = shard(step)
        distlab.record("loss", mean(own), weight=len(own), step=step)
        shards = gather(step, own)
        loss = mean(own if WRONG and step else sum(shards, []))
        if RANK == 0:
            write("out/log.jsonl", json.dumps({"step": step, "train": {"loss": loss}}) + "\\n", "a")
            write("out/log.csv", f"{step},{loss}\\n", "a")
            board.add_scalar("train/loss", loss, step)
            print(f"step {step}: loss {loss:.3f}")
            distlab.record("published", loss, step=step)
    if RANK == 0:
        board.close()
"""
SOURCES = [
    {"json": "out/log.jsonl", "key": "train.loss"},
    {"csv": "out/log.csv", "key": "loss"},
    {"tensorboard": "out/board", "key": "train/loss"},
    {"output": r"step (?P<step>\d+): loss (?P<value>\S+)"},
    {"recorded": "published"},
]
AGAINST_THE_RANKS = [(source, {"weighted_mean": LOSS}) for source in SOURCES]


def test_every_source_passes_with_the_right_series(project_on_each_runtime):
    passed = run(project_on_each_runtime, EVERY_SOURCE, *AGAINST_THE_RANKS).assert_clean()
    plots = [(each.steps, each.actual, each.expected) for each in passed.result.check("metrics").comparisons]
    right = pytest.approx([TRUE_MEAN + step for step in range(3)])
    assert plots == [([0, 1, 2], right, right)] * len(SOURCES)


def test_every_source_fails_at_its_first_wrong_step_and_is_plotted(project):
    failed = run(project, EVERY_SOURCE, *AGAINST_THE_RANKS, wrong=True)
    assert ["at step 1" in each and "rank 0's value alone" in each for each in messages(failed)] == [True] * 5
    check = failed.result.check("metrics")
    for finding in check.findings:
        assert (finding.ranks, finding.nodes) == ([0], ["node0"])
        assert (finding.actual, finding.expected) == pytest.approx((RANK_ZERO_MEAN + 1, TRUE_MEAN + 1), abs=1e-3)
    assert check.findings[-1].source == project.line_of('"published"')
    assert "loss in out/log.csv, against the weighted mean" in (failed.folder.path / "report.html").read_text()
    assert len(check.comparisons) == len(SOURCES)
    for comparison in check.comparisons:
        assert comparison.actual == pytest.approx([TRUE_MEAN, RANK_ZERO_MEAN + 1, RANK_ZERO_MEAN + 2], abs=1e-3)
    stored = open_run(failed.folder.path).judge()
    assert stored.check("metrics") == check


EVERY_ANSWER = """
    own = shard()
    distlab.record("loss", mean(own), weight=len(own))
    print("seen", len(own))
    shards = gather("all", own)[: 2 if WRONG else None]  # Only the first node's.
    means, everything = [mean(each) for each in shards], sum(shards, [])
    answers = {
        "mean": mean(means), "weighted_mean": mean(everything), "sum": sum(means), "min": min(means) + WRONG,
        "max": max(means), "count": len(means), "source": mean(shards[-1]), "number": len(everything),
        "at_least": len(everything), "at_most": 10 / len(everything), "single_process": mean(everything),
        "seen": len(everything), "every_rank": 7 + (WRONG and RANK == 3),
    }
    answers["max"] += WRONG
    write(f"out/{RANK}.json", json.dumps(answers))
"""
ANSWERS = {
    **{function: {function: LOSS} for function in ("mean", "weighted_mean", "sum", "min", "max", "count")},
    "source": {"source": {**LOSS, "rank": 3}},
    "number": 10,
    "at_least": {"at_least": 10},
    "at_most": {"at_most": 1},
    "single_process": "single_process",
    "seen": {"sum": {"output": r"seen (\d+)"}},
    "every_rank": "every_rank",
}
ANSWER_CHECKS = [({"json": "out/{rank}.json", "key": key}, equals) for key, equals in ANSWERS.items()]


def test_every_form_of_equals_passes_its_right_answer(project):
    passed = run(project, EVERY_ANSWER, *ANSWER_CHECKS).assert_clean()
    assert len(passed.result.check("metrics").comparisons) == len(ANSWERS)
    assert [path.name for path in (passed.folder.path / "references").iterdir()] == ["single-process"]


def test_every_form_of_equals_fails_a_wrong_answer(project):
    failed = run(project, EVERY_ANSWER, *ANSWER_CHECKS, wrong=True)
    assert [message.split()[0] for message in messages(failed)] == list(ANSWERS)
    findings = dict(zip(ANSWERS, failed.result.check("metrics").findings, strict=True))
    assert {key: each.ranks for key, each in findings.items()} == {key: [0] for key in ANSWERS} | {"every_rank": [3]}
    assert all("of node0 alone" in findings[key].message for key in ("mean", "weighted_mean", "sum", "seen"))
    assert findings["single_process"].expected == findings["weighted_mean"].expected == pytest.approx(TRUE_MEAN)
    assert len(failed.result.check("metrics").comparisons) == len(ANSWERS)


def test_a_single_process_that_differs_from_itself_is_unknown(project):
    body = "import random; barrier(); print('loss', random.random())"
    assert "seed the job" in run(project, body, ({"output": r"loss (\S+)"}, "single_process")).unknown()


def test_a_job_that_cannot_run_as_a_single_process_is_unknown_until_that_run_is_adjusted(project):
    body = "barrier(); assert WORLD > 1 or 'ALONE' in os.environ; print('loss 1.5')"
    printed = {"output": r"loss (\S+)"}
    assert "failed as one process" in run(project, body, (printed, "single_process")).unknown()
    run(project, body, (printed, {"single_process": {"env": {"ALONE": 1}}})).assert_clean()


def test_a_source_that_is_missing_empty_or_cut_short_says_which(project):
    body = """
        barrier()
        if RANK == 0:
            from tensorboard.summary import Writer
            write("empty.json", ""), write("empty.csv", "step,loss\\n")
            write("cut.json", '{"loss": 1'), write("cut.csv", "step,loss,lr\\n0,1,0.1\\n1")
            board = Writer("cut")
            board.add_scalar("loss", 1, 0), board.add_scalar("loss", 1, 1), board.close()
            (events,) = os.scandir("cut")
            os.truncate(events, events.stat().st_size - 5)
            write("empty/events.out.tfevents.1", "")
        if RANK == 3:
            write("elsewhere.json", '{"loss": 1}')
    """
    cases = [
        ({kind: name + suffix, "key": "loss"}, words)
        for kind, suffix in (("json", ".json"), ("csv", ".csv"), ("tensorboard", ""))
        for name, words in (("absent", "is missing"), ("empty", "is empty"), ("cut", "is cut short"))
    ]
    cases += [
        ({"json": "elsewhere.json", "key": "loss"}, "written on the disk of node1"),
        ({"output": r"loss (\S+)"}, "is missing"),
        (LOSS, "is missing"),
    ]
    failed = run(project, body, *((source, 1) for source, _ in cases))
    for (_, words), message in zip(cases, messages(failed), strict=True):
        assert words in message
    assert {(each.actual, *each.ranks) for each in failed.result.findings} == {(None, 0)}


def test_nan_is_a_mismatch_that_result_json_holds_as_null(project):
    body = """
        loss = float("nan") if RANK == 2 else 1.0
        distlab.record("loss", loss)
        losses = gather("loss", loss)
        if RANK == 0:
            write("out/metrics.json", json.dumps({"loss": mean(losses)}))
    """
    failed = run(project, body, (IN_JSON, {"mean": LOSS}))
    assert "rank 2 had NaN" in failed.only("metric-mismatch", [0]).message
    stored = json.loads((failed.folder.path / "result.json").read_text(), parse_constant=pytest.fail)
    assert [each["actual"] for check in stored["checks"] for each in check["findings"]] == [None]


@pytest.mark.parametrize("shared", [[], ["out"]])
def test_an_earlier_runs_file_is_not_read_as_published(project_on_each_runtime, shared):
    project = project_on_each_runtime
    project.write("out/metrics.json", '{"loss": 1}')
    project.write("out/log.csv", "step,loss\n0,99\n")
    body = """
        barrier()
        if RANK == 0:
            print(open("out/metrics.json").read())
            write("out/log.csv", "1,1\\n", "a")
    """
    failed = run(project, body, (IN_JSON, 1), ({"csv": "out/log.csv", "key": "loss"}, 1), shared=shared)
    (message,) = messages(failed)
    assert "out/metrics.json" in message and "old copy" in message


def test_a_failed_jobs_missing_metric_is_only_a_consequence(project):
    failed = run(project, "barrier(); assert RANK != 1", (IN_JSON, 1))
    assert any("out/metrics.json is missing" in each for each in failed.only("rank-failed", [1]).consequences)


def test_a_reader_that_is_not_installed_is_unknown_and_names_its_extra(project, tmp_path, monkeypatch):
    venv.create(tmp_path / "bare", symlinks=True)
    monkeypatch.setenv("DISTLAB_PYTHON", str(tmp_path / "bare/bin/python"))
    body = """
        barrier()
        if RANK == 0:
            write("board/events.out.tfevents.1"), write("aim/.aim/seqs/chunks/1f/CURRENT")
            write("out/metrics.json", '{"loss": 1}')
    """
    sources = [{"tensorboard": "board", "key": "loss"}, {"aim": "aim", "key": "loss"}, IN_JSON]
    reason = run(project, body, *((source, 1) for source in sources)).unknown()
    assert "distlab[tensorboard]" in reason and "distlab[aim]" in reason and "metrics.json" not in reason
