# Eight H200 SXM GPUs and eight InfiniBand adapters. They are measured as H100 nodes are.
superbench:
  extends: h100.yaml
