import time

import hivemind

dht = hivemind.DHT(start=True)
print(f"join me at {dht.get_visible_maddrs()[0]}")
time.sleep(3600)
