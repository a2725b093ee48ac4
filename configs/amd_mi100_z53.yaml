# Gigabyte G482-Z53: eight MI100 GPUs and two InfiniBand adapters.
superbench:
  extends: amd_mi100_hpe.yaml
  var:
    adapters: 2
