"""The swarm's root. It sums up the peers' records, logs them to Weights & Biases, and ends the run."""

import argparse
import time

import wandb
from hivemind.utils import get_dht_time
from hivemind.utils.networking import choose_ip_address
from swarm import PREFIX, STOP_KEY, read_records, start_dht

POLL_S = 0.3


def public_address(dht):
    addresses = dht.get_visible_maddrs()
    best = choose_ip_address(addresses)
    return next(address for address in addresses if f"/{best}/" in str(address))


def new_steps(dht):
    """Yields each step that every live peer has reported, with their records. Steps are never mixed."""
    logged = -1
    while True:
        records = read_records(dht)
        steps = {record.step for record in records}
        if len(steps) == 1 and (step := steps.pop()) > logged:
            logged = step
            yield step, records
        time.sleep(POLL_S)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="end the run at this step or a later one")
    parser.add_argument("--peers", type=int, help="and only once the swarm has this size")
    args = parser.parse_args()

    dht = start_dht()
    print(f"peers join through {public_address(dht)}")
    with wandb.init(project=PREFIX, settings=wandb.Settings(x_disable_stats=True, console="off")) as run:
        for step, records in new_steps(dht):
            mini_steps = sum(record.mini_steps for record in records)
            # A peer that has only just joined has made none.
            if mini_steps == 0:
                continue
            totals = {
                "loss": sum(record.loss for record in records) / mini_steps,
                "alive peers": len(records),
                "samples": sum(record.samples_accumulated for record in records),
                "performance": sum(record.samples_per_second for record in records),
            }
            run.log(totals, step=step)
            print(f"step {step}: {len(records)} alive peers, loss {totals['loss']:.4f}")
            if step >= args.steps and args.peers in (None, len(records)):
                break

    dht.store(STOP_KEY, True, get_dht_time() + 600)
    while read_records(dht):
        time.sleep(POLL_S)
    dht.shutdown()


if __name__ == "__main__":
    main()
