"""Any history reads back from its run folder as it was written."""

import json
import typing

from distlab.history.folder import RunFolder
from distlab.history.records import to_record
from distlab.protocol import codes, events
from distlab.scenario.model.registry import installed_checks
from hypothesis import given
from hypothesis import strategies as st

# File names need not be valid Unicode, and Python then holds them with surrogates.
TEXT = st.text(st.characters(exclude_categories=["Cs"]) | st.just("\udcff"), max_size=8)
PLAIN = {str: TEXT, int: st.integers(), bool: st.booleans(), float: st.floats(), type(None): st.none()}
KINDS = list(installed_checks().events.values())


def values_of(annotation):
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return st.sampled_from(arguments)
    if origin is list:
        return st.lists(values_of(arguments[0]), max_size=2)
    if origin is dict:
        return st.dictionaries(TEXT, values_of(arguments[1]), max_size=2)
    return st.one_of(map(values_of, arguments)) if arguments else PLAIN.get(annotation, TEXT | st.integers())


def events_of(kind):
    hints = typing.get_type_hints(kind, localns=vars(typing) | vars(codes))
    return st.builds(kind, **{name: values_of(hints[name]) for name in kind.FIELDS})


@given(written=st.lists(st.one_of(map(events_of, KINDS)), max_size=6))
def test_events_survive_the_run_folder(tmp_path_factory, written):
    written = [*written, events.RunEnded()]
    folder = RunFolder(tmp_path_factory.mktemp("run"))
    folder.history_file.write_text("".join(json.dumps(to_record(each)) + "\n" for each in written), "ascii")
    # NaN equals nothing, and its text does.
    assert repr(folder.read_history().events) == repr(written)


def test_what_a_later_release_adds_is_passed_over(tmp_path):
    lines = [{"event": "something-new", "time": 1}, {"event": "run-ended", "time": 2, "more": True}]
    (tmp_path / "history.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, lines)), "utf-8")
    assert RunFolder(tmp_path).read_history().events == [events.RunEnded(time=2)]
