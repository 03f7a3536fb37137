from fnmatch import fnmatchcase

import pytest
from distlab.base.paths import absolute, matches, shorten
from hypothesis import given, settings
from hypothesis import strategies as st

PROJECT, HOME = "/work/p[1]*", "/home/me"
NAME = st.text("ab[]!^-+(\\é \n", min_size=1, max_size=5)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("out/*.pt", "out/a.pt", True),
        ("out/*.pt", "out/deep/a.pt", False),
        ("out/**/*.pt", "out/a.pt", True),
        ("**/*.pt", "out/deep/a.pt", True),
        ("out/", "out/deep/a.pt", True),
        ("out", "output", False),
        (".", "a", True),
        ("rank[!0]", "rank0", False),
        ("rank[0-3]", "rank2", True),
        ("~/a?", "/home/me/ab", True),
        ("/", "/mnt/a", True),
        ("a", "/work/p1x/a", False),
    ],
)
def test_patterns(pattern, path, expected):
    assert matches(pattern, absolute(path, PROJECT, HOME), PROJECT, HOME) is expected


@seeded
@given(st.lists(NAME, min_size=1, max_size=3).map("/".join), NAME)
def test_a_path_matches_itself_and_all_below_it(path, below):
    whole = absolute(path, PROJECT, HOME)
    assert shorten(whole, PROJECT) == path
    assert matches(path, whole, PROJECT, HOME)
    assert matches(path, f"{whole}/{below}", PROJECT, HOME)


@seeded
@given(st.text("ab*?", min_size=1, max_size=5), st.text("ab", min_size=1, max_size=5))
def test_within_one_folder_patterns_agree_with_the_shell(pattern, name):
    assert matches(pattern, f"{PROJECT}/{name}", PROJECT, HOME) == fnmatchcase(name, pattern)
