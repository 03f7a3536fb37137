import textwrap

import pytest
from distlab.probe import statements


def place(tmp_path, source):
    """The file, and the line that is marked `here`."""
    lines = textwrap.dedent(source).strip().splitlines()
    (file := tmp_path / "job.py").write_text("\n".join(lines))
    return str(file), next(number for number, line in enumerate(lines, 1) if "here" in line), lines


@pytest.mark.parametrize(
    ("source", "decides"),
    [
        ("if not fetch(): raise here", True),
        ("assert fetch(), here", True),
        ("data = fetch()\nif data is None:\n  raise here", True),
        ("try:\n  fetch()\nexcept OSError:\n  ok = False\nif not ok:\n  raise here", True),
        ("try:\n  fetch()\nexcept OSError:\n  raise here", True),
        ("def f():\n  for _ in tries:\n    try: return fetch()\n    except OSError: pass\n  raise here", True),
        ("for _ in tries:\n  if fetch(): break\nelse:\n  raise here", True),
        ("while not fetch():\n  if is_late:\n    raise here", True),
        ("try:\n  fetch()\nexcept OSError:\n  pass\nif loss > 9:\n  raise here", False),
        ("model = fetch()\nassert model.size == 9, here", False),
        ("model = fetch()\nloss = model(batch)\nif loss > 9:\n  raise here", False),
        ("try:\n  fetch()\n  loss = step()\n  if loss > 9:\n    raise here\nfinally:\n  pass", False),
    ],
)
def test_what_decides_that_a_raise_is_reached(tmp_path, source, decides):
    file, line, lines = place(tmp_path, source)
    fetch = next(number for number, text in enumerate(lines, 1) if "fetch" in text)
    spans = statements.deciding_lines([[file, line, "f"]])
    assert any(first <= fetch <= last for _, first, last in spans) == decides


def test_a_helper_that_always_stops_is_decided_by_its_caller(tmp_path):
    file, line, _ = place(tmp_path, "def die():\n  raise here\nif not fetch():\n  die()")
    assert statements.deciding_lines([[file, 4, "<module>"], [file, line, "die"]]) == [[file, 3, 3]]


def test_so_is_one_that_tests_what_it_was_passed(tmp_path):
    source = "def need(data, log):\n  assert data, here\nrows = fetch()\nlog = connect()\nneed(rows, log)"
    file, line, _ = place(tmp_path, source)
    assert [first for _, first, _ in statements.deciding_lines([[file, 5, ""], [file, line, "need"]])] == [2, 3, 5]


def test_nothing_is_known_of_code_without_a_file():
    assert statements.deciding_lines([["<string>", 1, "<module>"]]) is None


@pytest.mark.parametrize(
    ("head", "is_open"),
    [
        ("while True", True),
        ("while not stop.is_set()", True),
        ("for _ in itertools.count()", True),
        ("while time.time() < deadline", False),
        ("while self.is_running", True),
        ("while child.poll() is None", False),
        ("while not done:\n  done = download()\n  if True", False),
        ("while True:\n  item = tasks.get()\n  if item", False),
        ("while True:\n  if stop.is_set(): break\n  if True", True),
        ("while True:\n  if not read(): break\n  if True", False),
        ("for chunk in response", False),
    ],
)
def test_a_heartbeats_loop_is_open_and_a_downloads_is_not(tmp_path, head, is_open):
    assert statements.is_in_open_loop(*place(tmp_path, f"{head}:\n    sleep(here)")[:2]) == is_open


@pytest.mark.parametrize(("statement", "seconds"), [("time.sleep(3600)", 3600), ("sleep(pause)", 0), ("fetch(900)", 0)])
def test_a_pause_is_known_only_if_it_is_written_out(tmp_path, statement, seconds):
    assert statements.written_pause_s(*place(tmp_path, f"{statement}  # here")[:2]) == seconds
