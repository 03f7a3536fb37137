# MASTER_ADDR is the first pod's name under the headless Service.
manifest: fixed.yaml
warm: true
hang_after: 5
