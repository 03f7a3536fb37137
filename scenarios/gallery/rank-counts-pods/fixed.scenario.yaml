# torchrun starts each pod's processes, and gives each a RANK of its own.
manifest: fixed.yaml
