"""Each group yields one round of its measures, every one taken right beside its baseline."""

import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import empty_nodes, empty_pods, marked_tests, report_open, simulated_gpus
from benchmarks.commands import distlab, measure, torchrun
from benchmarks.sample import Sample
from benchmarks.staying_warm import audit, kept
from benchmarks.tracing import batches, small_files

LOOP_SECONDS = 30
# For each of 8 samples: 8 bytes for itself, 4 for its label, 8 for its row of the input and 8 for its index, if it has
# one. For each of 4 tensors, 4. For the step's collective, 20.
DIGEST_BYTES_A_STEP = {"epochs": 8 * 28 + 36, "stream": 8 * 20 + 36}
_UNCHECKED = ("--skip=data", "--skip=replicas", "--skip=collectives")


def start():
    plain = torchrun(4).seconds
    for runtime, cold, warm, marked in (("namespaces", 1.10, 0.5, 1 / 25), ("docker", 1.10, 0.7, 1 / 10)):
        yield Sample(f"2x2, {runtime} / torchrun 4", measure(distlab(runtime, 2, 2)).seconds, "s", plain, cold)
        seconds = measure(distlab(runtime, 2, 2, "--warm")).seconds
        yield Sample(f"2x2 warm, {runtime} / torchrun 4", seconds, "s", plain, warm)
        seconds = statistics.median(marked_tests.measure(runtime, 7))
        yield Sample(f"each further marked test, {runtime} / torchrun 4", seconds, "s", plain, marked)
    seconds = measure(distlab("namespaces", 64, 1, "--warm")).seconds
    yield Sample("64 nodes warm / torchrun 4", seconds, "s", plain, 1.5)


def sixteen():
    plain, warm = torchrun(16).seconds, measure(distlab("namespaces", 16, 1, "--warm")).seconds
    yield Sample("16 nodes warm / torchrun 16", warm, "s", plain, 0.2)


def memory():
    plain, warm = torchrun(16, memory=True), measure(distlab("namespaces", 16, 1, "--warm"), memory=True)
    yield Sample("PSS of 16 nodes warm / torchrun 16", warm.total_mb, "MB", plain.total_mb, 0.35)


def footprint():
    for runtime in ("namespaces", "docker"):
        usage = measure(distlab(runtime, 2, 2), memory=True)
        assert usage.own_mb and usage.agent_mb, "the lab's processes were not recognised"
        yield Sample(f"the lab's process, 2x2, {runtime}", usage.own_mb, "MB", None, 150)
        yield Sample(f"an agent, 2x2, {runtime}", usage.agent_mb, "MB", None, 25)


def nodes():
    compose = empty_nodes.measure_compose(16)
    yield Sample("16 empty nodes, docker / Compose", empty_nodes.measure_lab("docker", 16), "s", compose, 0.8)
    few, many = (empty_nodes.measure_lab("namespaces", count) for count in (16, 256))
    yield Sample("16 empty nodes, namespaces / Compose", few, "s", compose, 0.2)
    yield Sample("an empty node of 256 / of 16", many / 256 * 1000, "ms", few / 16 * 1000, 2)


def pods():
    # This surveys the image if no round has yet.
    empty_pods.measure_lab(1, is_first=False)
    job = empty_pods.measure_job(16)
    yield Sample("16 empty nodes, kubernetes / an Indexed Job", empty_pods.measure_lab(16, False), "s", job, 1.5)
    yield Sample("the same with an image that is new to the lab", empty_pods.measure_lab(16, True), "s", job, 1.5)


def watching():
    def loop_seconds(steps, *options):
        command = distlab("namespaces", 2, 1, "--launcher=env", *options, job=("long_loop.py", str(steps)))
        return float(measure(command).logs["main.rank0.log"])

    steps = int(100 * LOOP_SECONDS / loop_seconds(100))
    unwatched = loop_seconds(steps, "--no-watch")
    yield Sample("a 30 s loop, watched / unwatched", loop_seconds(steps), "s", unwatched, 1.03)


