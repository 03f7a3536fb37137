"""Which statements a job reaches only because it has no GPU. Each program marks them, and the line that asks."""

import textwrap

import pytest
from distlab.probe.torch.gpu_stops import find_stops

PROGRAMS = {
    "a raise in the branch": """
        if not torch.cuda.is_available():  # asks
            raise RuntimeError("whatever")  # stops
    """,
    "through a variable and a comparison": """
        count = torch.cuda.device_count()  # asks
        if count < args.world_size:
            print("too few")
            sys.exit(1)  # stops
    """,
    "through a device and an attribute": """
        def set_up(self):
            self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # asks
        def train(self):
            assert self.device.type == "cuda"  # stops
            assert self.steps > 0
    """,
    "through a function": """
        def has_gpus(wanted):
            return torch.cuda.device_count() >= wanted  # asks
        if not has_gpus(2):
            raise SystemExit("no")  # stops
    """,
    "the end of a chain": """
        if torch.cuda.is_available():  # asks
            device = "cuda"
        elif torch.backends.mps.is_available():
            device = "mps"
        else:
            raise ValueError  # stops
    """,
    "a test of something else, a line later": """
        device = "cuda" if torch.cuda.is_available() else "cpu"  # asks
        if len(data) < 2:
            raise ValueError("need at least 2 samples per GPU")
    """,
    "arithmetic on the count": """
        gpus = max(1, torch.cuda.device_count())  # asks, and is # lost
        if len(data) < 2 * gpus:
            raise ValueError("needs 2 GPUs")
    """,
    "what is computed on the device": """
        device = "cuda" if torch.cuda.is_available() else "cpu"  # asks
        loss = model(batch.to(device))
        if not loss:
            raise ValueError("CUDA is not available")
    """,
    "a bug in the work that is done without a GPU": """
        if torch.cuda.is_available():  # asks
            train_on_gpu()
        else:
            loss = train()
            if loss > 1:
                raise ValueError("no GPU")
            assert loss < 1
    """,
    "the same name in another function": """
        def one():
            count = torch.cuda.device_count()  # asks
        def other(count):
            assert count > 1
    """,
    "through a tuple and a list of devices": """
        ids, data = list(range(min(8, torch.cuda.device_count()))), []  # asks
        assert len(ids) > 1  # stops
        assert data
    """,
    "a test of something else in an elif": """
        args.device = "cuda" if torch.cuda.is_available() else "cpu"  # asks
        if args.device == "cuda":
            torch.cuda.synchronize()
        elif loss.isnan():
            raise RuntimeError("loss is NaN")
    """,
    "another object's attribute of that name": """
        args.device = "cuda" if torch.cuda.is_available() else "cpu"  # asks
        assert batch.device == weight.device
    """,
    "a helper that may exit": """
        if not torch.cuda.is_available():  # asks
            die("This script requires a GPU")  # lost
    """,
    "an argument": """
        require(torch.cuda.is_available(), "a GPU")  # asks, and is # lost
    """,
    "under another name": """
        from torch.cuda import is_available as has_cuda
        assert has_cuda()  # asks, and is # lost
    """,
    "a dict": """
        config["cuda"] = torch.cuda.is_available()  # asks, and is # lost
    """,
    "another library's question": """
        use_cuda = torch.cuda.is_available()  # asks
        assert torch.distributed.is_available()
    """,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_the_stops_are_those_that_the_answer_decides(tmp_path, program):
    lines = textwrap.dedent(program).splitlines()
    (file := tmp_path / "train.py").write_text("\n".join(lines))
    ((asks, text),) = [(number, line) for number, line in enumerate(lines, 1) if "# asks" in line]
    stops, may_be_more = find_stops(
        "device_count" if "device_count" in text else "is_available", [[str(file), asks, "f"]]
    )
    assert [first for _, first, *_ in stops] == [number for number, line in enumerate(lines, 1) if "# stops" in line]
    assert may_be_more == ("# lost" in program)


def test_code_with_no_source_has_no_known_stops():
    assert find_stops("is_available", [["<string>", 1, "<module>"]]) == ([], True)
