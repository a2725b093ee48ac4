# Eight MI300X GPUs and eight InfiniBand adapters.
superbench:
  extends: common/amd.yaml
  benchmarks:
    hipblaslt-gemm:
      enable: true
      modes: [{name: local, proc_num: '${superbench.var.gpus}'}]
      parameters: {in_types: [fp8, bf16], transA: T, shapes: ['4096,4096,4096', '8192,8192,8192']}
    model-benchmarks:llama:
      enable: true
      modes: [{name: torch.distributed, proc_num: '${superbench.var.gpus}', node_num: 1}]
      frameworks: [pytorch]
      models: [llama3-8b]
      parameters:
        {device: '${superbench.var.platform}', distributed_impl: fsdp, precision: [bfloat16], seq_len: 4096, duration: 60}
