"""Watching a job changes none of its numbers, and stores none of its data."""

import base64
import hashlib
import struct

import pytest
from support.training import passes, training_job

CHECKS = ["data", "replicas", "collectives"]


@pytest.mark.parametrize(
    "loader",
    [
        pytest.param("split_loader(Noisy(rows()))", id="in-the-rank"),
        pytest.param("DataLoader(Noisy(rows(32, seed=RANK)), 8, shuffle=True, num_workers=2)", id="in-workers"),
        pytest.param("DataLoader(Stream(), 8, num_workers=1, persistent_workers=True)", id="stream"),
    ],
)
def test_losses_and_random_streams_are_the_same_with_the_checks_off(project, loader):
    body = f"""
        class Noisy(Augmented):
            def __getitem__(self, index):
                x, y = super().__getitem__(index)
                return x * random.uniform(0.9, 1.1) + np.random.normal(0, 0.1), y

        class Stream(IterableDataset):
            def __iter__(self):
                data = Noisy(rows(32, seed=RANK))
                return (data[index] for index in torch.randperm(32))

        for seed in torch.manual_seed, np.random.seed, random.seed:
            seed(RANK)
        model = DDP(net(nn.BatchNorm1d(16), nn.Dropout(0.5)))
        losses = fit(model, batches({loader}, epochs=3), torch.optim.AdamW(model.parameters()))
        losses.append(evaluate(model, split_loader(Noisy(rows(16, seed=9)))).item())
        tell(
            losses=[loss.hex() for loss in losses],
            weights={{name: value.tolist() for name, value in model.state_dict().items()}},
            next_draws=[torch.rand(()).item(), np.random.rand(), random.random()],
        )
    """
    watched, plain = passes(project, body), training_job(project, body, skip=CHECKS).assert_passed()
    assert not {check.name for check in plain.result.checks} & set(CHECKS)
    for rank in (0, 1):
        assert len(watched.facts(rank)["losses"]) == 13
        assert watched.facts(rank) == plain.facts(rank)


def traces_of(secret):
    """The forms that a sample could take in a file."""
    numbers = struct.unpack("<8I", secret)
    features = struct.pack("<8f", *(number / 2**32 for number in numbers))
    for raw in secret, features[:16], struct.pack("<2q", *numbers[:2]):
        yield from (raw, raw.hex().encode(), base64.b64encode(raw[:15]))
    yield f"{numbers[0]:d}".encode()
    yield repr(struct.unpack_from("<f", features)[0]).encode()


@pytest.mark.parametrize("is_buggy", [False, True], ids=["pass", "finding"])
def test_no_sample_is_in_the_run_folder(project, is_buggy):
    body = f"""
        import hashlib, struct

        def record(index):
            secret = hashlib.sha256(b"%d" % index).digest()
            numbers = struct.unpack("<8I", secret)
            features = torch.tensor([number / 2**32 for number in numbers])
            return {{"text": secret.hex(), "raw": secret, "tokens": torch.tensor(numbers), "features": features}}

        model, records = DDP(net()), [record(index) for index in range(32)]
        loader = DataLoader(records, 8) if {is_buggy} else split_loader(records, num_workers=1)
        fit(model, ((batch["features"], batch["tokens"][:, 0] % 2) for batch in batches(loader)))
    """
    run = training_job(project, body)
    assert (run.kinds, run.result.check("data").verdict) == ((["duplicate-data"], "fail") if is_buggy else ([], "pass"))
    traces = [trace for index in range(32) for trace in traces_of(hashlib.sha256(b"%d" % index).digest())]
    for file in filter(lambda path: path.is_file(), run.folder.path.rglob("*")):
        stored = file.read_bytes()
        assert not [trace for trace in traces if trace in stored], file


def test_watching_for_a_hang_keeps_no_tensor_alive(project):
    body = """
        import gc, weakref

        def wait_with_a_tensor():
            tensor = torch.ones(1)
            time.sleep(1.5)
            return weakref.ref(tensor)

        gc.disable()
        tensor = wait_with_a_tensor()
        time.sleep(0.5)
        tell(is_freed=tensor() is None)
    """
    assert training_job(project, body, hang_after=1).assert_passed().facts(0) == {"is_freed": True}
