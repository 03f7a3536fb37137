"""A cluster's network in the engine."""

from __future__ import annotations

import random
from typing import Any

from docker.errors import APIError
from docker.types import IPAMConfig, IPAMPool

from distlab.runtimes.base import PREFIX_LENGTH

NO_HOST_ADDRESS = {"com.docker.network.bridge.inhibit_ipv4": "true"}
_TRIES = 30


def create_network(api: Any, name: str, labels: dict[str, str]) -> str:
    """Makes a network with no way out, and returns its subnet's first address.

    The engine's own pools hold only 31 networks, so the subnet is chosen here. The host gets no address on
    the bridge: nodes cannot reach it, and the subnet cannot clash with its routes.
    """
    tries_left = _TRIES
    while True:
        chance = random.SystemRandom()
        subnet = f"10.{chance.randrange(200, 250)}.{chance.randrange(0, 256, 8)}.0"
        try:
            api.create_network(
                name,
                driver="bridge",
                internal=True,
                options=NO_HOST_ADDRESS,
                ipam=IPAMConfig(pool_configs=[IPAMPool(f"{subnet}/{PREFIX_LENGTH}")]),
                labels=labels,
            )
        except APIError as error:
            tries_left -= 1
            if "overlap" not in str(error) or not tries_left:
                raise
        else:
            return subnet
