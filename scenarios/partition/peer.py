"""Local SGD in a hivemind swarm: each peer trains by itself, and averages with whichever peers it can reach."""

import argparse
import os
import time

import distlab
import hivemind
import torch
from hivemind.p2p import PeerID
from hivemind.utils.multiaddr import Multiaddr

FEATURES, ROUND_TIMEOUT_S = 8, 6
PEERS = int(os.environ["WORLD_SIZE"])
INITIAL_PEERS = os.environ["INITIAL_PEERS"].split()


def loss_on(weights, features):
    return (features @ weights - features.sum(1)).square().mean()


def train_locally(averager):
    with averager.get_tensors() as (shared,):
        weights = shared.clone().requires_grad_()
        for _ in range(3):
            (gradient,) = torch.autograd.grad(loss_on(weights, torch.randn(16, FEATURES)), weights)
            weights = weights - 0.02 * gradient
        shared.copy_(weights.detach())
    # Stands in for the work of a real model.
    time.sleep(0.3)


def average(averager, note):
    """Returns the note of each peer that took part, this one's included."""
    try:
        return list(averager.step(gather=note, timeout=ROUND_TIMEOUT_S).values())
    except Exception as error:
        print(f"averaging failed: {error!r}")
        return [note]


async def greet_initial_peers(dht, node):
    """A DHT node forgets a peer that did not answer, so the two sides of a split never meet again unasked."""
    for address in INITIAL_PEERS:
        peer = PeerID.from_base58(Multiaddr(address)["p2p"])
        if await node.protocol.call_ping(peer):
            node.blacklist.clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="stop after this many rounds with every peer")
    args = parser.parse_args()

    dht = hivemind.DHT(
        INITIAL_PEERS,
        host_maddrs=["/ip4/0.0.0.0/tcp/0"],
        nat_port_map=False,
        startup_timeout=60,
        # Peers cut off from each other go on only once their requests have timed out.
        wait_timeout=5,
        blacklist_time=0,
        start=True,
    )
    averager = hivemind.DecentralizedAverager(
        [torch.zeros(FEATURES)],
        dht,
        prefix="partition",
        target_group_size=PEERS,
        min_matchmaking_time=3,
        request_timeout=2,
        allreduce_timeout=ROUND_TIMEOUT_S,
        start=True,
    )

    whole_rounds = short_rounds = 0
    while whole_rounds < args.rounds:
        train_locally(averager)
        counts = average(averager, whole_rounds)
        if len(counts) == PEERS:
            # A round can be cut off for only some of its peers. Taking the lowest count has all stop together.
            whole_rounds = min(counts) + 1
            print(f"whole round {whole_rounds}")
        else:
            short_rounds += whole_rounds > 0
            print(f"short round, with {len(counts)} of {PEERS} peers")
            dht.run_coroutine(greet_initial_peers)

    with averager.get_tensors() as (weights,):
        held_out = torch.randn(256, FEATURES, generator=torch.Generator().manual_seed(0))
        # For the lab's checks. Outside the lab this does nothing.
        distlab.record("final_loss", loss_on(weights, held_out).item())
        distlab.record("short_rounds", short_rounds)
    averager.shutdown()
    dht.shutdown()


if __name__ == "__main__":
    main()
