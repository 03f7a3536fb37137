"""With dropout off and batch norm frozen, a sample's output depends on nothing else."""

import subprocess
import sys

import pytest

PROGRAM = """
from distlab.probe.experiments import steady
steady.turn_dropout_off()
steady.freeze_batch_norm()
import torch, torch.nn.functional as F
from torch import nn

class DropPath(nn.Module):
    def forward(self, x):
        return x * torch.rand(len(x), 1, 1).round() if self.training else x

def attend(x, *args, **kwargs):
    return F.scaled_dot_product_attention(x, x, x, *args, **kwargs)

lstm, norm = nn.LSTM(8, 8, 2, dropout=0.5, batch_first=True), nn.BatchNorm1d(4)
forms = [
    nn.Dropout(0.5), nn.Dropout1d(0.5), nn.AlphaDropout(0.5), nn.RReLU(), nn.Sequential(DropPath()).train(),
    nn.TransformerEncoderLayer(8, 2, 16, 0.5, batch_first=True), torch.jit.script(nn.Dropout(0.5)),
    lambda x: F.dropout(x, 0.5), lambda x: F.dropout(x.clone(), inplace=True), lambda x: torch.dropout(x, 0.5, True),
    lambda x: attend(x, None, 0.5), lambda x: attend(x, dropout_p=0.5), lambda x: lstm(x)[0],
    torch.compile(lambda x: norm(F.dropout(attend(x, dropout_p=0.5))), backend="eager"),
    norm, nn.BatchNorm1d(4, track_running_stats=False), nn.SyncBatchNorm(4),
]
x = torch.randn(6, 4, 8)
for form in forms:
    assert torch.allclose(form(x)[:2], form(x[:2]), atol=1e-5), form
assert not norm.running_mean.any()
torch.jit.script(nn.Sequential(nn.BatchNorm1d(4), nn.TransformerEncoderLayer(8, 2, 16)))(x)
"""


@pytest.mark.needs("torch")
def test_each_form_of_dropout_and_of_batch_norm_is_steady(tmp_path):
    (tmp_path / "forms.py").write_text(PROGRAM)
    done = subprocess.run([sys.executable, "forms.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
