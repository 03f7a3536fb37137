"""Numbers are found, named and keyed in any text."""

import math

import pytest
from distlab.checks.evaluation.settings import EvaluationSettings
from distlab.checks.evaluation.values import Files, in_line
from distlab.protocol.evaluation import Wrote


def named(values):
    return {each.key.name: each.number for each in values if not each.is_count}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("epoch 3 | val loss 0.5312 | top-1: 45%", {"val loss": 0.5312, "top-1": 45}),
        (" * Acc@1 71.200 Acc@5 90.100", {"Acc@1": 71.2, "Acc@5": 90.1}),
        ("{'eval_loss': '4.017', 'eval_f1': 1e-05}", {"eval_loss": 4.017, "eval_f1": 1e-5}),
        ("Test set: Accuracy: 45/60", {"Test set Accuracy": 0.75}),
        ("loss tensor(0.6931, device='cuda:0') r=np.float64(-0.25)", {"loss": 0.6931, "r": -0.25}),
        ("took 1.5s accuracy 0.25.", {"took": 1.5, "accuracy": 0.25}),
        ("took 1.5s | accuracy 0.25", {"took": 1.5, "accuracy": 0.25}),
        ("\x1b[32mINFO\x1b[0m mAP@0.5 0.125", {"mAP@0.5": 0.125}),
        ("predictions [0.1, 0.2, 0.3]", {}),
        ("│  test_acc  │  0.75  │", {"test_acc": 0.75}),
        ("62.5% correct", {"correct": 62.5}),
    ],
)
def test_a_printed_number_gets_the_words_before_it(line, expected):
    assert named(in_line(line)) == expected


def test_a_key_is_the_same_at_another_time_and_on_another_rank():
    one, other = (
        [each.key for each in in_line(line)][-1]
        for line in (
            "2026-01-02 10:00:01,5 [rank0] node0 run a1b2 epoch 1/3   acc 0.5",
            "2026-01-02 10:00:12,77 [rank3] node1 run 9f0c epoch 10/30 acc nan",
        )
    )
    assert one == other


def test_precision_is_that_of_the_last_digit():
    (value,) = in_line("loss 0.500")
    assert math.isclose(value.precision, 0.0005)


def read(*openings, path="/p/out"):
    files = Files()
    return [
        (value.key.context, value.key.name, value.number)
        for number, texts in enumerate(openings)
        for _, value in files.read([Wrote(site=0, path=path, opening=number, text=text) for text in texts])
        if not value.is_count
    ]


def test_a_table_keeps_its_header_between_openings():
    rows = read(["epoch,split,loss\r\n"], ["1,train,0.5\r\n", "1,val,0.25\r\n", "2,val,\r\n"])
    assert rows == [("train", "loss", 0.5), ("val", "loss", 0.25)]


def test_json_is_read_whole_or_by_lines():
    assert read(['{"val": {\n', '"acc": [0.5]}, "host": "a"}']) == [("", "val.acc", 0.5)]
    assert read(['{"split": "val", "acc": 0.5}\n'] * 2) == [("val", "acc", 0.5)] * 2


@pytest.mark.parametrize("text", ["{" * 100_000, "[" * 100_000, '"' + "x" * 200_000, "\0,\0\n1,2\n", "9" * 5000, ""])
def test_no_text_is_too_odd(text):
    read([text], [f'{{"n": {"9" * 400}}}'])


def test_names_match_by_their_last_parts():
    settings = EvaluationSettings(results=["loss", "val/*"], ignore=["contrastive*"])
    names = ["Val Loss", "val.loss", "val/acc", "val_loss", "contrastive loss"]
    assert [each for each in names if settings.wants(each)] == names[:3]
