"""Hugging Face's datasets, with a stand-in that keeps its rows as they do."""

import pytest
from support.training import fails, passes

pytestmark = pytest.mark.needs("pyarrow")

STAND_IN = """
    import os
    from types import SimpleNamespace

    import pyarrow
    import torch


    class Dataset:
        def __init__(self, columns, only=None):
            self._data = SimpleNamespace(table=pyarrow.table(columns))
            self._indices = only and SimpleNamespace(table=pyarrow.table({"indices": only}))
            self._fingerprint = os.urandom(8).hex()

        def __len__(self):
            return (self._indices or self._data).table.num_rows

        def __getitem__(self, index):
            row = self._indices.table[0][index].as_py() if self._indices else index
            return {"x": torch.randn(8) + torch.tensor(self._data.table[0][row].as_py())}
"""
BODY = """
    from datasets.arrow_dataset import Dataset

    torch.manual_seed(RANK)
    x = rows().tensors[0].tolist()
    loader = {loader}
    fit(DDP(net()), ((each["x"], torch.zeros(8).long()) for each in batches(loader)))
"""


def body(project, loader):
    project.write("datasets/__init__.py", "")
    project.write("datasets/arrow_dataset.py", STAND_IN)
    return BODY.format(loader=loader)


def test_augmented_rows_are_counted_once(project):
    run = passes(project, body(project, 'split_loader(Dataset({"x": x}))'))
    assert "on 64 samples, none twice in an epoch" in run.result.check("data").summary


def test_augmentation_hides_no_duplicates(project):
    fails(project, "duplicate-data", body(project, 'DataLoader(Dataset({"x": x}), 8, shuffle=True)'), ranks=[0, 1])


@pytest.mark.parametrize(
    "dataset",
    ['{"x": x[RANK::2]}', '{"x": x}, list(range(RANK, 64, 2))', '{"id": list(range(32))}'],
    ids=["own-rows", "own-indices", "made-up-from-ids"],
)
def test_the_same_index_need_not_be_the_same_sample(project, dataset):
    passes(project, body(project, f"DataLoader(Dataset({dataset}), 8, shuffle=True)"))
