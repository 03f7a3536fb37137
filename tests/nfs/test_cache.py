"""Two nodes' views, asked directly. Each test takes far less than a tick of the clock."""

import os

import pytest
from distlab.agent.nfs import cache as caching
from distlab.agent.nfs.cache import Cache
from distlab.agent.nfs.names import Names


class Node:
    def __init__(self, folder):
        self.cache = Cache(os.open(folder, os.O_PATH), attribute_s=60, missing_s=60)
        self.names = Names(self.cache, None, None, [])

    def misses(self, name):
        with pytest.raises(FileNotFoundError):
            self.cache.look_up(self.cache.root, name)

    def makes(self, name):
        with self.names.changing(self.cache.root) as folder:
            os.mkdir(name, dir_fd=folder)
        self.cache.look_up(self.cache.root, name)

    def is_lucky_with(self, name):
        return self.cache.outlasted_a_race(self.cache.root, name, self.cache.root.names[name])


@pytest.fixture
def nodes(tmp_path):
    return Node(tmp_path), Node(tmp_path)


@pytest.mark.parametrize("when", ["before", "after"])
def test_only_a_file_made_after_the_miss_makes_a_race(nodes, when):
    one, other = nodes
    if when == "before":
        other.makes(b"part0")
    one.misses(b"new"), one.makes(b"part1")
    if when == "after":
        other.makes(b"part0")
    other.makes(b"new")
    assert one.is_lucky_with(b"new") == (when == "after")


def test_a_later_miss_is_not_excused_by_an_earlier_race(nodes):
    one, other = nodes
    one.misses(b"first"), one.makes(b"part1"), other.makes(b"part0")
    one.misses(b"second"), one.makes(b"part3"), other.makes(b"second")
    assert not one.is_lucky_with(b"second")


def test_in_a_folder_too_large_to_list_a_miss_is_excused(nodes, monkeypatch):
    monkeypatch.setattr(caching, "_MOST_LISTED", 2)
    one, other = nodes
    other.makes(b"a"), other.makes(b"b"), other.makes(b"c")
    one.misses(b"new"), one.makes(b"part1"), other.makes(b"new")
    assert one.is_lucky_with(b"new")


def test_two_changes_within_one_tick_give_a_folder_two_times(nodes, tmp_path):
    one, _ = nodes
    before = tmp_path.stat()
    with one.names.changing(one.cache.root) as folder:
        os.mkdir("part", dir_fd=folder)
        os.utime(tmp_path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert tmp_path.stat().st_mtime_ns > before.st_mtime_ns
