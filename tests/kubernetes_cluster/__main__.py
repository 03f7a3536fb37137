"""`python -m kubernetes_cluster FOLDER [IMAGE...]` keeps a cluster up until it is ended, with its state in FOLDER."""

import signal
import sys
from contextlib import suppress

from kubernetes_cluster import running_cluster

if len(sys.argv) < 2:
    sys.exit(__doc__)
signal.signal(signal.SIGTERM, signal.default_int_handler)
with suppress(KeyboardInterrupt), running_cluster(sys.argv[1]) as cluster:
    for tag in sys.argv[2:]:
        cluster.load_image(tag)
    print(f"export KUBECONFIG={cluster.admin_kubeconfig} PATH={cluster.kubectl_program.parent}:$PATH", flush=True)
    signal.pause()
