"""One peer. It trains with the others until the monitor says stop, and publishes its part in each step."""

import argparse
import os
import time

import distlab
import hivemind
import torch
from swarm import PREFIX, STOP_KEY, Publisher, Record, read_records, start_dht

FEATURES, BATCH_SIZE, MINI_STEP_S = 8, 16, 0.4


def make_optimizer(dht, model):
    return hivemind.Optimizer(
        dht=dht,
        run_id=PREFIX,
        params=model.parameters(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
        batch_size_per_step=BATCH_SIZE,
        target_batch_size=8 * BATCH_SIZE,
        # The defaults suit steps of minutes, over the internet.
        matchmaking_time=2,
        averaging_timeout=10,
        load_state_timeout=20,
        averager_opts={"request_timeout": 1.5},
        tracker_opts={"metadata_expiration": 10, "default_refresh_period": 0.5},
    )


def mini_step(model, optimizer):
    """Fits the sum of the features. A batch whose loss is not finite is dropped, and gives None."""
    features = torch.randn(BATCH_SIZE, FEATURES)
    loss = torch.nn.functional.mse_loss(model(features), features.sum(1, keepdim=True))
    # Stands in for the work of a real model.
    time.sleep(MINI_STEP_S)
    if not loss.isfinite():
        return None
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--min-peers", type=int, default=2, help="wait for this many peers before the first step")
    parser.add_argument("--record-seconds", type=float, default=60, help="how long a record outlives its peer")
    args = parser.parse_args()

    dht = start_dht(os.environ["INITIAL_PEERS"].split())
    torch.manual_seed(0)
    model = torch.nn.Linear(FEATURES, 1)
    torch.seed()
    optimizer = make_optimizer(dht, model)
    publisher = Publisher(dht, args.record_seconds)
    while len(records := read_records(dht)) < args.min_peers:
        time.sleep(0.2)
    if any(record.step for record in records):
        optimizer.load_state_from_peers()

    step, losses, began = optimizer.local_epoch, [], time.monotonic()
    while not dht.get(STOP_KEY):
        if (loss := mini_step(model, optimizer)) is not None:
            losses.append(loss)
        if optimizer.local_epoch > step:
            step, samples = optimizer.local_epoch, len(losses) * BATCH_SIZE
            record = Record(
                step=step,
                loss=sum(losses),
                samples_per_second=samples / (time.monotonic() - began),
                samples_accumulated=samples,
                mini_steps=len(losses),
            )
            # For the lab's checks. Outside the lab this does nothing.
            for name, value in record.dict(exclude={"step"}).items():
                distlab.record(name, value, step=step)
            publisher.publish(record)
            losses, began = [], time.monotonic()

    publisher.close()
    optimizer.shutdown()
    dht.shutdown()


if __name__ == "__main__":
    main()
