# Eight MI300X GPUs and eight InfiniBand adapters.
superbench:
  extends: common/amd.yaml
  benchmarks:
    hipblaslt-gemm:
      enable: true
      modes: [{name: local, proc_num: '${superbench.var.gpus}'}]
      parameters: {in_types: [fp8, bf16], transA: T, shapes: ['4096,4096,4096', '8192,8192,8192']}
