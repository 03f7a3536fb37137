import os
import tempfile
from pathlib import Path

import ray
from ray import tune


def train(config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "weights.txt").write_text("0.5")
        tune.report({"score": 1.0}, checkpoint=tune.Checkpoint.from_directory(folder))


ray.init()
# A larger sweep would spill over to the other nodes by itself.
last_node = max(ray.nodes(), key=lambda node: node["NodeManagerHostname"])
trainable = tune.with_resources(train, {"cpu": 1, f"node:{last_node['NodeManagerAddress']}": 0.01})
config = tune.RunConfig(storage_path=os.path.abspath("results"), verbose=0)
results = tune.Tuner(trainable, run_config=config).fit()
if results.errors:
    raise results.errors[0]
