superbench:
  extends: gpu.yaml
  var:
    platform: cuda
  benchmarks:
    nccl-bw:default:
      enable: true
      modes: [{name: local}]
      parameters: {ngpus: '${superbench.var.gpus}'}
    nccl-bw:gdr-only:  # through the adapters, though all GPUs are in one node
      enable: true
      modes:
        - name: local
          env:
            NCCL_P2P_DISABLE: 1
            NCCL_SHM_DISABLE: 1
            NCCL_NVLS_ENABLE: 0
            NCCL_NET_GDR_LEVEL: SYS
            NCCL_MIN_NCHANNELS: 16  # Its own choice is too few to fill the adapters.
      parameters: {ngpus: '${superbench.var.gpus}', minbytes: 1M}
    nccl-bw:pairs:  # needs two nodes or more
      enable: false
      modes: [{name: mpi, proc_num: '${superbench.var.gpus}', pattern: {type: pair-wise}}]
      parameters: {minbytes: 1G, maxbytes: 8G}
    dcgm-diag:  # needs NVIDIA's DCGM
      enable: false
      modes: [{name: local}]
    nvbandwidth:  # needs that program
      enable: false
      modes: [{name: local}]
