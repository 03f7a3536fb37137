import struct

import pytest
from pictures.__main__ import DOCS, LARGEST_BYTES, PICTURES
from pictures.screenshots import WIDTH, photograph
from support.reports import eventful_run, write_run


def size_of(picture):
    return struct.unpack(">II", picture.read_bytes()[16:24])


@pytest.mark.parametrize("name", PICTURES)
def test_the_manuals_pictures_are_there_and_small(name):
    picture = DOCS / "pictures" / name
    assert size_of(picture)[0] == WIDTH and picture.stat().st_size <= LARGEST_BYTES


@pytest.mark.needs("chromium")
def test_a_picture_is_cut_to_its_section(tmp_path):
    photograph(write_run(tmp_path, *eventful_run()), PICTURES["timeline.png"], tmp_path / "timeline.png")
    width, height = size_of(tmp_path / "timeline.png")
    assert width == WIDTH and 300 < height < 700
