# Azure ND A100 v4: eight A100 GPUs and eight HDR InfiniBand adapters.
superbench:
  extends: common/nvidia.yaml
  env:
    NCCL_IB_PCI_RELAXED_ORDERING: 1  # Without it, these virtual machines' adapters run at a fraction.
    NCCL_TOPO_FILE: /opt/microsoft/ndv4-topo.xml  # They hide the PCIe switches. NCCL ignores a missing file.
