"""The rows of the gallery."""

from pathlib import Path

from distlab.scenario.loading.loader import load_scenario

GALLERY = Path(__file__).resolve().parents[2] / "scenarios" / "gallery"
ROWS = sorted(file.parent.name for file in GALLERY.glob("*/broken.scenario.yaml"))


def load_row(row, form):
    return load_scenario(GALLERY / row / f"{form}.scenario.yaml")


POINTS_AT = {
    "one-writer-per-node": r"rank 1 \(node1, local rank 0\) wrote out/model.pt at broken.py",
    "everyone-prunes": r"ranks 0, 1 each \w+ out/epoch-0/model.pt at broken.py",
    "timestamp-per-rank": r"logging to runs/.* from rank 1 .* but rank 0's is",
    "shared-cache-race": r"ranks 0, 1 each wrote cache/tokens.pt at broken.py",
    "stale-exists": r"(?s)rank 1 .* out/state.txt does not exist at broken.py:11.*rank 0 waits in broadcast",
    "folder-unseen": r"rank 1 .* out/step-100 does not exist at broken.py:14",
    "gather-through-files": r"wanted parts/1.json at broken.py.* only on node1",
    "rank-zero-metric": r"accuracy.* but a single process's is 0.636",
    "mean-of-means": r"matches a mean of means",
    "sum-for-mean": r"matches the sum",
    "key-order": r"mix of keys, with box_loss from rank 1",
    "non-decomposable-metric": r"correlation.* but a single process's is",
    "types-differ": r"all_reduce.* at broken.py:9",
    "sampler-local-rank": r"ranks 0 and 1 trained on the same 128 samples.* the sampler at broken.py:11",
    "set-epoch-missing": r"(?s)broken.py:9.*set_epoch",
    "split-per-rank": r"broken.py:10",
    "forward-bypasses-ddp": r"(?s)step 1\b.*broken.py",
    "batch-without-labels": r"rank 1\b.*step 3\b|step 3\b.*rank 1\b",
    "own-token-count": r"(?s)weighted by their own counts.*broken.py",
    "epoch-again": r"(?s)again.*broken.py",
    "new-folder-on-restart": r"(?s)started over.*version_",
    "half-saved-checkpoint": r"(?s)killed.*out/1",
    "two-jobs-one-port": r"could not bind port 29500.* of the job long holds it",
    "free-port-race": r"had found it free at broken.py",
    "each-picks-a-port": r"wait for each other in different places",
    "hostname-is-loopback": r"127\.0\.1\.1",
    "hostname-not-resolvable": r"could not resolve node0",
    "wrong-network-name": r"first interface, which reaches no peer",
    "only-master-port-open": r"the firewall dropped it",
    "time-wait-probe": r"at broken.py.* TIME_WAIT",
    "collective-on-rank-zero": r"rank 0 waits in broadcast\w* at broken.py",
    "uneven-batches": r"rank 0 waits in backward.*rank 1 waits in barrier",
    "early-stop-on-one-rank": r"rank 1 .* exited with 0 while rank 0 still needed it",
    "hang-hides-crash": r"rank 1 .* is handling ZeroDivisionError",
    "slurm-everyone-is-zero": r"rank 1 .* appended to out/log.txt at broken.py",
    "node-rank-unset": r"on node0 and node1, joined as rank 0",
    "variable-not-forwarded": r"rank 1 \(node1\) wanted the variable TRACKER_PROJECT at job.py:6",
    "rank-zero-elsewhere": r"wanted out/score.txt at publish.py.* only on node1",
    "stale-store-after-restart": r"the address of rank 0 .* before the restart",
    "tune-local-storage": r"on node1.*(cluster storage|results)",
    "tune-node-loss": r"the fault `kill` on node1",
    "dht-on-loopback": r"listens only on 127\.0\.0\.1",
    "both-behind-nat": r"the nat dropped it",
    "clock-skew": r"local time must be within 3 seconds",
    "aim-run-per-rank": r"rank 1 .* tracking/\.aim/.* at broken.py",
    "rank-counts-pods": r"at job.py:4, in a group of 4: the PyTorchJob's RANK counts pods",
    "bare-peer-name": r"(?s)could not resolve train-0: a pod's bare name.*train-0\.trainers",
    "small-shared-memory": r"(?s)/dev/shm in the pod train-\S+ holds only 64 MB.* at job.py:8.*medium: Memory",
    "aim-repo-lock": r"Timeout at broken.py.*softlock",
}
