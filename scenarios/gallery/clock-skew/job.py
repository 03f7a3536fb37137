import os

import hivemind

dht = hivemind.DHT(initial_peers=[os.environ["INITIAL_PEERS"]], client_mode=True, start=True)
dht.store(f"peer-{os.environ['RANK']}", "here", hivemind.utils.get_dht_time() + 60)
dht.shutdown()
