import os
import socket

import torch
import torch.distributed as dist

# On a node with two interfaces, the first is for management.
interfaces = [name for _, name in socket.if_nameindex()]
os.environ["GLOO_SOCKET_IFNAME"] = "eth1" if "eth1" in interfaces else "eth0"

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
