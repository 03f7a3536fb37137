import socket
import time

import hivemind

address = socket.gethostbyname(socket.gethostname())
dht = hivemind.DHT(host_maddrs=[f"/ip4/{address}/tcp/0"], start=True)
print(f"join me at {dht.get_visible_maddrs()[0]}")
time.sleep(3600)
