# MASTER_ADDR is the first pod's hostname, which only that pod can resolve.
manifest: broken.yaml
warm: true
hang_after: 5
expect: [unreachable]
