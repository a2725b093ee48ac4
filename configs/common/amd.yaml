superbench:
  extends: gpu.yaml
  var:
    platform: rocm
  benchmarks:
    rccl-bw:
      enable: true
      modes: [{name: local}]
      parameters: {ngpus: '${superbench.var.gpus}'}
    rccl-bw:pairs:  # needs two nodes or more
      enable: false
      modes: [{name: mpi, proc_num: '${superbench.var.gpus}', pattern: {type: pair-wise}}]
      parameters: {minbytes: 1G, maxbytes: 8G}
