import json
import math

import pytest
from support.metrics import MetricRun, points

SERIES = [(1, 0.5), (2, 1234.25)]
CLEAN = "step,loss,acc\n1,0.5,1\n2,1234.25,2\n"


@pytest.fixture
def read(tmp_path):
    def read(kind, content, **source):
        run = MetricRun(tmp_path)
        run.save(f"m.{kind}", content)
        return run.read({kind: f"m.{kind}", **source})[0]

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", "\n\n,,\n"),
        "Caf\xe9: loss, by step\nloss\n\n".encode("cp1252") + CLEAN.encode(),
        "sep=;\nStep;Loss\n1;0,5\n2;1.234,25\n",
        'step,loss\n1,0.5\n2,"1,234.25"\n',
        "# step,loss\n1,5e-1\n# resumed\n2,tensor(1234.25)\n",
        "step,loss\n1,0.5\nstep,loss\n2,1234.25\n",
        "acc,epoch,loss,step\n,0,0.5,1\n0.9,0,,1\n,0,1234.25,2\n0.8,0,,2\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, content):
    assert points(read("csv", content, key="loss")) == SERIES


def test_a_table_is_narrowed_by_where_and_stepped_by_any_column(read):
    table = "epoch,split,rank,loss\n1,val,0,0.5\n1,val,1,7\n1,train,0,9\n"
    assert points(read("csv", table, key="loss", step="epoch", where={"split": "val", "rank": 0})) == [(1, 0.5)]


ROWS = [{"step": step, "val": {"loss": value}} for step, value in SERIES]


@pytest.mark.parametrize(
    ("content", "source"),
    [
        (json.dumps(ROWS), {"key": "val.loss"}),
        (json.dumps(ROWS, indent="\t").replace("\n", "\r\n").encode("utf-8-sig"), {"key": "val/loss"}),
        ("\n\n".join(map(json.dumps, [ROWS[0], {"step": 1, "lr": 3}, ROWS[1]])), {"key": "val.loss"}),
        (json.dumps({"log": ROWS}), {"key": "log.val.loss"}),
        ('{"epoch": [1, 2], "val.loss": [0.5, "1234.25"]}', {"key": "val.loss", "step": "epoch"}),
        (json.dumps([*ROWS, {"step": 3, "val": {"loss": None}}]), {"key": "val.loss"}),
        (
            json.dumps([*ROWS, {"step": 3, "val": {"loss": 9}}]),
            {"key": "val.loss", "where": {"step": [1, 2]}},
        ),
    ],
)
def test_a_json_series_reads_the_same_in_every_layout(read, content, source):
    assert points(read("json", content, **source)) == SERIES


@pytest.mark.parametrize(
    ("content", "key", "values"),
    [
        ('{"a": {"b": 2}, "step": 9}', "a.b", [2]),
        ('{"a": [1, 2]}', "a", [1, 2]),
        ('{"a": [1, 2]}', "a[-1]", [2]),
        ('{"a": [{"b": 1}, {"b": 2}]}', "a.0.b", [1]),
        ('{"a": Infinity}', "a", [math.inf]),
        ("0.5", None, [0.5]),
        ("1\n2\n", None, [1, 2]),
    ],
)
def test_json_values_without_steps(read, content, key, values):
    assert points(read("json", content, key=key)) == [(None, value) for value in values]


@pytest.mark.parametrize("spelling", ["NaN", "null", '"nan"'])
def test_json_nan(read, spelling):
    assert math.isnan(points(read("json", f'{{"a": {spelling}}}', key="a"))[0][1])


def test_one_row_of_a_summary_is_chosen_by_its_context(read):
    rows = [{"name": "loss", "context": {"subset": subset}, "avg": n} for n, subset in enumerate(["train", "val"])]
    where = {"name": "loss", "context.subset": "val"}
    assert points(read("json", json.dumps({"metrics": rows}), key="metrics.avg", where=where)) == [(None, 1)]


@pytest.mark.parametrize(
    ("kind", "content", "status", "words"),
    [
        ("json", " \n", "empty", "m.json is empty"),
        ("json", "{}", "empty", "no metrics"),
        ("json", '{"loss": 0.', "cut-short", "line 1"),
        ("json", '{"loss": 1}\n{"lo', "cut-short", "line 2"),
        ("json", "{'loss': 1}", "unreadable", "not valid JSON"),
        ("json", '{"loss": 1}}', "unreadable", "not valid JSON"),
        ("json", '{"val_loss": 1, "lr": 2}', "missing", "the nearest: val_loss"),
        ("json", '{"loss": "high"}', "unreadable", "'high'"),
        ("json", '{"loss": {"a": 1}}', "unreadable", "has the keys a"),
        ("csv", "", "empty", "m.csv is empty"),
        ("csv", "step,loss\n", "empty", "below its header"),
        ("csv", CLEAN + "3,0.", "cut-short", "line 4"),
        ("csv", "step,val_loss\n1,2\n", "missing", "the nearest: val_loss"),
        ("csv", "step,loss\n1,0,5\n", "unreadable", "line 2 of m.csv has 3 cells"),
        ("csv", 'step,loss\n1,"1,234"\n', "unreadable", "decimal mark"),
        ("csv", "step,loss\n1,n/a\n", "unreadable", "line 2"),
        ("csv", "loss,loss\n1,2\n", "unreadable", "more than one column"),
    ],
)
def test_a_bad_file_names_its_fault(read, kind, content, status, words):
    reading = read(kind, content, key="loss")
    assert reading.status == status
    assert words in reading.detail


def test_every_truncation_of_a_json_file_is_called_cut_short(read):
    whole = '{"a": [true, null, -1.5e-3, NaN], "b": "\\u00e9x", "loss": 1}'
    assert {read("json", whole[:end], key="loss").status for end in range(1, len(whole))} == {"cut-short"}
