"""A DHT node that only introduces peers to each other. Its one argument is `hivemind.DHT`'s keywords, as JSON."""

from __future__ import annotations

import json
import sys


def main() -> None:
    # The job's folder must not be able to shadow hivemind's imports.
    del sys.path[0]
    import hivemind

    dht = hivemind.DHT(**json.loads(sys.argv[1]), start=True)
    print("the DHT's root is at", *dht.get_visible_maddrs(), flush=True)
    dht.join()
    sys.exit("the DHT's root has stopped")


if __name__ == "__main__":
    main()
