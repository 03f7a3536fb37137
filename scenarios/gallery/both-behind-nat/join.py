import os
import time

import hivemind

dht = hivemind.DHT(initial_peers=[os.environ["INITIAL_PEERS"]], client_mode=True, start=True)
dht.store("peers", "here", hivemind.utils.get_dht_time() + 600, subkey=os.environ["RANK"])
while len(dht.get("peers", latest=True).value) < int(os.environ["WORLD_SIZE"]):
    time.sleep(0.5)
dht.shutdown()