def training():
    """A virtual machine's speed drifts by more than the checks cost, so the two jobs take turns of about a second."""

    def seconds(arguments, *options):
        job = ("large_model.py", *map(str, arguments))
        return float(
            measure(distlab("namespaces", 2, 1, "--launcher=env", "--warm", *options, job=job)).logs["main.rank0.log"]
        )

    for model in ("transformer", "perceptron"):
        began = time.time()
        steps = max(1, round(10 / seconds((model, 1, 10, 0, 0), *_UNCHECKED)))
        first, turn_s = time.time() + 1.5 * (time.time() - began), 1.4
        with ThreadPoolExecutor() as pool:
            unchecked = pool.submit(seconds, (model, LOOP_SECONDS, steps, first, 2 * turn_s), *_UNCHECKED)
            checked = pool.submit(seconds, (model, LOOP_SECONDS, steps, first + turn_s, 2 * turn_s))
        yield Sample(f"a 30 s loop on a {model}, checked / unchecked", checked.result(), "s", unchecked.result(), 1.05)


def long_run():
    def peaks_mb(steps, style):
        command = distlab("namespaces", 2, 1, "--launcher=env", job=("many_steps.py", str(steps), style))
        usage = measure(command, memory=True)
        return float(usage.logs["main.rank0.log"]), usage.own_mb

    for style, digest_bytes in DIGEST_BYTES_A_STEP.items():
        (short_rank, short_lab), (long_rank, long_lab) = (peaks_mb(steps, style) for steps in (3_000, 30_000))
        yield Sample(f"{style}: a rank's memory after 30,000 steps / after 3,000", long_rank, "MB", short_rank, 1.02)
        growth = (long_lab - short_lab) * 2**20 / (2 * 27_000)
        yield Sample(f"{style}: the lab's memory for a further step / its digests", growth, "B", digest_bytes, 3)


def nfs():
    def save(*options, memory=False):
        shape = ("--launcher=env", "--independent", "--warm", "--shared=out")
        return measure(distlab("namespaces", 2, 1, *shape, *options, job=("large_checkpoint.py",)), memory=memory)

    plain, cached = (float(save(*options).logs["main.rank0.log"]) for options in ([], ["--condition=nfs"]))
    yield Sample("saving 1 GB under nfs / on a plain shared folder", cached, "s", plain, 5)
    yield Sample(
        "a node's view of the folder meanwhile", save("--condition=nfs", memory=True).agent_mb, "MB", None, 100
    )


def gpus():
    simulated, plain = (statistics.median(each) * 1000 for each in simulated_gpus.measure(20))
    yield Sample("a step, simulated GPUs / CPU", simulated, "ms", plain, 1.05)


def report():
    yield Sample("opening a report of 100,000 events", report_open.measure(), "s", None, 2)


_LOADS = {
    "1 GB of output": "for _ in range({} * 1000): print(('x' * 99 + '\\n') * 1000, end='')",
    "100,000 files": "for n in range({} * 10_000): open(f'file{{n}}', 'w').write('x')",
    "a 5 GB checkpoint": "out = open('model.pt', 'wb')\nfor _ in range({} * 500): out.write(bytes(10**6))",
}


def scale():
    for name, program in _LOADS.items():
        tenth, whole = (
            measure(distlab("namespaces", 1, 1, "--launcher=env", job=("-c", program.format(tenths))), memory=True)
            for tenths in (1, 10)
        )
        yield Sample(f"{name} / ten times a tenth of it", whole.seconds, "s", 10 * tenth.seconds, 1.5)
        yield Sample(f"the lab's process, {name}", whole.own_mb, "MB", None, 300)


def project():
    with tempfile.TemporaryDirectory() as large:
        for number in range(200_000):
            folder = Path(large, "data", str(number // 1000))
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / f"{number}.bin").open("wb") as file:
                file.truncate(100_000)
        for runtime in ("namespaces", "docker"):
            command = distlab(runtime, 2, 1, "--launcher=env", "--independent", job=("-c", "pass"))
            small, big = (min(measure(command, project=each).seconds for _ in range(3)) for each in (None, large))
            yield Sample(f"a project of 200,000 files, 20 GB / a small one, {runtime}", big, "s", small, 1.2)


_QUICK = (start, kept, audit, batches, small_files, nfs, pods)
_OTHERS = (sixteen, memory, footprint, nodes, watching, training, long_run, gpus, report, scale, project)
GROUPS = {each.__name__: each for each in (*_QUICK, *_OTHERS)}
ROUNDS = {name: 5 if each in _QUICK else 3 for name, each in GROUPS.items()}
