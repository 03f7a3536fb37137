"""What watching costs the loops that make the most system calls, as the job itself times them."""

from benchmarks.commands import distlab, measure
from benchmarks.sample import Sample


def _watched_and_not(name, job, limit):
    unwatched, watched = (
        float(measure(distlab("namespaces", 2, 2, *options, job=job)).logs["main.rank0.log"])
        for options in (["--no-watch"], [])
    )
    return Sample(f"{name}, watched / unwatched", watched, "s", unwatched, limit)


def small_files():
    for way in ("open", "torch"):
        yield _watched_and_not(f"20,000 small files by {way}, four ranks", ("small_files.py", way), 2.5)
    yield _watched_and_not("20,000 small files by open, rank 0", ("small_files.py", "open", "--rank-zero"), 2.5)


def batches():
    yield _watched_and_not("small batches from four loader workers", ("draw_batches.py",), 1.10)
