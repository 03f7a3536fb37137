"""How long the report of 64 ranks and 100,000 events takes to open in headless Chromium."""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from distlab.protocol.events import Dialled
from support.histories import HistoryBuilder
from support.reports import evaluate, failed, write_run, writer_finding

RANKS = 64
EVENTS = 100_000


def write_large_report(path: Path) -> Path:
    run = HistoryBuilder(nodes=8, ranks_per_node=RANKS // 8)
    for rank in range(RANKS):
        for peer in range(rank):
            address = run.addresses[f"node{peer // 8}"]
            run.by(rank, Dialled, address=address, port=40000 + peer, outcome="connected")
    run.join()
    step = 0
    while len(run.history.events) < EVENTS:
        run.collective(step)
        if step % 20 == 0:
            for rank in range(RANKS):
                run.write(rank, f"out/step{step}/shard{rank}.pt")
        step += 1
    run.finish()
    log = b"".join(b"step %d loss 0.123456 rate 0.001\n" % n for n in range(10_000))
    return write_run(path, run, failed(writer_finding()), dict.fromkeys(range(RANKS), log))


def measure() -> float:
    """Seconds from the start of navigation until the page is laid out and the timeline is drawn."""
    with tempfile.TemporaryDirectory() as folder:
        script = """
            document.body.getBoundingClientRect();
            document.querySelector("canvas").getContext("2d").getImageData(0, 0, 1, 1);
            return performance.now();
        """
        return evaluate(write_large_report(Path(folder)), script) / 1000


if __name__ == "__main__":
    print(f"report of {RANKS} ranks and {EVENTS:,} events opens in {measure():.2f} s")
