"""A user's test file. torch is imported inside the tests, which spares pytest's own process that."""

import json
import os
import socket
import sys
import threading
import unittest
import warnings
from pathlib import Path

import pytest

RANK = int(os.environ.get("RANK", -1))
LITTER = ("litter", "/tmp/litter", "/dev/shm/litter", "~/litter")
calls = []


def dist():
    return sys.modules["torch.distributed"]


@pytest.mark.distlab(nodes=2, ranks_per_node=2)
@pytest.mark.parametrize("scale", [1, pytest.param(lambda: 3, id="lambda")])
def test_sum(scale):
    import torch

    scale = scale() if callable(scale) else scale
    total = torch.tensor([scale * (RANK + 1)])
    dist().all_reduce(total)
    assert total.item() == 10 * scale
    assert socket.gethostname() == f"node{RANK // 2}"


@pytest.mark.distlab
@pytest.mark.parametrize("turn", range(2))
def test_fresh(turn):
    import torch

    assert not calls and not hasattr(torch, "tainted")
    assert not [path for path in LITTER if Path(path).expanduser().exists()]
    calls.append(turn)
    torch.tainted = True
    for path in LITTER:
        Path(path).expanduser().write_text("left behind")
    # Forks of one interpreter hash alike, and separate interpreters do not.
    print("FACTS", json.dumps({"rank": RANK, "hash": hash("text"), "random": torch.rand(1).item()}))


@pytest.mark.distlab(nodes=2, ranks_per_node=2)
def test_assertion():
    print(f"greetings from {RANK}")
    assert [1, 2, RANK % 2] == [1, 2, 0]
    dist().barrier()


@pytest.mark.distlab
def test_crash():
    if RANK == 1:
        os.abort()
    dist().barrier()


@pytest.mark.distlab(hang_after=1)
def test_deadlock():
    import torch

    dist().recv(torch.zeros(1), 1 - RANK)


@pytest.mark.distlab
def test_fixtures(corpus, tmp_path):
    assert corpus == {"size": 5}
    assert Path(os.environ["CORPUS"]).read_text() == "words"
    assert (os.environ["FROM_CONFTEST"], os.environ["MASTER_ADDR"]) == ("yes", "node0")
    assert os.environ["WANDB_MODE"] == "disabled"
    (tmp_path / f"rank{RANK}").write_text("shared")
    dist().barrier()
    assert sorted(os.listdir(tmp_path)) == ["corpus.txt", "rank0", "rank1"]


@pytest.mark.distlab
def test_after_all_that(tmp_path):
    assert os.listdir(tmp_path.parent) == [tmp_path.name]
    assert Path("data.txt").read_text() == "the caller's"
    Path("data.txt").write_text("changed")
    print("FACTS", json.dumps({"rank": RANK, "hash": hash("text"), "random": sys.modules["torch"].rand(1).item()}))


@pytest.mark.distlab
def test_skip_on_one_rank():
    if RANK == 1:
        pytest.skip("not on the second node")
    dist().barrier()


@pytest.mark.distlab(hang_after=1)
def test_early_return():
    if RANK == 0:
        dist().barrier()


@pytest.mark.distlab(launcher="torchrun", gpus="simulated")
def test_torchrun_with_simulated_gpus():
    import torch

    total = torch.ones(1, device="cuda")
    dist().all_reduce(total)
    assert (total.item(), torch.cuda.device_count()) == (2, 1)


@pytest.mark.distlab(process_group=False)
class TestWithoutGroup:
    def setup_method(self):
        self.limit = 7

    @pytest.mark.parametrize("world", [pytest.param(3, marks=pytest.mark.distlab(nodes=3))])
    async def test_method(self, world):
        assert (self.limit, int(os.environ["WORLD_SIZE"])) == (7, world)
        assert not dist().is_initialized()

    def test_different_failures(self, price):
        assert {"known": price}["known" if RANK == 0 else "unknown"] == type(price)(6)

    def test_skip_hides_no_failure(self):
        if RANK == 0:
            pytest.skip("not here")
        raise ValueError("a real failure")

    @pytest.mark.xfail(raises=ZeroDivisionError, strict=True)
    def test_xfail(self):
        return 1 / RANK

    def test_silent_exit(self):
        os._exit(0)

    @pytest.mark.filterwarnings("error:too old")
    def test_warning(self):
        warnings.warn("harmless", stacklevel=1)
        warnings.warn("too old", stacklevel=1)

    @pytest.mark.filterwarnings("error", "ignore::noisy.Noise")
    def test_ignored_warning(self):
        import noisy

        warnings.warn("of a library that is imported late", noisy.Noise, stacklevel=1)

    @pytest.mark.distlab(rank_zero_only="model.pt")
    def test_finding(self):
        Path("model.pt").write_text("weights")

    @pytest.mark.distlab(nodes=1, env={"PYTHONHASHSEED": "1"})
    def test_cold(self):
        assert "torch" not in sys.modules


@pytest.fixture
def lock():
    return threading.Lock()


@pytest.mark.distlab
class TestMistakes:
    def test_lock(self, lock): ...

    def test_capsys(self, capsys): ...

    @pytest.mark.distlab(node=2)
    def test_misspelt(self): ...

    @pytest.mark.distlab(2)
    def test_positional(self): ...

    @pytest.mark.distlab(nodes=0)
    def test_no_nodes(self): ...

    @pytest.mark.distlab(nodes=1000, ranks_per_node=16, launcher="torchrun", warm=False)
    def test_too_large(self): ...

    def test_subtests(self, subtests): ...

    @pytest.mark.skip(reason="before any cluster")
    def test_skip_mark(self): ...


@pytest.mark.distlab
class TestOldStyle(unittest.TestCase):
    def test_unittest(self): ...


def test_unmarked():
    assert RANK == -1 and not calls and "torch" not in sys.modules
