"""How long each further marked test takes on two nodes of two ranks, once the first has warmed the interpreters."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

TESTS = """
import pytest


@pytest.mark.distlab(nodes=2, ranks_per_node=2)
@pytest.mark.parametrize("seed", range({count}))
def test_replicas_learn_alike(seed):
    import torch
    import torch.distributed as dist

    torch.manual_seed(4 * seed + dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn(16, 8)).square().mean().backward()
        optimizer.step()
    weights = model.module.weight.detach().clone()
    dist.broadcast(weights, 0)
    assert torch.equal(weights, model.module.weight)
"""


def measure(runtime: str, tests: int) -> list[float]:
    """The seconds of each of `tests` further tests, as pytest counts them: set-up, call and teardown."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_ddp.py").write_text(TESTS.format(count=tests + 1))
        command = [sys.executable, "-m", "pytest", f"--distlab-runtime={runtime}", "--junitxml=junit.xml"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"the marked tests failed on {runtime}:\n{done.stdout}{done.stderr}")
        cases = ElementTree.parse(Path(folder, "junit.xml")).iter("testcase")
        return [float(case.attrib["time"]) for case in cases][1:]


if __name__ == "__main__":
    for name in sys.argv[1:] or ["namespaces", "docker"]:
        seconds = measure(name, 15)
        print(f"{name}: median {statistics.median(seconds):.3f} s, from {min(seconds):.3f} to {max(seconds):.3f}")
