"""The rows of the gallery that neither a hunt nor an audit tries for by default."""

# A correct job can fail on these clusters too, so only `--harsh` tries them.
NEEDS_HARSH = {
    "both-behind-nat",
    "clock-skew",
    "hostname-is-loopback",
    "hostname-not-resolvable",
    "only-master-port-open",
    "wrong-network-name",
}
# They need a fault that neither injects.
NEEDS_A_FAULT = {"stale-store-after-restart", "tune-node-loss"}
