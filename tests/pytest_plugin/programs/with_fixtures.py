"""A user's tests whose fixtures and threads do more than give a value."""

import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

# Cold ranks that import no torch start sooner than one warm interpreter.
pytestmark = pytest.mark.distlab(process_group=False, warm=False)
RANK = int(os.environ.get("RANK", -1))
SETTINGS = {"size": 1}


def seed_everything(seed):
    random.seed(seed)


@pytest.fixture
def seeded(request):
    seed_everything(request.param)
    return request.param


@pytest.fixture
def calls(monkeypatch):
    made = []
    monkeypatch.setattr(os, "getlogin", lambda: made.append("login"))
    yield made
    assert made == ["login"]


@pytest.fixture
def sleep():
    with mock.patch("time.sleep") as patched:
        yield patched


@pytest.fixture
def token():
    yield {"id": os.urandom(8).hex()}


@pytest.fixture
def store():
    return []


@pytest.fixture
def filled(store, token):
    store.append(token["id"])


@pytest.fixture
def leftover(tmp_path):
    yield tmp_path / "result"
    assert (tmp_path / "result").read_text() == "done"
    (tmp_path / "result").unlink()


@pytest.mark.parametrize("seeded", [7], indirect=True)
def test_effects(seeded, calls, sleep, store, filled, token, leftover):
    assert random.random() == random.Random(seeded).random()
    assert (os.environ["FROM_THE_TOP"], os.top_level) == ("yes", 1)
    os.getlogin()
    time.sleep(999)
    assert (calls, sleep.call_count, store) == (["login"], 1, [token["id"]])
    print("TOKEN", token["id"], RANK)
    if RANK == 1:
        leftover.write_text("done")
    ThreadPoolExecutor().submit(int).result()


@pytest.fixture
def errors():
    return []


@pytest.fixture
def no_errors(errors):
    yield
    assert not errors


def test_teardown(errors, no_errors):
    errors += ["lost a batch"] * RANK


class TestOldStyle:
    @classmethod
    def setup_class(cls):
        cls.limit = 1

    def setup_method(self):
        self.opened = 0

    def teardown_method(self):
        assert self.opened <= self.limit

    def test_teardown_method(self):
        self.opened += 1 + RANK


@pytest.fixture
def data(tmp_path):
    SETTINGS["size"] = 2
    (tmp_path / "data").mkdir()


@pytest.fixture
def verbose(request):
    SETTINGS["verbose"] = request.config.getoption("verbose")


def test_named(data, verbose):
    assert SETTINGS == {"size": 1}


def fail_on_rank_one():
    assert RANK != 1, "in a thread"


def test_thread():
    (thread := threading.Thread(target=fail_on_rank_one)).start()
    thread.join()


def test_late_thread():
    threading.Thread(target=lambda: (threading.main_thread().join(), fail_on_rank_one())).start()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_thread_that_may_fail():
    test_thread()
