import os

import pytest

os.environ["FROM_CONFTEST"] = "yes"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"


class Money:
    def __init__(self, cents):
        self.cents = cents

    def __eq__(self, other):
        return self.cents == other.cents


def pytest_assertrepr_compare(left, right):
    if type(left).__name__ == "Money":
        return [f"{left.cents} cents are not {right.cents}"]


@pytest.fixture
def price():
    return Money(5)


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    (tmp_path / "corpus.txt").write_text("words")
    monkeypatch.setenv("CORPUS", str(tmp_path / "corpus.txt"))
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("MASTER_ADDR", "localhost")
    return {"size": 5}
