# An emptyDir in memory is mounted at /dev/shm.
manifest: fixed.yaml
warm: true
hang_after: 5
