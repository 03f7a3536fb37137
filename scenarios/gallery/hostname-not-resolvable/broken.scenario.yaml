# The endpoint is an address, yet torchrun gives the workers rank 0's hostname, which only its node knows.
cluster:
  conditions: [no-dns]
jobs:
  train:
    launcher: per-node
    command: >-
      python -m torch.distributed.run --nnodes $NNODES --nproc-per-node $NPROC_PER_NODE
      --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR:$MASTER_PORT
      job.py
warm: true
hang_after: 5
expect: [unreachable]
