# Each torchrun advertises its node's address.
cluster:
  conditions: [no-dns]
jobs:
  train:
    launcher: per-node
    command: >-
      python -m torch.distributed.run --nnodes $NNODES --nproc-per-node $NPROC_PER_NODE
      --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR:$MASTER_PORT
      --local-addr $DISTLAB_NODE_ADDRESS
      job.py
warm: true
hang_after: 5
