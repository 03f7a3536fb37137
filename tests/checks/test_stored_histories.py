"""Real runs of the gallery and of the planted bugs, judged again with no cluster. See `support/stored_histories.py`."""

import re

import distlab
import pytest
from distlab.report.verdict import verdict_text
from support.gallery import POINTS_AT, ROWS
from support.stored_histories import FOLDER, essence, read_archive, stored_verdicts, unpack

VERDICTS = stored_verdicts()
GALLERY = "gallery/test_rows.py::test_broken_form_is_caught_and_fixed_form_passes"


def judged(name, folder):
    return distlab.open_run(unpack(name, folder)).judge()


@pytest.mark.parametrize("name", VERDICTS)
def test_a_stored_run_gets_the_verdict_that_it_got_then(name, tmp_path):
    result = judged(name, tmp_path)
    assert essence(result.model_dump(mode="json")) == VERDICTS[name], verdict_text(result)


@pytest.mark.parametrize("row", ROWS)
def test_each_gallery_row_is_stored_and_its_finding_points_at_the_cause(row, tmp_path):
    assert f"{GALLERY}[{row}]#2" in VERDICTS, "run `make histories`"
    assert re.search(POINTS_AT[row], verdict_text(judged(f"{GALLERY}[{row}]#1", tmp_path)))


def test_the_histories_name_no_machines_folders():
    texts = [text for file in FOLDER.glob("*.xz") for run in read_archive(file).values() for text in run.values()]
    homes = {home for text in texts for home in re.findall(r"(?<![\w.])/(?:root|Users|home/[\w-]+|tmp/pytest)", text)}
    assert homes == {"/home/user"}
