# The script takes RANK and WORLD_SIZE from the operator, which counts pods in one and processes in the other.
manifest: broken.yaml
warm: true
hang_after: 5
expect: [world-mismatch]
