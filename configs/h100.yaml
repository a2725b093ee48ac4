# Eight H100 SXM GPUs and eight InfiniBand adapters, as in DGX H100 and other HGX nodes.
superbench:
  extends: common/nvidia.yaml
  benchmarks:
    cublaslt-gemm:
      enable: true
      modes: [{name: local, proc_num: '${superbench.var.gpus}'}]
      parameters: {in_types: [fp8e4m3, bf16], shapes: ['4096,4096,4096', '8192,8192,8192']}
    model-benchmarks:llama:
      enable: true
      modes: [{name: torch.distributed, proc_num: '${superbench.var.gpus}', node_num: 1}]
      frameworks: [pytorch]
      models: [llama3-8b]
      parameters:
        {device: '${superbench.var.platform}', distributed_impl: fsdp, precision: [bfloat16], seq_len: 4096, duration: 60}
