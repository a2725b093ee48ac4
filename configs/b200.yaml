# Eight B200 GPUs and eight InfiniBand adapters.
superbench:
  extends: h100.yaml
  benchmarks:
    cublaslt-gemm:
      parameters: {in_types: [fp4e2m1, fp8e4m3, bf16], shapes: ['8192,8192,8192', '16384,16384,16384']}
