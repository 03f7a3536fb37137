# A pod's /dev/shm holds 64 MB, and one batch of the loader is larger.
manifest: broken.yaml
warm: true
hang_after: 5
expect: [shared-memory-full]
